//! Each rule of the exact index, by example.

use warmlane_core::Tier::{Device, Disk, Host};
use warmlane_core::{BlockHash, CacheEvent, Namespace, Parent, Repeat, Slot};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};

use crate::support::{A, B, ROOT, after, copy, prompt, remove, store, store_as, tiers};

#[test]
fn blocks_after_a_hole_count_again_once_it_is_filled() {
    let (mut index, hashes) = (RunIndex::new(), prompt(0..100));
    index.apply(A, &[store(Device, ROOT, 0..100)]);
    index.apply(A, &[remove(Device, 10..90)]);
    assert_eq!((index.overlap(A, &hashes), index.blocks(A)), (10, 20));
    index.apply(A, &[store(Device, after(9), 10..90)]);
    assert_eq!(index.overlap(A, &hashes), 100);
}

#[test]
fn lower_tiers_continue_the_prefix_from_a_parent_in_any_tier() {
    let (mut index, hashes) = (RunIndex::new(), prompt(0..12));
    index.apply(A, &[store(Device, ROOT, 0..2), store(Host, after(1), 2..6)]);
    index
        .apply(A, &[store(Disk, after(5), 6..9), copy(Disk, 0..9), store(Device, after(8), 9..10)]);
    assert_eq!(tiers(&index, A, &hashes), [2, 4, 3]);
    index.apply(A, &[remove(Host, [3])]);
    assert_eq!(tiers(&index, A, &hashes), [2, 1, 6]);
    assert_eq!(index.blocks(A), 10);
}

#[test]
fn a_block_stays_until_its_last_counted_copy_is_removed() {
    let (mut index, hashes) = (RunIndex::new(), prompt([0]));
    index.apply(A, &[store(Device, ROOT, 0..1), copy(Host, 0..1), copy(Host, 0..1)]);
    index.apply(A, &[remove(Device, [0]), remove(Host, [0])]);
    assert_eq!(tiers(&index, A, &hashes), [0, 1, 0]);
    index.apply(A, &[remove(Host, [0])]);
    assert_eq!(tiers(&index, A, &hashes), [0, 0, 0]);
}

#[test]
fn one_removal_ends_a_block_whose_repeats_are_ignored() {
    let stored = store_as(Device, ROOT, [(0, 0)], Repeat::Ignored);
    let mut index = RunIndex::new();
    index.apply(A, &[stored.clone(), stored, remove(Device, [0])]);
    assert_eq!((index.overlap(A, &prompt([0])), index.blocks(A)), (0, 0));
}

#[test]
fn tokens_with_two_ids_count_while_either_is_held() {
    let (mut index, hashes) = (RunIndex::new(), prompt(0..3));
    let alias = store_as(Device, after(0), [(71, 1)], Repeat::AddsCopy);
    index.apply(A, &[store(Device, ROOT, 0..3), alias, remove(Device, [1])]);
    assert_eq!(index.overlap(A, &hashes), 3);
    index.apply(A, &[remove(Device, [71])]);
    assert_eq!(index.overlap(A, &hashes), 1);
}

#[test]
fn an_id_with_new_content_loses_its_old_meaning_in_every_tier() {
    let mut index = RunIndex::new();
    index.apply(A, &[store(Device, ROOT, 0..2), copy(Host, 0..2), copy(Device, 1..2)]);
    index.apply(A, &[store_as(Device, after(0), [(1, 9)], Repeat::AddsCopy)]);
    assert_eq!(tiers(&index, A, &prompt([0, 1])), [1, 0, 0]);
    assert_eq!(index.overlap(A, &prompt([0, 9])), 2);
    index.apply(A, &[remove(Device, [1])]);
    assert_eq!(tiers(&index, A, &prompt([0, 9])), [1, 0, 0]);
}

#[test]
fn what_cannot_be_applied_is_counted() {
    let mut index = RunIndex::with_limit(5);
    let batch = [
        store(Device, after(99), 100..102),
        store(Device, ROOT, 0..9),
        copy(Host, 4..6),
        remove(Disk, [0]),
        remove(Device, [1, 1]),
    ];
    let applied = index.apply(A, &batch);
    assert_eq!((applied.stored, applied.orphans, applied.refused), (6, 3, 4));
    assert_eq!((applied.removed, applied.unknown, applied.cleared), (1, 2, false));
}

#[test]
fn clearing_or_dropping_a_slot_leaves_the_others() {
    let (mut index, hashes) = (RunIndex::new(), prompt(0..40));
    for slot in [A, B] {
        index.apply(slot, &[store(Device, ROOT, 0..40), copy(Host, 0..40)]);
    }
    assert!(index.apply(A, &[CacheEvent::Cleared, store(Device, ROOT, 0..3)]).cleared);
    assert_eq!([A, B].map(|slot| tiers(&index, slot, &hashes)), [[3, 0, 0], [40, 0, 0]]);
    index.drop_slot(B);
    assert_eq!([A, B].map(|slot| tiers(&index, slot, &hashes)), [[3, 0, 0], [0, 0, 0]]);
    assert_eq!(index.apply(B, &[store(Device, after(39), 40..41)]).orphans, 1);
}

#[test]
fn a_prefix_that_every_slot_holds_part_of_follows_each_change() {
    let (mut index, mut overlaps, hashes) = (RunIndex::new(), Overlaps::default(), prompt(0..90));
    let mut expected: Vec<u32> = (0..100).collect();
    for blocks in 0..100 {
        index.apply(Slot::new(blocks), &[store(Device, ROOT, 0..blocks.into())]);
    }
    expected[90..].fill(90);
    index.apply(Slot::new(50), &[remove(Device, [7])]);
    index.apply(Slot::new(51), &[remove(Device, [0])]);
    index.drop_slot(Slot::new(52));
    expected[50..53].copy_from_slice(&[7, 0, 0]);
    index.lookup(&hashes, &mut overlaps);
    assert_eq!(overlaps.device(), expected);

    for slot in 3..100 {
        index.drop_slot(Slot::new(slot));
        expected[slot as usize] = 0;
        index.lookup(&hashes, &mut overlaps);
        assert_eq!(overlaps.device(), expected);
    }
}

#[test]
fn namespaces_do_not_share_blocks() {
    let mut index = RunIndex::new();
    index.apply(A, &[store(Device, Parent::Root(Namespace::new(Some("lora"), None)), 0..4)]);
    assert_eq!((index.overlap(A, &prompt(0..4)), index.blocks(A)), (0, 4));
}

#[test]
fn a_chain_that_branches_at_every_block_needs_no_stack() {
    const DEPTH: u64 = 10_000;
    let check = || {
        let mut index = RunIndex::new();
        index.apply(A, &[store(Device, ROOT, 0..1)]);
        for at in 1..DEPTH {
            let dead_end = store(Device, after(at - 1), DEPTH + at..DEPTH + at + 1);
            index.apply(A, &[dead_end, store(Device, after(at - 1), at..at + 1)]);
        }
        index.import(B, &index.export(A)).unwrap();
        index.drop_slot(A);
        assert_eq!(tiers(&index, B, &prompt(0..DEPTH)), [DEPTH as u32, 0, 0]);
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(check).unwrap().join().unwrap();
}

#[test]
fn a_chain_whose_hashes_all_collide_is_held_and_freed() {
    // The chain step can be inverted, so one content makes a block's hash equal its parent's.
    let first = prompt([0])[0];
    let mixed = first.to_bits().wrapping_sub(0x2545_f491_4f6c_dd1d);
    let looping = (mixed ^ (mixed >> 32)).wrapping_mul(0xf1de_83e1_9937_733d);
    let looping = looping ^ first.to_bits().rotate_left(23);
    let hashes: Vec<BlockHash> = prompt([0].into_iter().chain([looping; 99]));
    assert_eq!(hashes, [first; 100]);

    let mut index = RunIndex::new();
    let blocks = (1..100).map(|bits| (bits, looping));
    index.apply(
        A,
        &[store(Device, ROOT, 0..1), store_as(Device, after(0), blocks, Repeat::Ignored)],
    );
    assert_eq!(index.overlap(A, &hashes), 100);
    assert_eq!(index.apply(A, &[remove(Device, 0..100)]).removed, 100);
    assert_eq!(tiers(&index, A, &hashes), [0, 0, 0]);
}
