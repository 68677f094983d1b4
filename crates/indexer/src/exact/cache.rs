//! What each kind of event does to one slot.

use warmlane_core::{CacheEvent, ContentHash, EngineHash, Parent, Repeat, Slot, Tier};

use super::blocks::Blocks;
use super::claims::{Change, Claims};
use super::pages::Cell;
use super::table::LOOKAHEAD;
use super::tally::Tally;
use crate::Applied;
use crate::runs::{Place, Runs, Stretch, Tip};

/// The index's picture of one engine's cache.
#[derive(Debug)]
pub(super) struct Cache {
    pub(super) blocks: Blocks,
    pub(super) claims: Claims,
    /// A block's copies in a tier beyond the first.
    pub(super) extra_copies: Tally<(EngineHash, Tier)>,
    /// The tier of the removals that are being gathered.
    removing: Option<Tier>,
    limit: usize,
}

impl Cache {
    pub(super) fn new(slot: Slot, limit: usize) -> Self {
        let (blocks, claims) = (Blocks::default(), Claims::new(slot));
        Self { blocks, claims, extra_copies: Tally::new(), removing: None, limit }
    }

    pub(super) fn apply(&mut self, runs: &mut Runs, events: &[CacheEvent]) -> Applied {
        // An engine's batch usually ends with a store. Its hash buckets are prefetched now, so that
        // they load while the other events are applied.
        if let Some(CacheEvent::Stored { blocks, .. }) = events.last() {
            for &(id, _) in blocks.iter().take(LOOKAHEAD) {
                self.blocks.prefetch(id);
            }
        }
        let mut applied = Applied::default();
        for event in events {
            if let CacheEvent::Removed { tier, blocks } = event {
                let removed = self.remove(runs, *tier, blocks);
                applied.removed += removed;
                applied.unknown += blocks.len() - removed;
                continue;
            }
            self.flush_removals(runs);
            match event {
                CacheEvent::Stored { tier, parent, blocks, repeat } => {
                    match self.store(runs, *tier, *parent, blocks, *repeat) {
                        Some(stored) => {
                            applied.stored += stored;
                            applied.refused += blocks.len() - stored;
                        }
                        None => applied.orphans += blocks.len(),
                    }
                }
                CacheEvent::Copied { tier, blocks, repeat } => {
                    let stored = self.copy(runs, *tier, blocks, *repeat);
                    applied.stored += stored;
                    applied.orphans += blocks.len() - stored;
                }
                CacheEvent::Cleared => {
                    self.clear(runs);
                    applied.cleared = true;
                }
                _ => {}
            }
        }
        self.flush_removals(runs);
        self.claims.flush(runs);
        self.blocks.shrink_if_sparse();
        applied
    }

    pub(super) fn clear(&mut self, runs: &mut Runs) {
        self.claims.flush(runs);
        runs.release_all(self.claims.slot, self.blocks.pages.runs());
        *self = Self::new(self.claims.slot, self.limit);
    }

    /// Returns how many blocks it took, or nothing if their parent is unknown.
    fn store(
        &mut self,
        runs: &mut Runs,
        tier: Tier,
        parent: Parent,
        blocks: &[(EngineHash, ContentHash)],
        repeat: Repeat,
    ) -> Option<usize> {
        for &(id, _) in blocks.iter().take(LOOKAHEAD) {
            self.blocks.prefetch(id);
        }
        let mut tip = match parent {
            Parent::Root(namespace) => Tip::root(namespace.root()),
            Parent::Block(id) => runs.tip(self.blocks.find_parent(id)?),
        };
        self.blocks.reserve(blocks.len().min(self.limit - self.blocks.len()));

        let (mut hashes, mut stored) = (std::mem::take(&mut runs.scratch), 0);
        for mut blocks in blocks.chunks(Runs::LONGEST) {
            let mut hash = tip.hash;
            hashes.clear();
            hashes.extend(blocks.iter().map(move |&(_, content)| {
                hash = hash.child(content);
                hash
            }));
            while !blocks.is_empty() {
                let stretch = runs.intern(&mut tip, &hashes[hashes.len() - blocks.len()..]);
                stored += self.bind(runs, blocks, stretch, tier, repeat);
                blocks = &blocks[stretch.len()..];
            }
        }
        runs.scratch = hashes;
        Some(stored)
    }

    /// Adds a copy of each block of `stretch`, whose ids `blocks` begins with. Returns how many
    /// there was room for.
    pub(super) fn bind<T>(
        &mut self,
        runs: &mut Runs,
        mut blocks: &[(EngineHash, T)],
        mut stretch: Stretch,
        tier: Tier,
        repeat: Repeat,
    ) -> usize {
        let mut refused = 0;
        let len = stretch.len();
        while stretch.len() > 0 {
            let place = stretch.first();
            let allowed = place.stretch(stretch.len().min(self.limit - self.blocks.len()));
            let mut done = self.blocks.append(blocks, allowed, tier);
            if done > 0 {
                self.claims.push(runs, Change::Claim, tier, place.stretch(done));
            } else {
                blocks.get(LOOKAHEAD).inspect(|ahead| self.blocks.prefetch(ahead.0));
                refused += usize::from(!self.bind_one(runs, blocks[0].0, place, tier, repeat));
                done = 1;
            }
            blocks = &blocks[done..];
            stretch.start += done as u16;
        }
        len - refused
    }

    /// Returns false if the slot is full.
    fn bind_one(
        &mut self,
        runs: &mut Runs,
        id: EngineHash,
        place: Place,
        tier: Tier,
        repeat: Repeat,
    ) -> bool {
        if let Some(cell) = self.blocks.search(id) {
            if self.blocks.pages.place(cell) == place {
                self.add_copy(runs, id, cell, tier, repeat);
                return true;
            }
            self.forget(runs, id, cell);
        }
        if self.blocks.len() >= self.limit {
            runs.mark_collectable(place.run);
            return false;
        }
        self.blocks.insert(id, place, tier);
        self.claims.push(runs, Change::Claim, tier, place.stretch(1));
        true
    }

    /// Returns how many of `ids` it knew.
    fn copy(&mut self, runs: &mut Runs, tier: Tier, ids: &[EngineHash], repeat: Repeat) -> usize {
        let mut copied = 0;
        for &id in ids {
            if let Some(cell) = self.blocks.find(id) {
                self.add_copy(runs, id, cell, tier, repeat);
                copied += 1;
            }
        }
        copied
    }

    fn add_copy(
        &mut self,
        runs: &mut Runs,
        id: EngineHash,
        cell: Cell,
        tier: Tier,
        repeat: Repeat,
    ) {
        let pages = &mut self.blocks.pages;
        if !pages.is_in(cell, tier) {
            pages.enter(cell, tier);
            self.claims.push(runs, Change::Claim, tier, pages.place(cell).stretch(1));
        } else if repeat == Repeat::AddsCopy {
            self.add_extra_copies(id, cell, tier, 1);
        }
    }

    pub(super) fn add_extra_copies(
        &mut self,
        id: EngineHash,
        cell: Cell,
        tier: Tier,
        extra_copies: u32,
    ) {
        self.blocks.pages.mark_repeated(cell);
        self.extra_copies.add((id, tier), extra_copies);
    }

    /// Removes every copy of a block.
    #[cold]
    fn forget(&mut self, runs: &mut Runs, id: EngineHash, cell: Cell) {
        for tier in Tier::ALL {
            if self.blocks.pages.is_in(cell, tier) {
                self.extra_copies.reset((id, tier));
                self.blocks.pages.leave(cell, tier);
                self.removing = Some(tier);
                self.flush_removals(runs);
            }
        }
    }

    /// Returns how many of `ids` it held in `tier`. The runs hear of them only once the removals
    /// end, by when single blocks in any order have mostly joined into whole stretches.
    fn remove(&mut self, runs: &mut Runs, tier: Tier, ids: &[EngineHash]) -> usize {
        if self.removing != Some(tier) {
            self.flush_removals(runs);
            self.removing = Some(tier);
        }
        let (mut rest, mut removed) = (ids, 0);
        while let Some(&id) = rest.split_off_first() {
            let Some(cell) = self.blocks.find(id) else { continue };
            let pages = &mut self.blocks.pages;
            if !pages.is_in(cell, tier) {
                continue;
            }
            if !(pages.may_be_repeated(cell) && self.extra_copies.take_one((id, tier))) {
                pages.leave(cell, tier);
            }
            let beside =
                if rest.is_empty() { 0 } else { self.blocks.leave_beside_found(rest, tier) };
            rest = &rest[beside..];
            removed += 1 + beside;
        }
        removed
    }

    fn flush_removals(&mut self, runs: &mut Runs) {
        if let Some(tier) = self.removing.take() {
            self.blocks
                .pages
                .flush_removals(|left| self.claims.push(runs, Change::Release, tier, left));
        }
    }
}
