//! Requests that other routers have sent.

use std::time::Duration;

use warmlane_scheduler::{BookingId, Knowledge};

use crate::bench::*;

fn elsewhere(bench: &mut Bench, tokens: std::ops::Range<u32>, streamed: bool) -> BookingId {
    let prefill = tokens.len() as u32;
    bench.pool.book_elsewhere(W0, view(tokens), prefill, streamed, bench.now).unwrap()
}

fn cost(bench: &mut Bench, term: &str) -> f64 {
    let decision = bench.pool.query(&pinned("w0", 900_000..902_000), bench.now).unwrap();
    decision.winner_row().term(term).unwrap()
}

#[test]
fn their_prefill_is_a_wait_here_and_their_times_teach_nothing() {
    let mut bench = Bench::new("latency", 2, |_| ());
    let (wait, prefill) = (cost(&mut bench, "cost_wait"), cost(&mut bench, "cost_prefill"));
    for turn in 0..40 {
        let id = elsewhere(&mut bench, turn * 2000..(turn + 1) * 2000, true);
        assert!(cost(&mut bench, "cost_wait") > wait + prefill / 2.0);
        bench.now += Duration::from_secs(10);
        bench.pool.first_token(id, bench.now);
        bench.pool.finish(id, None, bench.now);
    }
    assert_eq!((cost(&mut bench, "cost_wait"), cost(&mut bench, "cost_prefill")), (wait, prefill));
}

#[test]
fn an_unstreamed_prefill_ends_by_time_or_by_events_even_if_those_came_first() {
    let mut bench = Bench::linear(1);
    elsewhere(&mut bench, 0..1600, false);
    assert_eq!(bench.pool.load(W0).prefill_tokens, 1600);
    bench.wait(1000);
    assert_eq!(bench.pool.load(W0).prefill_tokens, 0);

    elsewhere(&mut bench, 2000..3600, false);
    bench.apply(W0, stored(2000..3600));
    elsewhere(&mut bench, 2000..3600, false);
    assert_eq!((bench.pool.load(W0).active_requests, bench.pool.load(W0).prefill_tokens), (3, 0));
}

#[test]
fn a_worker_without_events_is_remembered_to_hold_those_that_were_computed() {
    let mut bench = Bench::linear(1);
    bench.change_member(W0, |member| member.knowledge = Knowledge::Approximate);
    let [served, failed] = [0..64, 100..164].map(|tokens| elsewhere(&mut bench, tokens, true));
    bench.pool.finish(served, None, bench.now);
    bench.pool.free(failed, bench.now);
    bench.wait(60_000);
    assert_eq!((bench.expected(0..80), bench.expected(100..180)), (64, 0));
}
