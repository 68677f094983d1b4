//! What a scheduler needs from an index that follows engines' events.

use std::ops::AddAssign;

use warmlane_core::{BlockHash, CacheEvent, Slot};

use crate::{ImportError, Overlaps, Segment};

/// Knows which slot holds which blocks, from the events that the engines publish.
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
