//! The order in which one slot's blocks were last used.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::runs::{Place, RunId, Stretch};

/// An LRU list of stretches that do not overlap. Within a stretch, the last block is the oldest.
#[derive(Debug, Default)]
pub(super) struct Recency {
    /// Each stretch by its last place, with when it was used.
    by_place: BTreeMap<Place, (Stretch, u64)>,
    /// The next to be evicted comes first.
    by_age: BTreeMap<(u64, Reverse<u16>), Stretch>,
    clock: u64,
    blocks: usize,
}

impl Recency {
    pub(super) fn blocks(&self) -> usize {
        self.blocks
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = RunId> {
        self.by_place.keys().map(|place| place.run)
    }

    /// Makes `stretch` the most recently used.
    pub(super) fn touch(&mut self, stretch: Stretch) {
        self.remove(stretch);
        self.clock += 1;
        self.insert(stretch, self.clock);
    }

    /// Removes whatever it has of `gone`. What is left of a stretch keeps its age.
    pub(super) fn remove(&mut self, gone: Stretch) {
        let first = Place { run: gone.run, offset: gone.start };
        while let Some((_, &(old, used))) = self.by_place.range(first..).next()
            && old.run == gone.run
            && old.start < gone.end
        {
            self.by_place.remove(&old.last());
            self.by_age.remove(&(used, Reverse(old.end)));
            self.blocks -= old.len();
            self.insert(Stretch { end: gone.start, ..old }, used);
            self.insert(Stretch { start: gone.end, ..old }, used);
        }
    }

    /// Removes and returns some of the oldest blocks, if there are more than `capacity`.
    pub(super) fn evict_towards(&mut self, capacity: usize) -> Option<Stretch> {
        let excess = self.blocks.checked_sub(capacity).filter(|&excess| excess > 0)?;
        let (_, &oldest) = self.by_age.first_key_value()?;
        let tail = Stretch { start: oldest.end - excess.min(oldest.len()) as u16, ..oldest };
        self.remove(tail);
        Some(tail)
    }

    fn insert(&mut self, stretch: Stretch, used: u64) {
        if stretch.start < stretch.end {
            self.by_place.insert(stretch.last(), (stretch, used));
            self.by_age.insert((used, Reverse(stretch.end)), stretch);
            self.blocks += stretch.len();
        }
    }
}
