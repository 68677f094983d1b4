//! Which cache answers for which slot.
//!
//! The runs know a cache by the number of its *lane*, and not by its slot. A slot is thus emptied or
//! replaced in one step, by giving it another lane. A lane without a slot is in no lookup's answer,
//! and can be filled or emptied at leisure.

use warmlane_core::Slot;

use super::cache::Cache;
use super::pages::SLICE_PAGES;
use crate::runs::Runs;
use crate::{Garbage, Overlaps};

#[derive(Debug)]
pub(super) struct Lanes {
    /// By lane.
    caches: Vec<Cache>,
    /// By slot, its lane.
    assigned: Vec<Slot>,
    /// Whether some slot has had a lane of another number than its own.
    shuffled: bool,
    /// The lanes that are still to be emptied. There are never more of them than slots.
    retired: Vec<Slot>,
    empty: Vec<Slot>,
    /// The most blocks in one cache.
    pub(super) limit: usize,
}

impl Lanes {
    pub(super) fn new(limit: usize) -> Self {
        let (caches, assigned, retired, empty) = Default::default();
        Self { caches, assigned, shuffled: false, retired, empty, limit }
    }

    pub(super) fn len(&self) -> usize {
        self.caches.len()
    }

    pub(super) fn lane_of(&self, slot: Slot) -> Option<Slot> {
        self.assigned.get(slot.index()).copied()
    }

    pub(super) fn cache_of(&self, slot: Slot) -> Option<&Cache> {
        Some(&self.caches[self.lane_of(slot)?.index()])
    }

    pub(super) fn cache_mut(&mut self, lane: Slot) -> &mut Cache {
        &mut self.caches[lane.index()]
    }

    /// The lane of `slot`, which may be new.
    pub(super) fn open(&mut self, slot: Slot) -> Slot {
        while self.assigned.len() <= slot.index() {
            let lane = self.take_empty();
            self.shuffled |= lane.index() != self.assigned.len();
            self.assigned.push(lane);
        }
        self.assigned[slot.index()]
    }

    /// An empty lane without a slot.
    pub(super) fn take_empty(&mut self) -> Slot {
        self.empty.pop().unwrap_or_else(|| {
            let lane = Slot::new(self.caches.len() as u32);
            self.caches.push(Cache::new(lane, self.limit));
            lane
        })
    }

    /// Gives `lane` to `slot`, and retires the one that the slot had.
    pub(super) fn assign(&mut self, slot: Slot, lane: Slot, runs: &mut Runs) {
        let old = self.open(slot);
        self.assigned[slot.index()] = lane;
        self.shuffled = true;
        if self.is_small(old) || self.retired.len() >= self.assigned.len() {
            self.clear(old, runs);
            self.empty.push(old);
        } else {
            self.retired.push(old);
        }
    }

    /// Whether emptying `lane` is no more work than one slice.
    pub(super) fn is_small(&self, lane: Slot) -> bool {
        self.caches[lane.index()].blocks.pages.count() <= SLICE_PAGES
    }

    pub(super) fn clear(&mut self, lane: Slot, runs: &mut Runs) {
        self.cache_mut(lane).clear(runs);
        runs.collect_garbage();
    }

    pub(super) fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// Empties some pages of a retired lane.
    pub(super) fn reclaim(&mut self, runs: &mut Runs) -> Garbage {
        let Some(&lane) = self.retired.last() else { return Garbage::default() };
        let cache = &mut self.caches[lane.index()];
        let pages = cache.blocks.pages.dismantle(SLICE_PAGES);
        runs.release_all(lane, pages.runs());
        runs.collect_garbage();
        if cache.blocks.pages.count() > 0 {
            return Garbage::new(pages);
        }
        self.retired.pop();
        self.empty.push(lane);
        Garbage::new((pages, std::mem::replace(cache, Cache::new(lane, self.limit))))
    }

    /// Turns counts by lane into counts by slot.
    pub(super) fn sort_by_slot(&self, overlaps: &mut Overlaps) {
        let Overlaps { tiers, spare } = overlaps;
        for counts in tiers.iter_mut().filter(|counts| !counts.is_empty()) {
            if self.shuffled {
                spare.clear();
                spare.extend(self.assigned.iter().map(|lane| counts[lane.index()]));
                std::mem::swap(counts, spare);
            } else {
                counts.truncate(self.assigned.len());
            }
        }
    }
}
