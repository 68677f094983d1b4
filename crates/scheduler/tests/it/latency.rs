//! The `latency` policy with what the pool learns and holds for it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use warmlane_core::{Namespace, PoolRole, RequestId, Slot, View};
use warmlane_scheduler::{Admission, Ask, Grant, Knowledge, PoolConfig, Ticket};

use crate::bench::*;

const GPU: Duration = Duration::from_micros(40);
const STEP: Duration = Duration::from_millis(10);

fn slot(grant: &Grant) -> usize {
    grant.decision.winner_row().slot().index()
}

fn term(grant: &Grant, name: &str) -> f64 {
    grant.decision.winner_row().term(name).unwrap()
}

fn chat(parts: &[Range<u32>]) -> Ask {
    let tokens: Vec<u32> = parts.iter().cloned().flatten().collect();
    Ask::new(RequestId::anonymous(), View::of_tokens(LAYOUT, &tokens, Namespace::BASE).into())
}

/// Workers without events, each with its time for a token.
struct Fleet {
    bench: Bench,
    speeds: Vec<Duration>,
    rng: Rng,
    next_token: u32,
}

impl Fleet {
    fn new(speeds: &[Duration], change: impl FnOnce(&mut PoolConfig)) -> Self {
        let mut bench = Bench::new("latency", speeds.len(), change);
        for slot in (0..speeds.len() as u32).map(Slot::new) {
            bench.change_member(slot, |member| member.knowledge = Knowledge::Approximate);
        }
        Self { bench, speeds: speeds.to_vec(), rng: Rng::with_seed(7), next_token: 1 << 20 }
    }

    /// A fleet whose speed the pool has learned.
    fn trained(speeds: &[Duration], change: impl FnOnce(&mut PoolConfig)) -> Self {
        let mut fleet = Self::new(speeds, change);
        for turn in 0..20 * speeds.len() {
            let tokens = fleet.fresh(2000);
            fleet.serve(&pinned(&format!("w{}", turn % speeds.len()), tokens));
        }
        fleet
    }

    fn fresh(&mut self, tokens: u32) -> Range<u32> {
        self.next_token += tokens;
        self.next_token - tokens..self.next_token
    }

    fn cold(&mut self, tokens: u32) -> Ask {
        ask(self.fresh(tokens))
    }

    /// The true time of a prefill, give or take a fifth.
    fn prefill_time(&mut self, grant: &Grant) -> Duration {
        let uncached = grant.decision.prompt_tokens() - grant.decision.chosen_tokens();
        (STEP + self.speeds[slot(grant)] * uncached).mul_f64(0.8 + 0.4 * self.rng.f64())
    }

    /// Runs one request with nothing else in flight.
    fn serve(&mut self, ask: &Ask) -> Grant {
        let grant = self.bench.place(ask);
        let prefill = self.prefill_time(&grant);
        self.bench.now += prefill;
        self.bench.pool.first_token(grant.booking, self.bench.now);
        self.bench.wait(500);
        self.bench.finish(&grant);
        grant
    }

    /// Lets time pass until the pool answers a waiter.
    fn next_answer(&mut self) -> (Ticket, Grant) {
        loop {
            if let Some((ticket, answer)) = self.bench.pool.poll(self.bench.now) {
                return (ticket, answer.unwrap());
            }
            self.bench.now = self.bench.pool.next_deadline().unwrap();
        }
    }
}

#[test]
fn speed_is_learned_on_a_gpu_and_on_a_cpu() {
    for speed in [GPU, GPU * 100] {
        let mut fleet = Fleet::trained(&[speed], |_| ());
        let ask = fleet.cold(3000);
        let error = term(&fleet.serve(&ask), "cost_prefill") / (speed * 3000).as_secs_f64();
        assert!((0.85..1.15).contains(&error), "{error}");
    }
}

#[test]
fn speed_is_learned_from_events_and_from_a_prefill_workers_replies() {
    for role in [PoolRole::Aggregated, PoolRole::Prefill] {
        let mut bench = Bench::new("latency", 1, |config| config.role = role);
        let mut estimate = 0.0;
        for tokens in (0..20).map(|turn| turn * 1600..turn * 1600 + 1600) {
            let grant = bench.place(&ask_with(tokens.clone(), |ask| ask.streamed = false));
            estimate = term(&grant, "cost_prefill");
            bench.wait(5000);
            if role == PoolRole::Aggregated {
                bench.apply(W0, stored(tokens));
                bench.wait(60_000);
            }
            bench.finish(&grant);
        }
        assert!((4.0..5.5).contains(&estimate), "{role}: {estimate}");
    }
}

#[test]
fn a_slow_worker_is_avoided_and_tried_again_once_it_has_recovered() {
    let mut fleet = Fleet::trained(&[GPU, GPU * 3], |_| ());
    let share_of_w1 = |fleet: &mut Fleet, requests: usize| {
        let to_w1 = (0..requests).filter(|_| {
            let ask = fleet.cold(500);
            slot(&fleet.serve(&ask)) == 1
        });
        to_w1.count() * 100 / requests
    };
    assert!(share_of_w1(&mut fleet, 600) < 10);
    fleet.speeds[1] = GPU;
    share_of_w1(&mut fleet, 1000);
    assert!(share_of_w1(&mut fleet, 200) > 30);
}

#[test]
fn paced_chats_stay_home_and_a_system_prompt_does_not_capture_the_fleet() {
    for (system, speed) in [(0, GPU), (900, GPU), (900, GPU * 100), (9000, GPU)] {
        for turn_by_turn in [false, true] {
            let mut fleet = Fleet::new(&[speed; 8], |_| ());
            let mut order: Vec<(u32, u32)> = (0..32 * 5).map(|n| (n / 5, n % 5)).collect();
            if turn_by_turn {
                order.sort_by_key(|&(_, turn)| turn);
            }
            let (mut homes, mut served, mut moves) = (HashMap::new(), [0; 8], 0);
            for (number, turn) in order {
                let own = (number + 1) * 10_000;
                let worker = slot(&fleet.serve(&chat(&[0..system, own..own + 100 * (turn + 1)])));
                served[worker] += 1;
                moves += u32::from(homes.insert(number, worker).is_some_and(|home| home != worker));
            }
            assert_eq!(moves, 0);
            assert!(served.iter().all(|requests| (5..40).contains(requests)), "{served:?}");
        }
    }
}

#[test]
fn a_repeated_prompt_is_not_spread() {
    let mut fleet = Fleet::new(&[GPU; 4], |_| ());
    let home = slot(&fleet.serve(&ask(0..500)));
    assert!((0..50).all(|_| slot(&fleet.serve(&ask(0..500))) == home));
}

#[test]
fn a_copy_that_is_made_on_purpose_shows_what_was_waived() {
    let mut fleet = Fleet::new(&[GPU; 2], |_| ());
    let mut credits = [const { Vec::new() }; 2];
    for _ in 0..16 {
        let own = fleet.fresh(200);
        let grant = fleet.bench.place(&chat(&[0..1800, own]));
        credits[slot(&grant)].push(grant.decision.winner_row().term("copy_credit").unwrap());
    }
    // One worker computed the prefix first, and the other copied it.
    assert_eq!(credits.iter().filter(|of_worker| of_worker[0] > 0.0).count(), 1, "{credits:?}");
    assert!(credits.iter().flat_map(|of_worker| &of_worker[1..]).all(|&credit| credit == 0.0));
}

#[test]
fn a_burst_with_a_common_prompt_warms_every_worker() {
    for role in [PoolRole::Aggregated, PoolRole::Prefill, PoolRole::Decode] {
        let mut fleet = Fleet::new(&[GPU; 8], |config| config.role = role);
        let mut served = [0; 8];
        for _ in 0..64 {
            let own = fleet.fresh(200);
            served[slot(&fleet.bench.place(&chat(&[0..1800, own])))] += 1;
        }
        assert!(served.iter().all(|requests| (5..12).contains(requests)), "{role}: {served:?}");
    }
}

#[test]
fn a_shared_prefix_is_copied_to_an_idle_worker_but_not_to_one_that_is_as_busy() {
    for (others, winner) in [(0, "w1"), (24, "w0")] {
        let mut fleet = Fleet::trained(&[GPU; 2], |_| ());
        for (worker, prefix, requests) in [("w0", 0..4000, 28), ("w1", 5000..9000, others)] {
            for _ in 0..requests {
                let mut ask = chat(&[prefix.clone(), fleet.fresh(400)]);
                ask.pin = Some(worker.into());
                let grant = fleet.bench.place(&ask);
                let prefill = fleet.prefill_time(&grant);
                fleet.bench.now += prefill;
                fleet.bench.pool.first_token(grant.booking, fleet.bench.now);
            }
        }
        let next = chat(&[0..4000, fleet.fresh(400)]);
        let decision = fleet.bench.pool.query(&next, fleet.bench.now).unwrap();
        let copy = decision.scorecard().row(1).term("cost_prefill").unwrap();
        assert_eq!(copy > (GPU * 3500).as_secs_f64(), winner == "w0", "{decision:?}");
        assert_eq!(decision.winner().worker(), winner, "{decision:?}");
    }
}

/// An engine computes many short prompts in one step, so it must be given them together.
#[test]
fn prompts_of_a_few_steps_are_not_let_in_one_at_a_time() {
    let mut fleet = Fleet::trained(&[GPU], |_| ());
    for _ in 0..20 {
        let ask = fleet.cold(1000);
        assert_eq!(fleet.bench.place(&ask).waited, Duration::ZERO);
    }
}

#[test]
fn a_short_prompt_overtakes_a_held_one_and_a_slight_one_is_not_held() {
    let mut fleet = Fleet::trained(&[GPU], |_| ());
    let [first, long, short, slight] = [20_000, 10_000, 3000, 100].map(|n| fleet.cold(n));
    let first = fleet.bench.place(&first);
    let (long, short) = (fleet.bench.enqueue(&long), fleet.bench.enqueue(&short));
    fleet.bench.place(&slight);
    assert!(fleet.bench.wait(500).is_empty());
    fleet.bench.pool.first_token(first.booking, fleet.bench.now);
    assert_eq!([fleet.next_answer().0, fleet.next_answer().0], [short, long]);
}

#[test]
fn a_request_waits_for_its_warm_worker_but_leaves_it_when_that_is_stuck() {
    for stuck in [false, true] {
        let mut fleet = Fleet::trained(&[GPU; 2], |_| ());
        fleet.serve(&pinned("w0", 0..10_000));
        let other = fleet.fresh(5000);
        fleet.bench.place(&pinned("w0", other));
        fleet.bench.enqueue(&ask(0..12_000));
        // Nobody gets there first, but the worker is past its time when the pool next looks.
        fleet.bench.now += Duration::from_millis(if stuck { 2000 } else { 0 });
        let (_, grant) = fleet.next_answer();
        assert_eq!(slot(&grant), usize::from(stuck));
        assert!(grant.waited > Duration::from_millis(150));
    }
}

#[test]
fn a_hold_never_ends_in_a_refusal() {
    let mut fleet = Fleet::trained(&[GPU], |config| {
        (config.queue.max_depth, config.queue.max_wait) = (1, Duration::from_millis(300));
    });
    let [first, held, past_the_bound] = [50_000, 9000, 9000].map(|n| fleet.cold(n));
    fleet.bench.place(&first);
    fleet.bench.enqueue(&held);
    fleet.bench.place(&past_the_bound);
    assert_eq!(fleet.next_answer().1.waited, Duration::from_millis(300));
}

#[test]
fn nothing_is_held_before_speeds_are_known_or_when_holding_is_off() {
    let off = Fleet::trained(&[GPU], |config| config.queue.hold = Some(false));
    for mut fleet in [Fleet::new(&[GPU], |_| ()), off] {
        for _ in 0..5 {
            let ask = fleet.cold(20_000);
            fleet.bench.place(&ask);
        }
    }
}

/// A gateway or a pipelined engine prefills many prompts side by side, which the pool cannot know.
#[test]
fn holding_does_not_cap_a_worker_that_prefills_in_parallel() {
    let mut fleet = Fleet::trained(&[GPU], |_| ());
    let (mut running, mut waits) = (BTreeMap::new(), Vec::new());
    // Eight times what a serial engine could take.
    for _ in 0..1500 {
        let ask = fleet.cold(2000);
        let placed = match fleet.bench.pool.submit(&ask, fleet.bench.now).unwrap() {
            Admission::Placed(grant) => Some(grant),
            Admission::Queued(_) => None,
        };
        let answers = fleet.bench.wait(10).into_iter().map(|(_, answer)| answer.unwrap());
        for grant in placed.into_iter().chain(answers) {
            waits.push(grant.waited);
            let done = fleet.bench.now + fleet.prefill_time(&grant);
            running.insert(done, grant);
        }
        while let Some(first) =
            running.first_entry().filter(|first| *first.key() <= fleet.bench.now)
        {
            let grant = first.remove();
            fleet.bench.pool.first_token(grant.booking, fleet.bench.now);
            fleet.bench.finish(&grant);
        }
    }
    assert!(waits.iter().all(|wait| wait.as_secs() < 5));
    assert!(waits.len() > 1400, "{}", waits.len());
}

#[test]
fn a_silent_stream_stops_counting_as_a_stall_once_it_is_stored_or_passed() {
    for by_events in [true, false] {
        let mut fleet = Fleet::trained(&[GPU], |_| ());
        let wait = |bench: &mut Bench| {
            let decision = bench.pool.query(&ask(0..1), bench.now).unwrap();
            decision.winner_row().term("cost_wait").unwrap()
        };
        fleet.bench.place(&ask(0..160));
        let later = fleet.bench.place(&ask(500..516));
        fleet.bench.wait(10_000);
        assert!(wait(&mut fleet.bench) > 9.0);
        if by_events {
            fleet.bench.pool.free(later.booking, fleet.bench.now);
            fleet.bench.apply(W0, stored(0..160));
        } else {
            fleet.bench.pool.first_token(later.booking, fleet.bench.now);
        }
        assert!(wait(&mut fleet.bench) < 0.2);
    }
}

#[test]
fn the_end_of_an_unstreamed_reply_teaches_nothing() {
    let mut fleet = Fleet::trained(&[GPU], |_| ());
    fleet.bench.change_member(W0, |_| ());
    let estimates = [(); 20].map(|()| {
        let tokens = fleet.fresh(1000);
        let grant = fleet.bench.place(&ask_with(tokens, |ask| ask.streamed = false));
        fleet.bench.wait(30_000);
        fleet.bench.pool.first_token(grant.booking, fleet.bench.now);
        fleet.bench.finish(&grant);
        term(&grant, "cost_prefill")
    });
    assert_eq!(estimates[0], estimates[19]);
}

#[test]
fn a_stream_that_stays_silent_after_its_prompt_is_stored_teaches_nothing() {
    let mut fleet = Fleet::trained(&[GPU], |_| ());
    fleet.bench.change_member(W0, |_| ());
    let estimates = [(); 20].map(|()| {
        let tokens = fleet.fresh(1600);
        let grant = fleet.bench.place(&ask(tokens.clone()));
        fleet.bench.wait(70);
        fleet.bench.apply(W0, stored(tokens));
        fleet.bench.wait(30_000);
        fleet.bench.pool.first_token(grant.booking, fleet.bench.now);
        fleet.bench.finish(&grant);
        term(&grant, "cost_prefill")
    });
    assert_eq!(estimates[0], estimates[19]);
}

#[test]
fn a_cold_prompt_avoids_the_worker_whose_paused_conversation_it_would_evict() {
    let mut fleet = Fleet::new(&[GPU; 2], |_| ());
    for slot in [W0, W1] {
        fleet.bench.change_member(slot, |member| member.capacity_tokens = Some(10_000));
    }
    // Both workers are idle and equally used. Only what `w0` holds will be wanted again.
    for turn in 0..30 {
        fleet.serve(&pinned("w0", 0..7000 + 32 * turn));
        let once = fleet.fresh(7000);
        fleet.serve(&pinned("w1", once));
        fleet.bench.wait(60_000);
    }
    fleet.serve(&pinned("w0", 0..8000));
    let cold = fleet.cold(4000);
    fleet.bench.wait(0);
    let decision = fleet.bench.pool.query(&cold, fleet.bench.now).unwrap();
    let eviction = |row| decision.scorecard().row(row).term("cost_eviction").unwrap();
    assert!(eviction(0) > 0.1 && eviction(1) == 0.0, "{decision:?}");
    assert_eq!(decision.winner().worker(), "w1");
}

#[test]
fn a_full_cache_costs_no_eviction_where_nothing_is_followed_up() {
    let mut fleet = Fleet::trained(&[GPU], |_| ());
    fleet.bench.change_member(W0, |member| member.capacity_tokens = Some(10_000));
    let [running, next] = [7000, 1000].map(|tokens| fleet.cold(tokens));
    fleet.bench.place(&running);
    let decision = fleet.bench.pool.query(&next, fleet.bench.now).unwrap();
    assert!(decision.winner_row().term("cache_demand").unwrap() > 0.7);
    assert_eq!(decision.winner_row().term("cost_eviction"), Some(0.0));
}
