//! The exact index.
//!
//! Lookups read only the shared [`Runs`]. Events name blocks by the engine's ids, so each slot
//! also has a [`Cache`], which says what place in the runs each id stands for.

mod blocks;
mod cache;
mod claims;
mod pages;
mod snapshot;
mod table;
mod tally;

use warmlane_core::{BlockHash, CacheEvent, Slot};

use crate::runs::Runs;
use crate::{Applied, CacheIndex, ImportError, Overlaps, Segment};
use cache::Cache;

/// An exact [`CacheIndex`] that stores a prompt's blocks as arrays, so that a lookup costs about
/// the same for a long prompt as for a short one.
///
/// - A block after a hole does not count, and counts again once the hole is filled.
/// - Several engine ids may stand for the same tokens. The block counts while any of them is held.
/// - An id announced again with other content loses its old meaning, in every tier.
/// - A slot holds a limited number of blocks, and counts further ones as
///   [`refused`](Applied::refused).
/// - Chains of different block sizes and namespaces coexist, as their hashes differ.
#[derive(Debug)]
pub struct RunIndex {
    runs: Runs,
    /// By slot.
    caches: Vec<Cache>,
    limit: usize,
}

impl RunIndex {
    /// The most blocks that one slot can hold: about 500 MB of index.
    pub const MAX_BLOCKS: usize = 1 << 24;

    /// An empty index that lets each slot hold [`MAX_BLOCKS`](Self::MAX_BLOCKS).
    pub fn new() -> Self {
        Self::with_limit(Self::MAX_BLOCKS)
    }

    /// An empty index that lets each slot hold `blocks`, or [`MAX_BLOCKS`](Self::MAX_BLOCKS) if
    /// that is less.
    pub fn with_limit(blocks: usize) -> Self {
        Self { runs: Runs::default(), caches: Vec::new(), limit: blocks.min(Self::MAX_BLOCKS) }
    }

    fn open(&mut self, slot: Slot) -> (&mut Cache, &mut Runs) {
        let missing = self.caches.len()..=slot.index();
        self.caches.extend(missing.map(|index| Cache::new(Slot::new(index as u32), self.limit)));
        (&mut self.caches[slot.index()], &mut self.runs)
    }
}

impl Default for RunIndex {
    fn default() -> Self {
        Self::new()
    }
}

impl CacheIndex for RunIndex {
    fn apply(&mut self, slot: Slot, events: &[CacheEvent]) -> Applied {
        let (cache, runs) = self.open(slot);
        let applied = cache.apply(runs, events);
        runs.collect_garbage();
        applied
    }

    fn lookup(&self, hashes: &[BlockHash], overlaps: &mut Overlaps) {
        self.runs.lookup(hashes, self.caches.len(), overlaps);
    }

    fn overlap(&self, slot: Slot, hashes: &[BlockHash]) -> u32 {
        self.runs.overlap(slot, hashes)
    }

    fn drop_slot(&mut self, slot: Slot) {
        if let Some(cache) = self.caches.get_mut(slot.index()) {
            cache.clear(&mut self.runs);
            self.runs.collect_garbage();
        }
    }

    fn blocks(&self, slot: Slot) -> usize {
        self.caches.get(slot.index()).map_or(0, |cache| cache.blocks.len())
    }

    fn export(&self, slot: Slot) -> Vec<Segment> {
        let cache = self.caches.get(slot.index());
        cache.map_or_else(Vec::new, |cache| snapshot::export(cache, &self.runs))
    }

    fn import(&mut self, slot: Slot, segments: &[Segment]) -> Result<(), ImportError> {
        let blocks = snapshot::validate(segments, self.limit)?;
        self.drop_slot(slot);
        let (cache, runs) = self.open(slot);
        cache.blocks.reserve(blocks);
        snapshot::import(cache, runs, segments);
        Ok(())
    }
}
