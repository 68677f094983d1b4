//! The exact index beside its oracle, under seeded random events.

use std::ops::Range;

use fastrand::Rng;
use foldhash::HashMap;
use warmlane_core::{BlockHash, CacheEvent, Repeat, Slot, Tier};
use warmlane_indexer::{CacheIndex, Import, Overlaps, RunIndex, Segment, Step};

use crate::oracle::{Block, Oracle};
use crate::support::{ROOT, after, id, prompt, remove, store_as};

/// The contents of prompts that branch off each other at any depth.
pub(crate) fn family(rng: &mut Rng, prompts: usize, longest: usize) -> Vec<Vec<u64>> {
    let mut family = vec![Vec::new()];
    for _ in 0..prompts {
        let relative = &family[rng.usize(..family.len())];
        let shared = if rng.bool() { relative.len() } else { rng.usize(..=relative.len()) };
        let mut contents = relative[..shared.min(longest - 1)].to_vec();
        contents.resize_with(rng.usize(contents.len() + 1..=longest), || rng.u64(..));
        family.push(contents);
    }
    family.split_off(1)
}

/// An engine that may say anything, but mostly about a few related prompts.
struct Engine {
    rng: Rng,
    contents: Vec<Vec<u64>>,
    prompts: Vec<Vec<BlockHash>>,
    /// Whether ids may have aliases, or be reused for other content.
    odd_ids: bool,
    tiers: usize,
}

impl Engine {
    fn new(seed: u64, longest: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let contents = family(&mut rng, 6, longest);
        let prompts = contents.iter().map(|contents| prompt(contents.iter().copied())).collect();
        Self { odd_ids: rng.bool(), tiers: rng.usize(1..=3), rng, contents, prompts }
    }

    fn range(&mut self, len: usize) -> Range<usize> {
        let start = if self.rng.u8(..3) == 0 { 0 } else { self.rng.usize(..len) };
        match self.rng.u8(..4) {
            0 => start..start + 1,
            1 => start..len,
            _ => start..self.rng.usize(start..=len),
        }
    }

    fn event(&mut self) -> CacheEvent {
        let which = self.rng.usize(..self.prompts.len());
        let range = self.range(self.prompts[which].len());
        let Self { rng, .. } = self;
        let tier = Tier::ALL[rng.usize(..self.tiers)];
        let repeat = if rng.u8(..4) == 0 { Repeat::AddsCopy } else { Repeat::Ignored };
        let naming = if self.odd_ids { rng.u8(..6) } else { u8::MAX };
        let name = |at: usize| match (naming, self.prompts[which][at].to_bits()) {
            (0, bits) => bits % 29,
            (1 | 2, bits) if bits % u64::from(naming) == 0 => !bits,
            (_, bits) => bits,
        };
        let mut ids: Vec<u64> = range.clone().map(name).collect();
        match rng.u8(..100) {
            0 => CacheEvent::Cleared,
            1..50 => {
                let parent = range.start.checked_sub(1).map_or(ROOT, |at| after(name(at)));
                let contents = self.contents[which][range].iter().copied();
                store_as(tier, parent, ids.into_iter().zip(contents), repeat)
            }
            50..58 => {
                CacheEvent::Copied { tier, blocks: ids.into_iter().map(id).collect(), repeat }
            }
            kind => {
                match kind % 4 {
                    0 => ids.reverse(),
                    1 => rng.shuffle(&mut ids),
                    2 => ids.retain(|_| rng.u8(..20) > 0),
                    _ => {}
                }
                remove(tier, ids)
            }
        }
    }
}

fn slot(index: usize) -> Slot {
    Slot::new(index as u32)
}

/// What a file would keep of a slot, checked against the oracle, in some other order.
fn saved(index: &RunIndex, at: usize, oracle: &Oracle, rng: &mut Rng) -> Vec<Segment> {
    let rebuild = |s: &Segment| Segment::new(s.depth(), s.parent(), s.copies(), s.blocks().into());
    let mut segments: Vec<Segment> = index.export(slot(at)).iter().map(rebuild).collect();
    let mut blocks = HashMap::default();
    for segment in &segments {
        let copies = segment.copies();
        blocks.extend(segment.blocks().iter().map(|&(id, hash)| (id, Block { hash, copies })));
    }
    assert_eq!(blocks, oracle.blocks);
    rng.shuffle(&mut segments);
    segments
}

fn agrees_with_the_oracle(seed: u64, slots: usize, longest: usize, steps: usize) {
    let mut engine = Engine::new(seed, longest);
    let limit = if seed.is_multiple_of(5) { longest } else { RunIndex::MAX_BLOCKS };
    let mut index = RunIndex::with_limit(limit);
    let mut oracles = vec![Oracle::new(limit); slots];
    let mut expected = vec![oracles[0].overlaps(&engine.prompts); slots];
    let mut overlaps = Overlaps::default();
    for step in 0..steps {
        let context = format!("seed {seed}, step {step}");
        let (at, other) = (engine.rng.usize(..slots), engine.rng.usize(..slots));
        match engine.rng.u8(..60) {
            0 => {
                index.drop_slot(slot(at));
                oracles[at] = Oracle::new(limit);
            }
            1..4 => {
                let segments = saved(&index, other, &oracles[other], &mut engine.rng);
                if engine.rng.bool() {
                    index.import(slot(at), &segments).unwrap();
                } else {
                    let mut import = Import::new(&segments);
                    while index.import_slice(slot(at), &mut import).unwrap() == Step::More {}
                }
                oracles[at] = oracles[other].clone();
            }
            4..6 => {
                let old = std::mem::replace(&mut index, RunIndex::with_limit(limit));
                for at in (at..at + slots).map(|at| at % slots) {
                    index
                        .import(slot(at), &saved(&old, at, &oracles[at], &mut engine.rng))
                        .unwrap();
                }
            }
            _ => {
                let batch: Vec<_> = (0..engine.rng.u8(1..5)).map(|_| engine.event()).collect();
                assert_eq!(index.apply(slot(at), &batch), oracles[at].apply(&batch), "{context}");
            }
        }

        assert_eq!(index.blocks(slot(at)), oracles[at].blocks.len(), "{context}");
        expected[at] = oracles[at].overlaps(&engine.prompts);
        for (which, prompt) in engine.prompts.iter().enumerate() {
            index.lookup(prompt, &mut overlaps);
            for (at, expected) in expected.iter().enumerate() {
                let found = Tier::ALL.map(|tier| overlaps.get(slot(at), tier));
                assert_eq!(found, expected[which], "{context}");
                assert_eq!(index.overlap(slot(at), prompt), found[0], "{context}");
            }
        }
    }
}

/// `WARMLANE_TEST_EFFORT=1000` searches that many times as long.
pub(crate) fn seeds(usual: u64) -> Range<u64> {
    0..usual * std::env::var("WARMLANE_TEST_EFFORT").map_or(1, |effort| effort.parse().unwrap())
}

#[test]
fn short_prompts() {
    seeds(40).for_each(|seed| agrees_with_the_oracle(seed, 3, 8, 150));
}

#[test]
fn prompts_of_many_pages() {
    seeds(15).for_each(|seed| agrees_with_the_oracle(seed, 3, 150, 120));
}

#[test]
fn prompts_longer_than_a_run() {
    seeds(2).for_each(|seed| agrees_with_the_oracle(seed + 1, 3, 9000, 16));
}

#[test]
fn prompts_that_many_slots_hold() {
    seeds(2).for_each(|seed| agrees_with_the_oracle(seed + 3, 60, 50, 500));
}
