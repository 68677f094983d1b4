//! An index of the prompts that were sent to each slot.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use warmlane_core::{BlockHash, Slot, Tier};

use crate::Overlaps;

/// Guesses what each slot has cached from the prompts that it was sent.
#[derive(Debug, Default)]
pub struct ApproximateIndex {
    slots: HashMap<Slot, Lru>,
    clock: u64,
}

#[derive(Debug)]
struct Lru {
    capacity: usize,
    used: HashMap<BlockHash, u64>,
    oldest: BTreeMap<u64, BlockHash>,
}

impl Default for Lru {
    fn default() -> Self {
        let capacity = ApproximateIndex::DEFAULT_CAPACITY;
        Self { capacity, used: HashMap::default(), oldest: BTreeMap::new() }
    }
}

impl Lru {
    fn trim(&mut self) {
        while self.used.len() > self.capacity
            && let Some((_, hash)) = self.oldest.pop_first()
        {
            self.used.remove(&hash);
        }
    }

    fn leading(&self, hashes: &[BlockHash]) -> u32 {
        hashes.iter().take_while(|hash| self.used.contains_key(hash)).count() as u32
    }
}

impl ApproximateIndex {
    /// The blocks remembered for a slot until [`set_capacity`](Self::set_capacity) says otherwise.
    pub const DEFAULT_CAPACITY: usize = 32_768;

    /// An empty index.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many blocks a slot remembers, and evicts down to that.
    pub fn set_capacity(&mut self, slot: Slot, blocks: usize) {
        let lru = self.slots.entry(slot).or_default();
        lru.capacity = blocks;
        lru.trim();
    }

    /// Notes that a slot was sent a prompt. The least recently used blocks make room, tails first.
    pub fn record(&mut self, slot: Slot, hashes: &[BlockHash]) {
        let lru = self.slots.entry(slot).or_default();
        for &hash in hashes.iter().take(lru.capacity).rev() {
            self.clock += 1;
            if let Some(old) = lru.used.insert(hash, self.clock) {
                lru.oldest.remove(&old);
            }
            lru.oldest.insert(self.clock, hash);
        }
        lru.trim();
    }

    /// Overwrites `overlaps` with how much of a prompt each slot is thought to hold on its device.
    pub fn lookup(&self, hashes: &[BlockHash], overlaps: &mut Overlaps) {
        overlaps.clear();
        for (&slot, lru) in &self.slots {
            overlaps.set(slot, Tier::Device, lru.leading(hashes));
        }
    }

    /// How many leading blocks of a prompt one slot is thought to hold.
    pub fn overlap(&self, slot: Slot, hashes: &[BlockHash]) -> u32 {
        self.slots.get(&slot).map_or(0, |lru| lru.leading(hashes))
    }

    /// Forgets that a slot holds a prompt past its first `keep_blocks` blocks.
    pub fn forget(&mut self, slot: Slot, hashes: &[BlockHash], keep_blocks: u32) {
        let Some(lru) = self.slots.get_mut(&slot) else { return };
        for hash in hashes.iter().skip(keep_blocks as usize) {
            if let Some(old) = lru.used.remove(hash) {
                lru.oldest.remove(&old);
            }
        }
    }

    /// Forgets a slot, with its capacity, and frees its memory.
    pub fn drop_slot(&mut self, slot: Slot) {
        self.slots.remove(&slot);
    }

    /// How many blocks a slot is thought to hold.
    pub fn blocks(&self, slot: Slot) -> usize {
        self.slots.get(&slot).map_or(0, |lru| lru.used.len())
    }
}
