//! Random traffic over a network that loses, repeats, reorders and holds up messages.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use warmlane_scheduler::Placement;

use crate::cluster::{Cluster, LAYOUT, Router, ask, ms};

const WORKERS: usize = 3;

fn bad_network(seed: u64) -> Box<dyn FnMut() -> Vec<Duration>> {
    let mut rng = Rng::with_seed(seed);
    Box::new(move || {
        let copies = [0, 1, 1, 1, 2][rng.usize(..5)];
        let mut delay = || {
            let longest = if rng.u8(..10) == 0 { 30_000 } else { 300 };
            ms(rng.u64(..longest))
        };
        (0..copies).map(|_| delay()).collect()
    })
}

/// The oracle: each worker's requests among the placements that are held.
fn truth(held: &BTreeMap<u64, Vec<Placement>>) -> Vec<u32> {
    let on = |worker: usize| {
        let name = format!("w{worker}");
        held.values().flatten().filter(|one| one.decision.winner().worker() == name).count() as u32
    };
    (0..WORKERS).map(on).collect()
}

fn upset(cluster: &mut Cluster, held: &mut BTreeMap<u64, Vec<Placement>>, rng: &mut Rng) {
    let id = rng.choice(Vec::from_iter(cluster.routers.keys().copied())).unwrap();
    let (router, own) = (cluster.routers.get_mut(&id).unwrap(), held.entry(id).or_default());
    match rng.u8(..100) {
        0 => {
            cluster.routers.remove(&id);
            held.remove(&id);
            let id = rng.u64(10..);
            cluster.routers.insert(id, Router::new(id, WORKERS, "linear"));
        }
        1..=2 => router.online = !router.online,
        3 => router.replica.reconnected(),
        4..=49 => own.push(router.route(&ask(rng.u32(..6), rng.u32(1..200)))),
        // A worker's own bookings stay with its old seat, so only an idle router takes a new one.
        _ if own.is_empty() => router.join("w1", 0, LAYOUT),
        50..=67 => rng.choice(own.iter_mut()).unwrap().booking.first_token(),
        68..=87 => own.swap_remove(rng.usize(..own.len())).booking.finish(None),
        _ => drop(own.swap_remove(rng.usize(..own.len()))),
    }
}

#[test]
fn all_views_become_the_truth_while_late_messages_still_arrive() {
    let mut missed = 0;
    for seed in 0..24 {
        let mut rng = Rng::with_seed(seed);
        let mut cluster = Cluster::new(3, WORKERS, "linear");
        let mut held = BTreeMap::new();
        (cluster.delays, cluster.max_bytes) = (bad_network(seed), 4096);
        for _ in 0..300 {
            upset(&mut cluster, &mut held, &mut rng);
            cluster.run(ms(rng.u64(..50)));
        }

        cluster.delays = Box::new(|| vec![ms(10)]);
        cluster.routers.values_mut().for_each(|router| router.online = true);
        cluster.run(ms(5000));
        let agreed = cluster.routers.values().next().unwrap().loads();
        assert_eq!(Vec::from_iter(agreed.iter().map(|load| load.0)), truth(&held), "seed {seed}");
        for _ in 0..250 {
            for router in cluster.routers.values() {
                assert_eq!(router.loads(), agreed, "seed {seed} at {:?}", cluster.now);
            }
            cluster.run(ms(100));
        }

        held.clear();
        cluster.run(ms(50));
        for router in cluster.routers.values() {
            assert_eq!(router.loads(), [(0, 0.0, 0); WORKERS], "seed {seed}");
            assert_eq!(router.replica.status().peers, 2, "seed {seed}");
            missed += router.replica.status().missed;
        }
    }
    assert!(missed > 1000, "the network lost only {missed} messages");
}

#[test]
fn a_released_booking_never_comes_back_whatever_the_order_of_messages() {
    for seed in 0..40 {
        let mut cluster = Cluster::new(2, 1, "linear");
        let mut held = Vec::from_iter((0..20).map(|n| cluster.routers[&0].route(&ask(n, 64))));
        cluster.run(ms(50));
        cluster.delays = bad_network(seed);
        let mut seen = cluster.routers[&1].requests();
        assert_eq!(seen, 20);
        for _ in 0..80 {
            held.pop();
            cluster.run(ms(25));
            let now = cluster.routers[&1].requests();
            assert!((held.len() as u32..=seen).contains(&now), "seed {seed}: {seen}, then {now}");
            seen = now;
        }
    }
}
