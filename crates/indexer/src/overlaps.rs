//! The answer to a lookup.

use warmlane_core::{Slot, Tier};

/// How many blocks of one prompt each slot holds, tier by tier.
///
/// Each array is indexed by [`Slot::index`] and may be shorter than the pool: a missing slot holds
/// nothing. Keep one and pass it to every lookup, which then allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct Overlaps {
    pub(crate) tiers: [Vec<u32>; 3],
    /// A buffer for putting a tier's counts in another order.
    pub(crate) spare: Vec<u32>,
}

impl Overlaps {
    /// The leading blocks that each slot holds on its device.
    pub fn device(&self) -> &[u32] {
        &self.tiers[Tier::Device as usize]
    }

    /// The blocks in host memory that follow the device's, without a gap.
    pub fn host(&self) -> &[u32] {
        &self.tiers[Tier::Host as usize]
    }

    /// The blocks on disk that follow the device's and the host's, without a gap.
    pub fn disk(&self) -> &[u32] {
        &self.tiers[Tier::Disk as usize]
    }

    /// One slot's count in one tier.
    pub fn get(&self, slot: Slot, tier: Tier) -> u32 {
        self.tiers[tier as usize].get(slot.index()).copied().unwrap_or(0)
    }

    /// Sets every count to zero. With [`set`](Self::set), this lets another index fill in answers.
    pub fn clear(&mut self) {
        for counts in &mut self.tiers {
            counts.clear();
        }
    }

    /// Sets one slot's count in one tier.
    pub fn set(&mut self, slot: Slot, tier: Tier, blocks: u32) {
        let counts = &mut self.tiers[tier as usize];
        if counts.len() <= slot.index() {
            counts.resize(slot.index() + 1, 0);
        }
        counts[slot.index()] = blocks;
    }
}
