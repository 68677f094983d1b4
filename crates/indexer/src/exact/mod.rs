//! The exact index.
//!
//! Lookups read only the shared [`Runs`]. Events name blocks by the engine's ids, so each slot
//! also has a [`Cache`](cache::Cache), which says what place in the runs each id stands for.

mod blocks;
mod cache;
mod claims;
mod export;
mod import;
mod lanes;
mod pages;
mod successor;
mod table;
mod tally;

use warmlane_core::{BlockHash, CacheEvent, Slot};

use crate::runs::Runs;
use crate::{Applied, CacheIndex, Garbage, ImportError, Overlaps, Segment, Step};
pub use export::Export;
pub use import::Import;
use lanes::Lanes;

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
    lanes: Lanes,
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
        Self { runs: Runs::default(), lanes: Lanes::new(blocks.min(Self::MAX_BLOCKS)) }
    }
}

impl Default for RunIndex {
    fn default() -> Self {
        Self::new()
    }
}

impl CacheIndex for RunIndex {
    fn apply(&mut self, slot: Slot, events: &[CacheEvent]) -> Applied {
        let lane = self.lanes.open(slot);
        let applied = self.lanes.cache_mut(lane).apply(&mut self.runs, events);
        self.runs.collect_garbage();
        applied
    }

    fn lookup(&self, hashes: &[BlockHash], overlaps: &mut Overlaps) {
        self.runs.lookup(hashes, self.lanes.len(), overlaps);
        self.lanes.sort_by_slot(overlaps);
    }

    fn overlap(&self, slot: Slot, hashes: &[BlockHash]) -> u32 {
        self.lanes.lane_of(slot).map_or(0, |lane| self.runs.overlap(lane, hashes))
    }

    fn drop_slot(&mut self, slot: Slot) {
        if let Some(lane) = self.lanes.lane_of(slot) {
            self.lanes.clear(lane, &mut self.runs);
        }
    }

    fn blocks(&self, slot: Slot) -> usize {
        self.lanes.cache_of(slot).map_or(0, |cache| cache.blocks.len())
    }

    fn export(&self, slot: Slot) -> Vec<Segment> {
        let mut export = Export::new();
        while self.export_slice(slot, &mut export) == Step::More {}
        export.finish()
    }

    fn import(&mut self, slot: Slot, segments: &[Segment]) -> Result<(), ImportError> {
        let mut import = Import::new(segments);
        let blocks = import.begin(self.lanes.limit)?;
        // Nobody can look between these slices, so the slot's own lane is filled.
        let lane = self.lanes.open(slot);
        self.lanes.clear(lane, &mut self.runs);
        let cache = self.lanes.cache_mut(lane);
        cache.blocks = blocks;
        while import.fill_slice(cache, &mut self.runs) == Step::More {}
        Ok(())
    }

    fn export_slice(&self, slot: Slot, export: &mut Export) -> Step {
        self.lanes.cache_of(slot).map_or(Step::Done, |cache| export.copy_slice(cache, &self.runs))
    }

    fn import_slice(&mut self, slot: Slot, import: &mut Import<'_>) -> Result<Step, ImportError> {
        let lane = match import.lane.take() {
            Some(lane) => lane,
            None => {
                let blocks = import.begin(self.lanes.limit)?;
                let lane = self.lanes.take_empty();
                self.lanes.cache_mut(lane).blocks = blocks;
                lane
            }
        };
        let step = import.fill_slice(self.lanes.cache_mut(lane), &mut self.runs);
        match step {
            Step::More => import.lane = Some(lane),
            Step::Done => self.lanes.assign(slot, lane, &mut self.runs),
        }
        Ok(step)
    }

    fn retire_slot(&mut self, slot: Slot) {
        if self.lanes.lane_of(slot).is_none_or(|lane| self.lanes.is_small(lane)) {
            return self.drop_slot(slot);
        }
        let empty = self.lanes.take_empty();
        self.lanes.assign(slot, empty, &mut self.runs);
    }

    fn can_reclaim(&self) -> bool {
        self.lanes.has_retired()
    }

    fn reclaim(&mut self) -> Garbage {
        self.lanes.reclaim(&mut self.runs)
    }
}
