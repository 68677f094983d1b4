//! What replicas learn of each other's bookings, and when.

use futures_util::FutureExt;
use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, PoolRole, RequestId, View};
use warmlane_scheduler::{Ask, DEFAULT_POLICY, Placement, PoolConfig};

use crate::cluster::{Cluster, LAYOUT, Router, ask, ms};

fn streams(router: &Router, count: u32, tokens: u32) -> Vec<Placement> {
    (0..count).map(|topic| router.route(&ask(topic * 7919, tokens))).collect()
}

#[test]
fn a_booking_its_prefill_and_its_release_are_shared_and_its_output_is_not() {
    let mut cluster = Cluster::new(2, 1, "linear");
    let mut placed = cluster.routers[&0].route(&ask(0, 64));
    cluster.run(ms(25));
    assert_eq!(cluster.routers[&1].loads(), [(1, 4.0, 64)]);

    placed.booking.first_token();
    placed.booking.output(0, 160);
    cluster.run(ms(25));
    assert_eq!(cluster.routers[&0].loads(), [(1, 14.0, 0)]);
    assert_eq!(cluster.routers[&1].loads(), [(1, 4.0, 0)]);

    let other = cluster.routers[&1].route(&ask(1, 64));
    assert_eq!(other.decision.chosen_tokens(), 32, "the common prefix is known to be there");
    assert_eq!(cluster.routers[&1].loads()[0].1, 6.0, "and counts once");

    drop((placed, other));
    cluster.run(ms(25));
    assert_eq!(cluster.routers[&1].loads(), [(0, 0.0, 0)]);
}

#[test]
fn a_dead_replicas_bookings_go_within_five_seconds_and_a_late_message_revives_none() {
    let mut cluster = Cluster::new(2, 4, DEFAULT_POLICY);
    let mut held = streams(&cluster.routers[&0], 50, 100);
    cluster.run(ms(1000));
    assert_eq!(cluster.routers[&1].requests(), 50);

    // Its last words hold a beat, a roll of all 50 and a new booking.
    cluster.now += ms(500);
    held.extend(streams(&cluster.routers[&0], 1, 100));
    let late = cluster.messages_of(0);
    assert!(!late.is_empty());
    cluster.routers.remove(&0);
    cluster.run(ms(4500));
    assert_eq!(cluster.routers[&1].loads(), [(0, 0.0, 0); 4]);

    cluster.routers.insert(2, Router::new(2, 4, DEFAULT_POLICY));
    for wait in [0, 1000, 60_000] {
        cluster.run(ms(wait));
        for id in [1, 2] {
            late.iter().for_each(|message| cluster.deliver(id, message));
            assert_eq!(cluster.routers[&id].requests(), 0);
        }
    }
}

#[test]
fn joint_bursts_under_delayed_sync_do_not_move_in_lockstep_and_views_converge() {
    let mut cluster = Cluster::new(4, 8, DEFAULT_POLICY);
    cluster.delays = Box::new(|| vec![ms(200)]);
    let (mut all_alike, mut totals) = (0, [0; 8]);
    for burst in 0..40 {
        let place = |id: u32, router: &Router| {
            let ids = vec![burst * 4 + id; 256];
            let view = View::of_tokens(LAYOUT, &ids, Namespace::BASE);
            router.route(&Ask::new(RequestId::anonymous(), view.into()))
        };
        let held = Vec::from_iter(cluster.routers.iter().map(|(&id, r)| place(id as u32, r)));
        let winner = held[0].decision.winner();
        all_alike += usize::from(held.iter().all(|one| one.decision.winner() == winner));

        cluster.run(ms(250));
        let loads = cluster.routers[&0].loads();
        assert_eq!(cluster.routers[&0].requests(), 4);
        assert!(cluster.routers.values().all(|router| router.loads() == loads));
        totals.iter_mut().zip(loads).for_each(|(total, load)| *total += load.0);
        drop(held);
        cluster.run(ms(250));
    }
    assert!(all_alike <= 1, "all four chose one worker in {all_alike} of 40 bursts");
    assert!(totals.iter().all(|total| (8..=35).contains(total)), "{totals:?}");
}

#[test]
fn a_newcomer_knows_the_load_of_thousands_of_long_prompts_within_two_seconds() {
    let mut cluster = Cluster::new(1, 4, "linear");
    (cluster.delays, cluster.max_bytes) = (Box::new(|| vec![ms(200)]), 16 << 10);
    let held = streams(&cluster.routers[&0], 2000, 4800);
    cluster.run(ms(500));

    cluster.routers.insert(1, Router::new(1, 4, "linear"));
    cluster.run(ms(600));
    for (theirs, ours) in cluster.routers[&0].loads().iter().zip(cluster.routers[&1].loads()) {
        assert_eq!((theirs.0, theirs.2), (ours.0, ours.2));
        assert!(ours.1 > theirs.1, "shared blocks count for each request until hashes come");
    }
    cluster.run(ms(1400));
    assert_eq!(cluster.routers[&0].loads(), cluster.routers[&1].loads());

    cluster.run(ms(1000));
    cluster.sent_bytes = 0;
    cluster.run(ms(1000));
    assert!(cluster.sent_bytes < 60 * held.len(), "rolls took {} bytes", cluster.sent_bytes);
}

#[test]
fn a_prompt_too_long_for_one_message_still_counts_in_full() {
    let mut cluster = Cluster::new(2, 1, "linear");
    cluster.max_bytes = 4096;
    let _held = streams(&cluster.routers[&0], 1, 160_000);
    cluster.run(ms(25));
    assert_eq!(cluster.routers[&1].loads(), [(1, 10_000.0, 160_000)]);
}

#[test]
fn a_replica_that_was_cut_off_rejoins_with_what_it_then_holds() {
    let mut cluster = Cluster::new(2, 2, "linear");
    let mut held = streams(&cluster.routers[&0], 10, 100);
    let _theirs = streams(&cluster.routers[&1], 1, 100);
    cluster.run(ms(100));
    cluster.routers.get_mut(&0).unwrap().online = false;
    held.truncate(4);
    held.extend(streams(&cluster.routers[&0], 2, 300));
    cluster.run(ms(20_000));
    assert_eq!([0, 1].map(|id| cluster.routers[&id].requests()), [6, 1]);

    cluster.routers.get_mut(&0).unwrap().online = true;
    cluster.run(ms(1000));
    assert_eq!(cluster.routers[&1].requests(), 7);
    assert_eq!(cluster.routers[&0].loads(), cluster.routers[&1].loads());
}

#[test]
fn a_worker_that_joins_later_gets_its_foreign_load_even_with_another_block_size() {
    let mut cluster = Cluster::new(1, 1, "linear");
    cluster.routers.insert(1, Router::new(1, 0, "linear"));
    let _held = streams(&cluster.routers[&0], 2, 64);
    cluster.run(ms(1000));
    assert_eq!(cluster.routers[&1].replica.status().unmatched_bookings, 2);

    cluster.routers.get_mut(&1).unwrap().join("w0", 0, LAYOUT);
    cluster.run(ms(25));
    assert_eq!(cluster.routers[&1].loads(), cluster.routers[&0].loads());
    assert_eq!(cluster.routers[&1].replica.status().unmatched_bookings, 0);

    let larger = Layout::new(EngineKind::Vllm, BlockSize::new(32).unwrap());
    cluster.routers.get_mut(&1).unwrap().join("w0", 0, larger);
    cluster.run(ms(25));
    assert_eq!(cluster.routers[&1].loads()[0].1, 4.0, "hashes of another size are left out");
}

#[tokio::test]
async fn foreign_bookings_fill_a_worker_and_their_release_serves_the_queue() {
    let mut cluster = Cluster::new(1, 1, "linear");
    let mut config = PoolConfig::new(PoolRole::Aggregated);
    config.queue.max_concurrency = Some(2);
    cluster.routers.insert(1, Router::with_config(1, 1, "linear", config));
    let held = streams(&cluster.routers[&0], 3, 64);
    cluster.run(ms(1000));
    assert_eq!(cluster.routers[&1].requests(), 3, "they are counted past the limit");

    let (pool, ask) = (cluster.routers[&1].pool.clone(), ask(0, 64));
    let mut waiting = pool.schedule(&ask);
    assert!((&mut waiting).now_or_never().is_none());
    drop(held);
    cluster.run(ms(25));
    assert!(waiting.now_or_never().unwrap().is_ok());
}

#[test]
fn a_stalled_transport_leaves_no_backlog() {
    let cluster = Cluster::new(1, 1, "linear");
    (0..5000).for_each(|topic| cluster.routers[&0].route(&ask(topic, 40)).booking.first_token());
    assert!(cluster.messages_of(0).concat().len() < 200);
}

#[test]
fn messages_hold_no_token_id_request_id_or_worker_name() {
    let mut cluster = Cluster::new(1, 0, "linear");
    cluster.routers.get_mut(&0).unwrap().join("secret-host", 0, LAYOUT);
    let view = View::of_tokens(LAYOUT, &[u32::from_le_bytes(*b"secr"); 64], Namespace::BASE);
    let _held = cluster.routers[&0].route(&Ask::new(RequestId::new("secret-id"), view.into()));
    let bytes = cluster.messages_of(0).concat();
    assert!(bytes.len() > 100 && !bytes.windows(4).any(|window| window == b"secr"));
}
