//! Engines that take turns to cache a new prompt in place of their oldest. A prompt follows from
//! its serial number, so that fifty million blocks need no model beside the index.

use anyhow::{Result, ensure};
use fastrand::Rng;
use warmlane_core::{BlockHash, CacheEvent, Slot};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};

use crate::fleet::Event;
use crate::workload::{Block, chain};

/// The blocks that every prompt shares, and that every worker therefore holds.
pub const SYSTEM_BLOCKS: usize = 32;

#[derive(Clone, Copy)]
pub struct Shape {
    pub workers: usize,
    /// In blocks.
    pub prompt: usize,
    pub prompts_per_worker: usize,
}

#[derive(Clone)]
pub struct Churn {
    pub shape: Shape,
    /// Prompts so far.
    pub served: usize,
    rng: Rng,
}

impl Churn {
    /// With an index of its full caches.
    pub fn filled(shape: Shape) -> (Self, RunIndex) {
        let (mut churn, mut index) =
            (Self { shape, served: 0, rng: Rng::with_seed(1) }, RunIndex::new());
        for _ in 0..churn.cached() {
            let (slot, events) = churn.next_batch();
            index.apply(slot, &events);
        }
        (churn, index)
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> + use<> {
        (0..self.shape.workers as u32).map(Slot::new)
    }

    pub fn blocks_in(&self, index: &RunIndex) -> usize {
        self.slots().map(|slot| index.blocks(slot)).sum()
    }

    pub fn next_batch(&mut self) -> (Slot, Vec<CacheEvent>) {
        let serial = self.served;
        self.served += 1;
        let own = |serial| self.contents(serial).skip(SYSTEM_BLOCKS);
        let block = |content| Block { id: content, content };
        let stored = if serial < self.shape.workers {
            Event::Stored { parent: None, blocks: self.contents(serial).map(block).collect() }
        } else {
            let parent = Some(SYSTEM_BLOCKS as u64 - 1);
            Event::Stored { parent, blocks: own(serial).map(block).collect() }
        };
        let removed = serial.checked_sub(self.cached()).map(|oldest| {
            let mut tail_first: Vec<u64> = own(oldest).collect();
            tail_first.reverse();
            Event::Removed(tail_first)
        });
        (self.slot(serial), removed.iter().chain([&stored]).map(Event::for_warmlane).collect())
    }

    /// A prompt, with the one slot that holds all of it.
    pub fn some_cached_prompt(&mut self) -> (Slot, Vec<BlockHash>) {
        let serial = self.rng.usize(self.served - self.cached()..self.served);
        (self.slot(serial), chain(self.contents(serial)).collect())
    }

    pub fn verify(&self, index: &RunIndex, (slot, hashes): &(Slot, Vec<BlockHash>)) -> Result<()> {
        let mut expected = vec![SYSTEM_BLOCKS as u32; self.shape.workers];
        expected[slot.index()] = hashes.len() as u32;
        let mut overlaps = Overlaps::default();
        index.lookup(hashes, &mut overlaps);
        ensure!(overlaps.device() == expected, "a wrong answer for a prompt of {slot:?}");
        Ok(())
    }

    fn cached(&self) -> usize {
        self.shape.workers * self.shape.prompts_per_worker
    }

    fn slot(&self, serial: usize) -> Slot {
        Slot::new((serial % self.shape.workers) as u32)
    }

    fn contents(&self, serial: usize) -> impl Iterator<Item = u64> + use<> {
        let mut rng = Rng::with_seed(serial as u64).fork();
        (0..self.shape.prompt)
            .map(move |at| if at < SYSTEM_BLOCKS { at as u64 } else { rng.u64(..) })
    }
}
