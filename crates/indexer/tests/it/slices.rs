//! Exports, imports and drops in slices, with other slots changing between them.

use std::ops::Range;

use fastrand::Rng;
use warmlane_core::Tier::{Device, Host};
use warmlane_core::{BlockHash, CacheEvent, Slot};
use warmlane_indexer::{CacheIndex, Export, Import, RunIndex, Step};

use crate::oracle::Oracle;
use crate::random::seeds;
use crate::support::{A, B, ROOT, after, copy, id, prompt, remove, store, tiers};

const C: Slot = Slot::new(2);
/// Enough for many slices.
const PROMPTS: u64 = 300;

fn blocks_of(number: u64) -> Range<u64> {
    number * 100..number * 100 + 40
}

fn prompts() -> Vec<Vec<BlockHash>> {
    (0..PROMPTS).map(|number| prompt(blocks_of(number))).collect()
}

/// Stores, copies or evicts a part of one prompt.
fn event(rng: &mut Rng) -> CacheEvent {
    let blocks = blocks_of(rng.u64(..PROMPTS));
    let cut = rng.u64(blocks.clone());
    match rng.u8(..6) {
        0 | 1 => store(Device, ROOT, blocks),
        2 => copy(Host, cut..blocks.end),
        3 => remove(Device, blocks.start..cut),
        4 => remove(Device, cut..blocks.end),
        _ => remove(Device, blocks),
    }
}

/// An index beside an oracle for each of its slots.
struct Checked {
    index: RunIndex,
    oracles: [Oracle; 3],
    rng: Rng,
}

impl Checked {
    fn new(seed: u64) -> Self {
        let oracles = std::array::from_fn(|_| Oracle::new(RunIndex::MAX_BLOCKS));
        Self { index: RunIndex::new(), oracles, rng: Rng::with_seed(seed) }
    }

    fn apply(&mut self, slot: Slot, events: &[CacheEvent]) {
        assert_eq!(self.index.apply(slot, events), self.oracles[slot.index()].apply(events));
    }

    fn fill(&mut self, slot: Slot) {
        for number in 0..PROMPTS {
            self.apply(slot, &[store(Device, ROOT, blocks_of(number))]);
        }
    }

    fn churn(&mut self, slot: Slot, events: usize) {
        let events: Vec<_> = (0..events).map(|_| event(&mut self.rng)).collect();
        self.apply(slot, &events);
    }

    #[track_caller]
    fn assert_exact(&self, prompts: &[Vec<BlockHash>]) {
        for (slot, oracle) in [A, B, C].into_iter().zip(&self.oracles) {
            let found = Vec::from_iter(prompts.iter().map(|one| tiers(&self.index, slot, one)));
            assert_eq!(found, oracle.overlaps(prompts), "{slot:?}");
            assert_eq!(self.index.blocks(slot), oracle.blocks.len());
            assert_eq!(self.index.overlap(slot, &prompts[0]), found[0][0]);
        }
    }
}

#[test]
fn an_export_in_slices_equals_one_in_a_single_step() {
    for seed in seeds(4) {
        let mut checked = Checked::new(seed);
        checked.fill(B);
        checked.fill(A);
        checked.churn(A, 300);
        let whole = checked.index.export(A);

        let (mut export, mut slices) = (Export::new(), 1);
        while checked.index.export_slice(A, &mut export) == Step::More {
            checked.churn(B, 300);
            slices += 1;
        }
        assert!(slices > 3);
        assert_eq!(export.finish(), whole);
    }
}

#[test]
fn an_import_shows_only_when_whole_and_joins_what_others_store_meanwhile() {
    let prompts = prompts();
    for seed in seeds(4) {
        let mut source = Checked::new(seed);
        source.fill(A);
        source.churn(A, 600);
        let segments = source.index.export(A);

        let mut checked = Checked::new(seed + 1000);
        checked.churn(A, 100);
        checked.churn(B, 100);
        if seed % 2 == 0 {
            // With this many runs, the search for lost parents takes many slices too.
            let singles = (1_000_000..1_005_000).map(|at| store(Device, ROOT, at..at + 1));
            checked.apply(C, &Vec::from_iter(singles));
        }
        let (mut import, mut slices) = (Import::new(&segments), 1);
        while checked.index.import_slice(A, &mut import).unwrap() == Step::More {
            checked.churn(B, 50);
            if slices % 64 < 3 {
                checked.assert_exact(&prompts);
            }
            slices += 1;
        }
        assert!(slices > 3);
        checked.oracles[0] = source.oracles[0].clone();
        checked.assert_exact(&prompts);

        // The blocks after a hole count again, which they would not if they were stored twice.
        for number in 0..PROMPTS {
            let start = blocks_of(number).start;
            let is_hole = |&bits: &u64| !checked.oracles[0].blocks.contains_key(&id(bits));
            let hole = blocks_of(number).take_while(is_hole).count() as u64;
            checked.apply(A, &[store(Device, ROOT, start..start + hole)]);
        }
        checked.assert_exact(&prompts);
    }
}

#[test]
fn a_retired_slot_is_empty_at_once_and_usable_while_it_is_reclaimed() {
    let prompts = prompts();
    let mut checked = Checked::new(1);
    for slot in [A, B, A, C, A] {
        checked.fill(slot);
        checked.index.retire_slot(slot);
        checked.oracles[slot.index()] = Oracle::new(RunIndex::MAX_BLOCKS);
        let mut slices = 0;
        while checked.index.can_reclaim() {
            checked.assert_exact(&prompts);
            checked.churn(A, 30);
            checked.churn(B, 30);
            drop(checked.index.reclaim());
            slices += 1;
        }
        assert!(slices > 3);
        checked.assert_exact(&prompts);
    }
}

#[test]
fn reclaiming_gives_all_the_memory_back() {
    let mut index = RunIndex::new();
    let kept = allocation_counter::measure(|| {
        index.apply(A, &[store(Device, ROOT, 0..50_000)]);
        index.retire_slot(A);
        while index.can_reclaim() {
            drop(index.reclaim());
        }
    });
    assert!(kept.bytes_max > 1 << 20 && kept.bytes_current < 48 << 10, "{kept:?}");
}

/// A table of this size is replaced bit by bit, several times over.
#[test]
fn a_large_slot_finds_every_id_while_its_table_is_replaced() {
    let blocks_of = |number: u64| number * 100..number * 100 + 70;
    let (mut index, mut rng, mut held) = (RunIndex::new(), Rng::with_seed(1), Vec::new());
    for number in 0..4000 {
        assert_eq!(index.apply(A, &[store(Device, ROOT, blocks_of(number))]).stored, 70);
        held.push(number);
        let any = blocks_of(held[rng.usize(..held.len())]);
        let again = store(Device, after(any.start), any.start + 1..any.start + 1);
        assert_eq!(index.apply(A, &[again]).orphans, 0);
        if held.len() > 700 {
            let evicted = blocks_of(held.swap_remove(rng.usize(..held.len())));
            assert_eq!(index.apply(A, &[remove(Device, evicted)]).removed, 70);
        }
    }
    for number in held {
        let mut ids = Vec::from_iter(blocks_of(number));
        rng.shuffle(&mut ids);
        assert_eq!(index.apply(A, &[remove(Device, ids)]).removed, 70);
    }
    assert_eq!(index.blocks(A), 0);
}
