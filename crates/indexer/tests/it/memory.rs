//! The exact index's memory follows what is resident.

use warmlane_core::CacheEvent;
use warmlane_core::Tier::{Device, Host};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};

use crate::support::{A, B, ROOT, after, copy, prompt, remove, store};

/// What even an empty index may keep.
const BASE: i64 = 48 << 10;

/// An index, with the bytes that the allocator says it holds.
#[derive(Default)]
struct Weighed {
    index: RunIndex,
    bytes: i64,
}

impl Weighed {
    fn apply(&mut self, events: &[CacheEvent]) {
        self.bytes += allocation_counter::measure(|| _ = self.index.apply(A, events)).bytes_current;
    }

    #[track_caller]
    fn assert_at_most(&self, bytes_per_block: i64) {
        let (bytes, blocks) = (self.bytes, self.index.blocks(A) as i64);
        assert!(bytes <= BASE + bytes_per_block * blocks, "{bytes} bytes for {blocks} blocks");
    }
}

fn blocks_of(request: u64) -> std::ops::Range<u64> {
    request * 1000..request * 1000 + 300
}

#[test]
fn a_block_takes_at_most_40_bytes_while_a_cache_fills_churns_and_drains() {
    let mut weighed = Weighed::default();
    for request in 0..300_u64 {
        if let Some(old) = request.checked_sub(100) {
            weighed.apply(&[remove(Device, blocks_of(old).rev())]);
        }
        if request < 200 {
            weighed.apply(&[store(Device, ROOT, blocks_of(request))]);
        }
        weighed.assert_at_most(40);
    }
    assert_eq!(weighed.index.blocks(A), 0);
}

#[test]
fn a_long_chain_that_is_mostly_evicted_keeps_only_its_survivors() {
    const LEN: u64 = 50_000;
    let head: fn(u64) -> bool = |at| at < 500;
    let tail: fn(u64) -> bool = |at| at >= LEN - 500;
    let scattered: fn(u64) -> bool = |at| at % 500 == 0;
    for (survives, bytes_per_block) in [(head, 40), (tail, 40), (scattered, 500)] {
        let mut weighed = Weighed::default();
        weighed.apply(&[store(Device, ROOT, 0..LEN)]);
        weighed.apply(&[remove(Device, (0..LEN).filter(|&at| !survives(at)))]);
        weighed.assert_at_most(bytes_per_block);
    }
}

#[test]
fn a_peak_of_runs_and_copies_is_given_back() {
    let singles: Vec<_> = (0..5000).map(|at| store(Device, ROOT, at..at + 1)).collect();
    let mut weighed = Weighed::default();
    weighed.apply(&singles);
    weighed.apply(&singles);
    assert!(weighed.bytes > 10 * BASE);
    weighed.apply(&[remove(Device, (0..4999).chain(0..4999))]);
    weighed.assert_at_most(40);

    weighed.apply(&singles);
    weighed.apply(&[CacheEvent::Cleared]);
    weighed.assert_at_most(0);
}

#[test]
fn refused_blocks_take_no_memory() {
    let mut weighed = Weighed { index: RunIndex::with_limit(100), bytes: 0 };
    for request in 0..100 {
        weighed.apply(&[store(Device, ROOT, blocks_of(request))]);
    }
    assert_eq!(weighed.index.blocks(A), 100);
    weighed.assert_at_most(40);
}

#[test]
fn a_warm_lookup_allocates_nothing() {
    let (mut index, mut overlaps, hashes) = (RunIndex::new(), Overlaps::default(), prompt(0..90));
    index
        .apply(A, &[store(Device, ROOT, 0..50), copy(Host, 0..50), store(Host, after(49), 50..70)]);
    index.apply(B, &[store(Device, ROOT, 0..90)]);
    index.lookup(&hashes, &mut overlaps);
    assert_eq!(allocation_counter::measure(|| index.lookup(&hashes, &mut overlaps)).count_total, 0);
    assert_eq!([overlaps.device(), overlaps.host(), overlaps.disk()], [[50, 90], [20, 0], [0, 0]]);
}
