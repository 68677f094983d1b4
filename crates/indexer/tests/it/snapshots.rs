//! Export and import.

use fastrand::Rng;
use warmlane_core::BlockHash;
use warmlane_core::Tier::{Device, Host};
use warmlane_indexer::{CacheIndex, ImportError, RunIndex, Segment};

use crate::random::seeds;
use crate::support::{A, B, ROOT, after, copy, id, prompt, remove, store, tiers};

#[test]
fn a_segment_ends_only_where_a_prompt_or_its_copies_change() {
    let mut index = RunIndex::new();
    index.apply(A, &[store(Device, ROOT, 0..900), copy(Host, 500..900), remove(Device, [100])]);
    let shape = |s: &Segment| (s.depth(), s.blocks().len(), s.copies());
    let segments = index.export(A);
    assert_eq!(
        segments.iter().map(shape).collect::<Vec<_>>(),
        [(0, 100, [1, 0, 0]), (101, 399, [1, 0, 0]), (500, 400, [1, 1, 0])]
    );
    assert_eq!(segments[1].parent(), prompt(0..101)[100]);
    assert_eq!(index.export(B), []);
}

#[test]
fn imported_blocks_after_a_hole_join_the_chain_that_another_slot_holds() {
    let mut source = RunIndex::new();
    source.apply(B, &[store(Device, ROOT, 0..60), remove(Device, 0..50)]);
    let mut index = RunIndex::new();
    index.apply(A, &[store(Device, ROOT, 0..100)]);
    index.import(B, &source.export(B)).unwrap();
    index.apply(B, &[store(Device, ROOT, 0..50)]);
    assert_eq!([A, B].map(|slot| index.overlap(slot, &prompt(0..100))), [100, 60]);
}

#[test]
fn a_refused_import_names_its_cause_and_changes_nothing() {
    let hash = BlockHash::from_bits(1);
    let segment = |copies, ids: &[u64]| {
        Segment::new(0, hash, copies, ids.iter().map(|&bits| (id(bits), hash)).collect())
    };
    let good = || segment([1, 0, 0], &[26, 27]);
    let mut index = RunIndex::with_limit(4);
    index.apply(A, &[store(Device, ROOT, 0..3)]);
    for (bad, message) in [
        (segment([0, 0, 0], &[1]), "segment 1 holds nothing"),
        (segment([1, 0, 0], &[]), "segment 1 holds nothing"),
        (segment([0, 1, 0], &[26]), "the engine's block id 0x1a appears twice"),
        (segment([1, 0, 0], &[1, 2, 3]), "5 blocks exceed the limit of 4 for one worker"),
    ] {
        let error: ImportError = index.import(A, &[good(), bad]).unwrap_err();
        assert_eq!(error.to_string(), message);
        assert_eq!(index.overlap(A, &prompt(0..3)), 3);
    }
}

/// Segments can be consistent and still be nonsense: cycles, wrong depths, repeated hashes.
#[test]
fn nonsense_that_passes_validation_can_be_used_and_dropped() {
    for seed in seeds(60) {
        let mut rng = Rng::with_seed(seed);
        let hashes = prompt(0..80);
        let mut next_id = 1000..;
        let mut segment = |_| {
            let depth = [0, rng.u32(..80), u32::MAX - rng.u32(..3)][rng.usize(..3)];
            let copies = [1, [0, 1, u32::MAX][rng.usize(..3)], 0];
            let ids = next_id.by_ref().take(rng.usize(1..60)).map(id);
            let blocks = ids.map(|id| (id, hashes[rng.usize(..80)])).collect();
            Segment::new(depth, hashes[rng.usize(..80)], copies, blocks)
        };
        let mut index = RunIndex::new();
        for slot in [A, B] {
            index.import(slot, &(0..5).map(&mut segment).collect::<Vec<_>>()).unwrap();
        }
        let held = index.blocks(A);
        index.apply(A, &[store(Device, after(1000), 0..80), copy(Host, 1000..1100)]);
        index.apply(B, &[remove(Device, (1000..1600).filter(|bits| bits % 40 > 3))]);
        index.import(B, &index.export(A)).unwrap();
        assert_eq!(index.blocks(B), held + 80);
        assert!(tiers(&index, B, &hashes).iter().sum::<u32>() <= 80);

        index.drop_slot(A);
        index.drop_slot(B);
        index.apply(A, &[store(Device, ROOT, 0..80)]);
        assert_eq!([A, B].map(|slot| tiers(&index, slot, &hashes)), [[80, 0, 0], [0, 0, 0]]);
    }
}
