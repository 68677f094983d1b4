//! The approximate index.

use fastrand::Rng;
use foldhash::HashSet;
use warmlane_core::{BlockHash, Slot, Tier};
use warmlane_indexer::{ApproximateIndex, Overlaps};

use crate::random::{family, seeds};
use crate::support::{A, prompt};

/// An LRU list of single blocks, newest first.
#[derive(Clone)]
struct Oracle {
    blocks: Vec<BlockHash>,
    capacity: usize,
}

impl Oracle {
    fn new() -> Self {
        Self { blocks: Vec::new(), capacity: ApproximateIndex::DEFAULT_CAPACITY }
    }

    fn forget(&mut self, hashes: &[BlockHash]) {
        let gone: HashSet<_> = hashes.iter().collect();
        self.blocks.retain(|hash| !gone.contains(hash));
    }

    fn record(&mut self, hashes: &[BlockHash]) {
        self.forget(hashes);
        self.blocks.splice(..0, hashes.iter().copied());
        self.blocks.truncate(self.capacity);
    }

    fn overlaps(&self, prompts: &[Vec<BlockHash>]) -> Vec<u32> {
        let held: HashSet<_> = self.blocks.iter().collect();
        let overlap =
            |prompt: &Vec<_>| prompt.iter().take_while(|hash| held.contains(hash)).count();
        prompts.iter().map(|prompt| overlap(prompt) as u32).collect()
    }
}

fn agrees_with_the_oracle(seed: u64, longest: usize, steps: usize) {
    let mut rng = Rng::with_seed(seed);
    let prompts: Vec<_> = family(&mut rng, 8, longest).into_iter().map(prompt).collect();
    let (mut index, mut overlaps) = (ApproximateIndex::new(), Overlaps::default());
    let mut oracles = vec![Oracle::new(); 3];
    let mut expected = vec![vec![0; prompts.len()]; 3];
    for step in 0..steps {
        let slot = Slot::new(rng.u32(..3));
        let oracle = &mut oracles[slot.index()];
        let whole = &prompts[rng.usize(..prompts.len())];
        let hashes = if rng.bool() { whole } else { &whole[..rng.usize(..=whole.len())] };
        match rng.u8(..40) {
            0 => {
                index.drop_slot(slot);
                *oracle = Oracle::new();
            }
            1..6 => {
                oracle.capacity = rng.usize(..2 * longest);
                oracle.record(&[]);
                index.set_capacity(slot, oracle.capacity);
            }
            6..12 => {
                let keep = rng.usize(..hashes.len() + 2);
                index.forget(slot, hashes, keep as u32);
                oracle.forget(hashes.get(keep..).unwrap_or_default());
            }
            _ => {
                index.record(slot, hashes);
                oracle.record(hashes);
            }
        }

        assert_eq!(index.blocks(slot), oracle.blocks.len(), "seed {seed}, step {step}");
        expected[slot.index()] = oracle.overlaps(&prompts);
        for (which, prompt) in prompts.iter().enumerate() {
            index.lookup(prompt, &mut overlaps);
            for (slot, expected) in (0..).map(Slot::new).zip(&expected) {
                let found = [overlaps.get(slot, Tier::Device), index.overlap(slot, prompt)];
                assert_eq!(found, [expected[which]; 2], "seed {seed}, step {step}");
            }
        }
    }
}

#[test]
fn it_is_an_lru_of_blocks_that_evicts_tails_first() {
    seeds(15).for_each(|seed| agrees_with_the_oracle(seed, 8, 150));
    seeds(10).for_each(|seed| agrees_with_the_oracle(seed, 120, 120));
    seeds(1).for_each(|seed| agrees_with_the_oracle(seed, 9000, 12));
}

#[test]
fn a_hot_prefix_survives_a_flood_of_unique_prompts_in_bounded_memory() {
    let mut index = ApproximateIndex::new();
    index.set_capacity(A, 2000);
    let hot = prompt(0..50);
    let flood = allocation_counter::measure(|| {
        for request in 1..2000 {
            let prefix = if request % 10 == 1 { 0..50 } else { 0..0 };
            index.record(A, &prompt(prefix.chain(request * 1000..request * 1000 + 100)));
            assert!(index.blocks(A) <= 2000);
            assert_eq!(index.overlap(A, &hot), 50);
        }
    });
    assert!(flood.bytes_max < 2000 * 20, "{flood:?}");
}

#[test]
fn a_prompt_larger_than_the_cache_leaves_its_head() {
    let (mut index, hashes) = (ApproximateIndex::new(), prompt(0..50_000));
    index.set_capacity(A, 100);
    let record = allocation_counter::measure(|| index.record(A, &hashes));
    assert_eq!(index.overlap(A, &hashes), 100);
    assert!(record.bytes_max < 4000, "{record:?}");
}
