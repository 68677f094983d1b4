//! Prompts with images reach the other replicas whole, within format 1.

use warmlane_core::{
    BlockHash, CacheEvent, ContentHash, EngineHash, Namespace, Parent, Repeat, RequestId, Tier,
    View, hash_blocks,
};
use warmlane_scheduler::Ask;

use crate::cluster::{Cluster, LAYOUT, ms};

/// Two exact blocks, then `tail_blocks` of an image and what follows it.
fn hashes(tail_blocks: u64) -> Vec<BlockHash> {
    let mut hashes = hash_blocks(&[7; 32], LAYOUT.block_size(), Namespace::BASE);
    for block in 0..tail_blocks {
        hashes.push(hashes[hashes.len() - 1].child(ContentHash::from_bits(block).keyed(b"image")));
    }
    hashes
}

fn with_image(tail_blocks: u64) -> Ask {
    let tokens = 16 * (2 + tail_blocks as u32) + 8;
    Ask::new(RequestId::anonymous(), View::mixed(LAYOUT, tokens, hashes(tail_blocks), 2).into())
}

#[test]
fn a_peer_remembers_the_tail_until_its_own_events_evict_the_exact_part() {
    // The first announcement arrives, or is lost and asked for again.
    for lost in [false, true] {
        let mut cluster = Cluster::new(2, 1, "linear");
        let placed = cluster.routers[&0].route(&with_image(20));
        if lost {
            assert!(!cluster.messages_of(0).is_empty());
        }
        cluster.run(ms(1000));
        assert_eq!(cluster.routers[&1].loads()[0].1, 23.0);
        placed.booking.finish(None);
        cluster.run(ms(100));

        let peer = &cluster.routers[&1];
        let credit = || {
            let decision = peer.pool.query(&with_image(30)).unwrap();
            decision.winner_row().term("overlap_blocks").unwrap()
        };
        assert_eq!((peer.requests(), credit()), (0, 22.0));

        let ids = [1, 2].map(EngineHash::from_bits);
        let seat = &peer.ranks["w0"].0.seat;
        seat.apply(&[CacheEvent::Stored {
            tier: Tier::Device,
            parent: Parent::Root(Namespace::BASE),
            blocks: ids.map(|id| (id, ContentHash::of(&[7; 16]))).into(),
            repeat: Repeat::Ignored,
        }]);
        seat.apply(&[CacheEvent::Removed { tier: Tier::Device, blocks: vec![ids[1]] }]);
        assert_eq!(credit(), 1.0);
    }
}

/// A reader that knows nothing of tails keeps the first prompt of an id, so that must be the exact
/// part, and no item may be of a new kind.
#[test]
fn the_bytes_are_two_booked_items_of_format_1_with_the_exact_part_first() {
    let cluster = Cluster::new(2, 1, "linear");
    let _placed = cluster.routers[&0].route(&with_image(3));
    let [message] = cluster.messages_of(0).try_into().unwrap();
    assert_eq!(message[8..12], [1, 0, 1, 0], "a load message of version 1");

    let (count, items) = message[40..].split_at(8);
    let brief = &items[4..30];
    let booked = |of_text: u8, hashes: &[BlockHash]| {
        let head = [&[2, 0, 0, 0], brief, &[16, 0, 0, 0, of_text]].concat();
        let numbers = hashes.iter().map(|hash| hash.to_bits());
        let list = [hashes.len() as u64].into_iter().chain(numbers).flat_map(u64::to_le_bytes);
        Vec::from_iter(head.into_iter().chain(list))
    };
    assert_eq!(count, 2u64.to_le_bytes());
    assert_eq!(items, [booked(0, &hashes(3)[..2]), booked(1, &hashes(3)[2..])].concat());
}

#[test]
fn a_tail_longer_than_a_message_is_cut_to_fit() {
    let mut cluster = Cluster::new(2, 1, "linear");
    cluster.max_bytes = 4096;
    let _placed = cluster.routers[&0].route(&with_image(2000));
    cluster.run(ms(100));
    let peer = &cluster.routers[&1];
    assert_eq!(peer.loads()[0].1, 2003.0);
    let named_blocks = peer.pool.query(&with_image(2000)).unwrap().chosen_tokens() / 16;
    assert!((450..512).contains(&named_blocks), "{named_blocks}");
}
