//! The golden files are never written again: every later release must read them as they are. They
//! also hold `warmlane-core` to the hash values that files and peers already have.

use std::time::Duration;

use warmlane_core::{BlockHash, EngineHash, Namespace, Target, View, hash_blocks};
use warmlane_replica::{FormatError, Replica, Snapshot};
use warmlane_scheduler::Segment;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cluster::{LAYOUT, Router, ask};

pub(crate) const SNAPSHOT: &[u8] = include_bytes!("../golden/snapshot-1.bin");
pub(crate) const FROM_THE_FUTURE: &[u8] = include_bytes!("../golden/snapshot-from-the-future.bin");
const LOAD: &[u8] = include_bytes!("../golden/load-1.bin");

fn hashes(namespace: Namespace) -> Vec<BlockHash> {
    hash_blocks(&Vec::from_iter(0..50), LAYOUT.block_size(), namespace)
}

pub(crate) fn snapshot() -> Snapshot {
    let (base, salted) = (hashes(Namespace::BASE), Namespace::new(Some("adapter"), Some("salt")));
    let id = EngineHash::from_bits;
    let mut snapshot = Snapshot::new(Target::new("gpu-0", 1), "org/model", LAYOUT, 41, 0xfeed);
    snapshot.segments = vec![
        Segment::new(
            0,
            Namespace::BASE.root(),
            [1, 0, 0],
            vec![(id(10), base[0]), (id(11), base[1])],
        ),
        Segment::new(2, base[1], [2, 1, 0], vec![(id(12), base[2])]),
        Segment::new(0, salted.root(), [0, 0, 1], vec![(id(20), hashes(salted)[0])]),
    ];
    snapshot
}

fn router() -> Router {
    let mut router = Router::new(1, 0, "linear");
    router.join("gpu-0", 1, LAYOUT);
    router
}

/// `bytes` with one changed, under a checksum that hides it.
fn forged(bytes: &[u8], at: usize, value: u8) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at] = value;
    let seed = u64::from_le_bytes(bytes[8..16].try_into().unwrap());
    let checksum = xxh3_64_with_seed(&bytes[24..], seed);
    bytes[16..24].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

#[test]
fn a_snapshot_of_format_1_is_read_and_matches_todays_hashes() {
    let read = Snapshot::decode(SNAPSHOT).unwrap();
    assert_eq!(read, snapshot());
    assert_eq!(read.encode().unwrap(), SNAPSHOT, "a change of layout takes a new version");

    let router = router();
    let seat = &router.ranks["gpu-0"].0.seat;
    seat.import(&read.segments).unwrap();
    assert_eq!(seat.overlap(&View::of_tokens(LAYOUT, &Vec::from_iter(0..50), Namespace::BASE)), 3);
}

#[test]
fn a_load_message_of_format_1_is_read_and_matches_todays_hashes() {
    let router = router();
    router.replica.receive(LOAD, Duration::ZERO).unwrap();
    // Of four bookings, the first is prefilled and the second released.
    assert_eq!(router.loads(), [(3, (7 + 19 + 4).into(), 80 + 34)]);
    assert_eq!(router.pool.query(&ask(0, 50)).unwrap().chosen_tokens(), 48);
}

#[test]
fn every_truncation_and_every_flipped_bit_is_refused() {
    for length in 0..SNAPSHOT.len() {
        assert_eq!(Snapshot::decode(&SNAPSHOT[..length]), Err(FormatError::Truncated(length)));
    }
    for bit in 0..SNAPSHOT.len() * 8 {
        let mut bytes = SNAPSHOT.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        let error = Snapshot::decode(&bytes).unwrap_err();
        assert!(!matches!(error, FormatError::Newer(_) | FormatError::Malformed(_)), "{error}");
    }
    assert_eq!(Snapshot::decode(&[SNAPSHOT, b"\n"].concat()), Err(FormatError::Corrupt));
}

#[test]
fn other_kinds_newer_versions_and_oversized_messages_are_named() {
    assert_eq!(Snapshot::decode(FROM_THE_FUTURE), Err(FormatError::Newer(60_000)));
    assert_eq!(Snapshot::decode(LOAD), Err(FormatError::Foreign("snapshot")));
    assert_eq!(Snapshot::decode(b"{}"), Err(FormatError::Foreign("snapshot")));

    let replica = Replica::new();
    let padded = [LOAD, &[0; 256 << 10]].concat();
    assert_eq!(replica.receive(&padded, Duration::ZERO), Err(FormatError::TooLarge(256 << 10)));
    assert_eq!(replica.status().unreadable, 1);
}

#[test]
fn nonsense_under_a_good_checksum_is_refused_or_harmless() {
    let mut refused = 0;
    for value in [0, 1, 0x7f, 0xff] {
        for at in 24..SNAPSHOT.len() {
            match Snapshot::decode(&forged(SNAPSHOT, at, value)) {
                Ok(read) => drop(router().ranks["gpu-0"].0.seat.import(&read.segments)),
                Err(_) => refused += 1,
            }
        }
        for at in 24..LOAD.len() {
            let router = router();
            let read = router.replica.receive(&forged(LOAD, at, value), Duration::ZERO);
            refused += usize::from(read.is_err());
            drop(router.route(&ask(0, 50)));
            router.replica.expire(Duration::from_secs(5));
            assert_eq!(router.loads(), [(0, 0.0, 0)]);
        }
    }
    assert!(refused > 100);
}
