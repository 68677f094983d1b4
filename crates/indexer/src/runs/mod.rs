//! The chained hashes that any slot holds, each stored once, and who holds which.
//!
//! Hashes lie in runs: arrays in prompt order. A hash is found either right after its parent or,
//! where a prompt branches off, in one map of first hashes. Runs do not point at each other, so
//! there is no tree to recurse over, and blocks outlive the eviction of their ancestors.

mod heads;
mod lookup;
mod place;
mod run;
mod search;
mod sharded;
mod spans;

use std::hash::Hash;

use foldhash::HashMap;
use warmlane_core::{BlockHash, Slot};

use heads::Heads;
pub(crate) use place::{Place, RunId, Stretch, Tip};
use run::Run;
use search::Growth;
pub(crate) use search::Search;
use sharded::ShardedMap;
pub(crate) use spans::Holder;

/// Every place stays valid until the next [`collect_garbage`](Self::collect_garbage), and for as
/// long as it is held.
#[derive(Debug, Default)]
pub(crate) struct Runs {
    runs: ShardedMap<RunId, Run>,
    heads: Heads,
    growth: Growth,
    /// Runs that may have hashes that nobody holds.
    collectable: Vec<RunId>,
    last_id: RunId,
    /// A buffer that a caller may borrow for the hashes that it is about to intern.
    pub(crate) scratch: Vec<BlockHash>,
}

impl Runs {
    /// The most hashes in one stretch.
    pub(crate) const LONGEST: usize = Run::MAX_LEN as usize;

    /// Finds or stores as many of `hashes` as lie in a row, at least one, and moves `tip`, which
    /// they follow, past them. The caller must hold the stretch or
    /// [`mark_collectable`](Self::mark_collectable) it.
    pub(crate) fn intern(&mut self, tip: &mut Tip, hashes: &[BlockHash]) -> Stretch {
        let stretch = self.find(tip.place, hashes).unwrap_or_else(|| self.store(tip, hashes));
        *tip = Tip {
            hash: hashes[stretch.len() - 1],
            depth: tip.depth.saturating_add(stretch.len() as u32),
            place: Some(stretch.last()),
        };
        stretch
    }

    fn find(&self, parent: Option<Place>, hashes: &[BlockHash]) -> Option<Stretch> {
        let matching = |place: Place| {
            let len = self.run(place.run).matching(place.offset, hashes);
            (len > 0).then(|| place.stretch(len))
        };
        let after_parent = parent.and_then(|parent| matching(parent.next()));
        after_parent.or_else(|| matching(self.heads.check(hashes[0])?))
    }

    fn store(&mut self, tip: &Tip, hashes: &[BlockHash]) -> Stretch {
        let next = tip.place.map(Place::next);
        let end_of_run = next.filter(|next| self.run(next.run).can_grow_at(next.offset));
        let place = end_of_run.unwrap_or_else(|| self.start_run(tip, hashes[0]));

        // The new hashes may fill a hole, and so lead up to some that are here already.
        let fitting = &hashes[..hashes.len().min(usize::from(Run::MAX_LEN - place.offset))];
        let is_new = |hash: &&BlockHash| self.heads.check(**hash).is_none();
        let new = 1 + fitting[1..].iter().take_while(is_new).count();
        self.run_mut(place.run).extend(&hashes[..new]);
        self.growth.note(place.run);
        place.stretch(new)
    }

    fn start_run(&mut self, tip: &Tip, first: BlockHash) -> Place {
        self.last_id = self.last_id.next();
        while self.runs.get(self.last_id).is_some() {
            self.last_id = self.last_id.next();
        }
        let place = Place { run: self.last_id, offset: 0 };
        self.runs.insert(place.run, Run::new(tip.hash, tip.depth));
        self.heads.insert(first, place);
        place
    }

    /// The tip of a chain that ends at `place`.
    pub(crate) fn tip(&self, place: Place) -> Tip {
        let run = self.run(place.run);
        Tip { hash: run.hash(place.offset), depth: run.depth(place.offset + 1), place: Some(place) }
    }

    /// The hashes that lie in a row from `place` on.
    pub(crate) fn hashes_from(&self, place: Place) -> &[BlockHash] {
        self.run(place.run).hashes_from(place.offset)
    }

    /// The hash before `place`, and how many blocks come before it.
    pub(crate) fn ancestry(&self, place: Place) -> (BlockHash, u32) {
        let run = self.run(place.run);
        (run.parent(place.offset), run.depth(place.offset))
    }

    /// Adds `stretch` to what `holder` holds, and calls `again` for each place that it had already.
    pub(crate) fn hold(&mut self, holder: Holder, stretch: Stretch, mut again: impl FnMut(Place)) {
        let Stretch { run, start, end } = stretch;
        self.run_mut(run).spans.add(holder, start..end, |offset| again(Place { run, offset }));
    }

    /// Takes `stretch` out of what `holder` holds.
    pub(crate) fn release(&mut self, holder: Holder, stretch: Stretch) {
        self.run_mut(stretch.run).spans.remove(holder, stretch.start..stretch.end);
        self.mark_collectable(stretch.run);
    }

    /// Takes all that `slot` holds in `runs`, in any tier. The runs may repeat, or be gone.
    pub(crate) fn release_all(&mut self, slot: Slot, runs: impl Iterator<Item = RunId>) {
        let mut runs: Vec<RunId> = runs.collect();
        runs.sort_unstable();
        runs.dedup();
        for id in runs {
            if let Some(run) = self.runs.get_mut(id) {
                run.spans.remove_slot(slot);
                self.mark_collectable(id);
            }
        }
    }

    /// Notes that a run may have hashes that nobody holds.
    pub(crate) fn mark_collectable(&mut self, run: RunId) {
        if self.collectable.last() != Some(&run) {
            self.collectable.push(run);
        }
    }

    /// Frees the hashes that nobody holds, where they are enough to be worth it.
    pub(crate) fn collect_garbage(&mut self) {
        if self.collectable.is_empty() {
            return;
        }
        self.collectable.sort_unstable();
        self.collectable.dedup();
        while let Some(id) = self.collectable.pop() {
            self.collect_run(id);
        }
        self.collectable.shrink_to(SMALL);
        self.heads.shrink_if_sparse();
    }

    fn collect_run(&mut self, id: RunId) {
        let Some(run) = self.runs.get_mut(id) else { return };
        run.spans.shrink_if_sparse();
        let Some(kept) = run.worth_keeping() else { return };

        for (hash, _) in run.heads() {
            self.heads.remove(hash, id);
        }
        if kept.is_empty() {
            self.runs.remove(id);
            return;
        }
        run.keep_only(&kept);
        for (hash, offset) in run.heads() {
            self.heads.insert(hash, Place { run: id, offset });
        }
    }

    fn run(&self, id: RunId) -> &Run {
        self.runs.get(id).expect("a run lives as long as a place in it is held")
    }

    fn run_mut(&mut self, id: RunId) -> &mut Run {
        self.runs.get_mut(id).expect("a run lives as long as a place in it is held")
    }
}

/// A collection of this many entries is not worth shrinking.
pub(crate) const SMALL: usize = 64;

/// Gives back the memory of a map that is mostly empty.
pub(crate) fn shrink_if_sparse<K: Eq + Hash, V>(map: &mut HashMap<K, V>) {
    if map.capacity() > SMALL.max(4 * map.len()) {
        map.shrink_to(2 * map.len());
    }
}
