//! Requests that only one rank can serve, and members that drain.

use std::ops::Range;

use warmlane_core::{Slot, Target};
use warmlane_scheduler::{Ask, Member, POLICY_NAMES, Refusal};

use crate::bench::*;

fn at_home(worker: &str, dp_rank: u32, tokens: Range<u32>) -> Ask {
    ask_with(tokens, |ask| ask.home = Some(Target::new(worker, dp_rank)))
}

#[test]
fn a_home_names_the_rank_and_is_booked_there_however_warm_the_others_are() {
    for name in POLICY_NAMES {
        let mut bench = Bench::new(name, 2, |_| ());
        let rank = bench.pool.join(Member::new(Target::new("w0", 1), LAYOUT));
        bench.pool.set_available(rank, true);
        bench.apply(W0, stored(0..160));
        bench.apply(rank, stored(0..32));

        let grant = bench.place(&at_home("w0", 1, 0..170));
        assert_eq!(grant.decision.winner(), &Target::new("w0", 1), "{name}");
        assert_eq!((grant.decision.candidates().count(), grant.decision.chosen_tokens()), (1, 32));
        let load = bench.pool.load(rank);
        assert_eq!((load.active_requests, load.prefill_tokens), (1, 138));
    }
}

#[test]
fn a_home_has_no_fallback() {
    let mut bench = Bench::linear(2);
    bench.pool.set_available(W1, false);
    let mut failed_there = at_home("w0", 0, 0..16);
    failed_there.avoid.push("w0".into());
    for ask in [at_home("w1", 0, 0..16), at_home("w0", 1, 0..16), failed_there] {
        assert_eq!(bench.refusal(&ask), Some(Refusal::PinnedUnavailable));
        assert_eq!(bench.pool.query(&ask, bench.now), Err(Refusal::PinnedUnavailable));
    }
}

#[test]
fn a_draining_member_takes_only_the_requests_whose_home_it_is() {
    let mut bench = Bench::new("latency", 2, |_| ());
    bench.apply(W0, stored(0..1600));
    bench.pool.set_draining(W0);
    assert_eq!(bench.place(&ask(0..1610)).decision.winner().worker(), "w1");
    assert_eq!(bench.refusal(&pinned("w0", 0..16)), Some(Refusal::PinnedUnavailable));

    bench.pool.set_draining(W1);
    assert!(!bench.pool.has_capacity());
    assert_eq!(bench.refusal(&ask(0..16)), Some(Refusal::NoWorker));
    assert_eq!(bench.place(&at_home("w0", 0, 0..1610)).decision.chosen_tokens(), 1600);

    bench.pool.set_available(W1, false);
    assert_eq!(bench.refusal(&at_home("w1", 0, 0..16)), Some(Refusal::PinnedUnavailable));
    bench.pool.set_available(W0, true);
    let decision = bench.place(&ask(5000..5100)).decision;
    assert_eq!(decision.winner().worker(), "w0");
    assert!(decision.winner_row().logit().is_finite(), "a pool with none available kept its sums");
}

#[test]
fn a_request_waits_for_its_busy_home_through_draining_and_blocks_nobody() {
    let mut bench = Bench::new("latency", 2, |config| config.queue.max_concurrency = Some(1));
    let running = bench.place(&pinned("w0", 0..16));
    let pin = bench.enqueue(&pinned("w0", 0..16));
    let [first, second] = [(); 2].map(|()| bench.enqueue(&at_home("w0", 0, 0..16)));
    assert_eq!(bench.place(&ask(0..16)).decision.winner().worker(), "w1");

    bench.pool.set_draining(W0);
    let [(ticket, answer)] = bench.wait(10).try_into().unwrap();
    assert_eq!((ticket, answer.unwrap_err()), (pin, Refusal::PinnedUnavailable));

    let (ticket, grant) = bench.succeed(&running);
    assert_eq!((ticket, grant.decision.winner().worker()), (first, "w0"));

    bench.pool.set_available(W0, false);
    let [(ticket, answer)] = bench.wait(0).try_into().unwrap();
    assert_eq!((ticket, answer.unwrap_err()), (second, Refusal::PinnedUnavailable));
}

#[test]
fn a_request_is_not_held_back_from_a_home_that_is_prefilling() {
    let mut bench = Bench::new("latency", 1, |_| ());
    for turn in 0..10 {
        let grant = bench.place(&ask(turn * 2000..(turn + 1) * 2000));
        bench.wait(220);
        bench.pool.first_token(grant.booking, bench.now);
        bench.finish(&grant);
    }
    bench.place(&ask(100_000..110_000));
    bench.enqueue(&pinned("w0", 200_000..210_000));
    bench.place(&at_home("w0", 0, 300_000..310_000));
}

#[test]
fn a_request_with_a_home_takes_nobodys_turn() {
    let mut bench = Bench::new("round-robin", 3, |_| ());
    bench.place(&ask(0..16));
    bench.place(&at_home("w2", 0, 0..16));
    assert_eq!(bench.place(&ask(0..16)).decision.winner_row().slot(), Slot::new(1));
}
