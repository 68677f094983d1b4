//! What each kind of event does to one slot.

use smallvec::SmallVec;
use warmlane_core::{BlockHash, CacheEvent, ContentHash, EngineHash, Parent, Repeat, Slot, Tier};

use super::blocks::Blocks;
use super::claims::{Change, Claims};
use super::pages::Cell;
use super::tally::Tally;
use crate::Applied;
use crate::runs::{Place, Runs, Tip};

/// The index's picture of one engine's cache.
#[derive(Debug)]
pub(super) struct Cache {
    pub(super) blocks: Blocks,
    pub(super) claims: Claims,
    /// A block's copies in a tier beyond the first.
    pub(super) spares: Tally<(EngineHash, Tier)>,
    /// The tier of the removals that are being gathered.
    removing: Option<Tier>,
    limit: usize,
}

impl Cache {
    pub(super) fn new(slot: Slot, limit: usize) -> Self {
        let (blocks, claims) = (Blocks::default(), Claims::new(slot));
        Self { blocks, claims, spares: Tally::new(), removing: None, limit }
    }

    pub(super) fn apply(&mut self, runs: &mut Runs, events: &[CacheEvent]) -> Applied {
        let mut applied = Applied::default();
        for event in events {
            if let CacheEvent::Removed { tier, blocks } = event {
                let removed = self.remove(runs, *tier, blocks);
                applied.removed += removed;
                applied.unknown += blocks.len() - removed;
                continue;
            }
            self.settle_removals(runs);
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
        self.settle_removals(runs);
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
        let mut tip = match parent {
            Parent::Root(namespace) => Tip::root(namespace.root()),
            Parent::Block(id) => {
                let cell = self.blocks.find(id)?;
                runs.tip(self.blocks.pages.place(cell))
            }
        };
        self.blocks.reserve(blocks.len().min(self.limit - self.blocks.len()));

        let mut hash = tip.hash;
        let chain = |&(_, content): &(_, ContentHash)| {
            hash = hash.child(content);
            hash
        };
        let hashes: SmallVec<[BlockHash; 8]> = blocks.iter().map(chain).collect();
        let (mut done, mut stored) = (0, 0);
        while done < blocks.len() {
            let stretch = runs.intern(&mut tip, &hashes[done..]);
            let mut places = stretch.places();
            for group in blocks[done..][..stretch.len()].chunks(Blocks::PREFETCH) {
                self.blocks.prefetch(group.iter().map(|&(id, _)| id));
                for (&(id, _), place) in group.iter().zip(&mut places) {
                    stored += usize::from(self.bind(runs, id, place, tier, repeat));
                }
            }
            done += stretch.len();
        }
        Some(stored)
    }

    /// Adds a copy of the block at `place`, named `id`. Returns false if the slot is full.
    #[inline(always)]
    pub(super) fn bind(
        &mut self,
        runs: &mut Runs,
        id: EngineHash,
        place: Place,
        tier: Tier,
        repeat: Repeat,
    ) -> bool {
        let key = loop {
            match self.blocks.search(id) {
                Err(key) => break key,
                Ok(cell) if self.blocks.pages.place(cell) == place => {
                    self.add_copy(runs, id, cell, tier, repeat);
                    return true;
                }
                Ok(cell) => self.forget(runs, id, cell),
            }
        };
        if self.blocks.len() >= self.limit {
            runs.abandon(place.run);
            return false;
        }
        self.blocks.insert(key, id, place, tier);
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
            self.spares.add((id, tier), 1);
        }
    }

    /// Removes every copy of a block.
    #[cold]
    fn forget(&mut self, runs: &mut Runs, id: EngineHash, cell: Cell) {
        for tier in Tier::ALL {
            if self.blocks.pages.is_in(cell, tier) {
                self.spares.reset((id, tier));
                self.blocks.pages.leave(cell, tier);
                self.removing = Some(tier);
                self.settle_removals(runs);
            }
        }
    }

    /// Returns how many of `ids` it held in `tier`. The runs hear of them only once the removals
    /// end, by when single blocks in any order have mostly joined into whole stretches.
    fn remove(&mut self, runs: &mut Runs, tier: Tier, ids: &[EngineHash]) -> usize {
        if self.removing != Some(tier) {
            self.settle_removals(runs);
            self.removing = Some(tier);
        }
        let mut removed = 0;
        for &id in ids {
            let Some(cell) = self.blocks.find(id) else { continue };
            if self.blocks.pages.is_in(cell, tier) {
                removed += 1;
                if !self.spares.take_one((id, tier)) {
                    self.blocks.pages.leave(cell, tier);
                }
            }
        }
        removed
    }

    fn settle_removals(&mut self, runs: &mut Runs) {
        if let Some(tier) = self.removing.take() {
            self.blocks.pages.settle(|left| self.claims.push(runs, Change::Release, tier, left));
        }
    }
}
