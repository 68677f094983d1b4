//! The calls that export, replace or drop a member's whole index, at once or in slices.

use warmlane_core::{CacheEvent, Slot};
use warmlane_indexer::{Applied, CacheIndex, Garbage, Import, ImportError, Segment, Step};

use super::Caches;

impl Caches {
    pub(crate) fn index(&self) -> &dyn CacheIndex {
        &*self.index
    }

    /// Rises whenever a member's index may have changed.
    pub(crate) fn index_version(&self, slot: Slot) -> u64 {
        self.slots[slot.index()].index_version
    }

    pub(crate) fn index_drops(&self, slot: Slot) -> u64 {
        self.slots.get(slot.index()).map_or(0, |cache| cache.index_drops)
    }

    pub(crate) fn index_is_dropped(&self, slot: Slot) -> bool {
        self.slots.get(slot.index()).is_some_and(|cache| cache.index_dropped)
    }

    pub(crate) fn import(&mut self, slot: Slot, segments: &[Segment]) -> Result<(), ImportError> {
        self.index.import(slot, segments)?;
        self.imported(slot);
        Ok(())
    }

    pub(crate) fn import_slice(
        &mut self,
        slot: Slot,
        import: &mut Import<'_>,
    ) -> Result<Step, ImportError> {
        let step = self.index.import_slice(slot, import)?;
        if step == Step::Done {
            self.imported(slot);
        }
        Ok(step)
    }

    /// From now on, the memory of a dropped index waits for [`reclaim`](Self::reclaim).
    pub(crate) fn reclaim_later(&mut self) {
        self.reclaims_later = true;
    }

    pub(crate) fn reclaim(&mut self) -> Garbage {
        self.index.reclaim()
    }

    pub(super) fn drop_index(&mut self, slot: Slot) {
        self.slots[slot.index()].index_version += 1;
        if self.reclaims_later {
            self.index.retire_slot(slot);
        } else {
            self.index.drop_slot(slot);
        }
    }

    /// Applies `events`, and drops the index ahead of each clear, which is then quick.
    pub(super) fn apply_to_index(&mut self, slot: Slot, events: &[CacheEvent]) -> Applied {
        let mut applied = Applied::default();
        for part in events.chunk_by(|_, next| !matches!(next, CacheEvent::Cleared)) {
            if matches!(part[0], CacheEvent::Cleared) {
                self.drop_index(slot);
            }
            self.slots[slot.index()].index_version += 1;
            applied += self.index.apply(slot, part);
        }
        applied
    }

    fn imported(&mut self, slot: Slot) {
        self.slots[slot.index()].index_version += 1;
        self.tails.follow_evictions(slot, &*self.index);
        self.explain_misses(slot);
    }
}
