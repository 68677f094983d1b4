//! What a scheduler needs from an index that follows engines' events.

use std::fmt;
use std::ops::AddAssign;

use warmlane_core::{BlockHash, CacheEvent, Slot};

use crate::{Export, Import, ImportError, Overlaps, Segment};

/// Knows which slot holds which blocks, from the events that the engines publish.
///
/// Exporting, importing and dropping a large slot take long. So each also comes in slices, between
/// which a caller can let go of its lock. By default, the first slice does all the work.
pub trait CacheIndex: Send {
    /// Applies one batch of a slot's events, in order.
    fn apply(&mut self, slot: Slot, events: &[CacheEvent]) -> Applied;

    /// Overwrites `overlaps` with how much of a prompt each slot holds. `hashes` are the prompt's
    /// chained hashes, from its first block.
    fn lookup(&self, hashes: &[BlockHash], overlaps: &mut Overlaps);

    /// How many leading blocks of a prompt one slot holds on its device.
    fn overlap(&self, slot: Slot, hashes: &[BlockHash]) -> u32;

    /// Forgets a slot and frees its memory. The slot may be used again.
    fn drop_slot(&mut self, slot: Slot);

    /// How many of the engine's blocks are resident in a slot. A block counts once, however many
    /// copies it has and in however many tiers.
    fn blocks(&self, slot: Slot) -> usize;

    /// All that the index knows of a slot.
    fn export(&self, slot: Slot) -> Vec<Segment>;

    /// Replaces a slot with what [`export`](Self::export) gave, so that later events apply as they
    /// would have there.
    ///
    /// # Errors
    ///
    /// If the segments contradict each other or exceed the index's bound. The slot is then as it was.
    fn import(&mut self, slot: Slot, segments: &[Segment]) -> Result<(), ImportError>;

    /// Adds a little more of a slot to `export`. Other slots may change between slices, but if
    /// this one does, the export is worthless.
    fn export_slice(&self, slot: Slot, export: &mut Export) -> Step {
        export.set_whole(self.export(slot));
        Step::Done
    }

    /// Does a little more of an [`import`](Self::import). The slot is as it was until the last
    /// slice replaces it, and may change meanwhile. Once begun, an import must be continued with
    /// the same index until it is done or fails, or else its memory stays in use.
    ///
    /// # Errors
    ///
    /// As for [`import`](Self::import).
    fn import_slice(&mut self, slot: Slot, import: &mut Import<'_>) -> Result<Step, ImportError> {
        self.import(slot, import.segments())?;
        Ok(Step::Done)
    }

    /// Forgets a slot at once, like [`drop_slot`](Self::drop_slot), but may leave its memory for
    /// [`reclaim`](Self::reclaim) to free.
    fn retire_slot(&mut self, slot: Slot) {
        self.drop_slot(slot);
    }

    /// Whether [`reclaim`](Self::reclaim) has work to do.
    fn can_reclaim(&self) -> bool {
        false
    }

    /// Takes out a little of what retired or replaced slots held. No answer changes by this.
    fn reclaim(&mut self) -> Garbage {
        Garbage::default()
    }
}

/// Whether work that is done in slices needs another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Step {
    /// Some of the work is left.
    More,
    /// That was the last slice.
    Done,
}

/// Memory that an index no longer uses. Dropping this frees it, which is best done outside a lock.
#[derive(Default)]
pub struct Garbage {
    _memory: Option<Box<dyn Send>>,
}

impl Garbage {
    /// Keeps `memory` until the garbage is dropped.
    pub fn new(memory: impl Send + 'static) -> Self {
        Self { _memory: Some(Box::new(memory)) }
    }
}

impl fmt::Debug for Garbage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Garbage").finish_non_exhaustive()
    }
}

/// What a batch of events did, counted in blocks. Each block of each event counts in one field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// Blocks stored or copied, repeats included.
    pub stored: usize,
    /// Copies removed.
    pub removed: usize,
    /// Blocks that could not be placed: their parent, or the original of a copy, is unknown.
    pub orphans: usize,
    /// Removals of a block that the slot does not hold in that tier.
    pub unknown: usize,
    /// Blocks left out because the slot is at its bound.
    pub refused: usize,
    /// Whether the batch emptied the slot at some point.
    pub cleared: bool,
}

impl AddAssign for Applied {
    fn add_assign(&mut self, other: Self) {
        self.stored += other.stored;
        self.removed += other.removed;
        self.orphans += other.orphans;
        self.unknown += other.unknown;
        self.refused += other.refused;
        self.cleared |= other.cleared;
    }
}
