//! Prediction, the approximate index, and corrections.

use std::ops::Range;

use warmlane_core::{CacheEvent, Fidelity, Tier, View};
use warmlane_scheduler::Knowledge;

use crate::bench::*;

impl Bench {
    /// Runs a request on `w0` whose engine reports `cached` tokens.
    fn serve(&mut self, tokens: Range<u32>, cached: u32) {
        let grant = self.place(&pinned("w0", tokens));
        self.pool.delivered(grant.booking, cached, self.now);
        self.finish(&grant);
    }

    /// One worker that holds the prompts `0..160` and `1000..1160`.
    fn warm() -> Self {
        let mut bench = Self::linear(1);
        bench.apply(W0, stored(0..160));
        bench.apply(W0, stored(1000..1160));
        bench
    }

    fn knowing(knowledge: Knowledge) -> Self {
        let mut bench = Self::linear(1);
        bench.change_member(W0, |member| {
            (member.knowledge, member.capacity_tokens) = (knowledge, Some(1600));
        });
        bench
    }
}

#[test]
fn a_prefix_in_flight_is_expected_always_and_scored_only_under_prediction() {
    let cases = [("linear", None, 0.0), ("linear", Some(true), 4.0), ("two-tier", None, 4.0)];
    for (name, predict, scored) in cases {
        let mut bench = Bench::new(name, 1, |config| config.predict = predict);
        bench.place(&ask(0..64));
        assert_eq!((bench.expected(0..100), bench.scored(0..100)), (64, scored), "{name}");
    }
}

#[test]
fn a_finished_prompt_lingers_until_its_events_come_or_briefly() {
    let mut bench = Bench::linear(1);
    bench.serve(0..64, 0);
    bench.serve(1000..1064, 0);
    assert_eq!((bench.expected(0..100), bench.expected(1000..1100)), (64, 64));
    bench.apply(W0, stored(0..64));
    bench.apply(W0, removed(32..64));
    assert_eq!(bench.expected(0..100), 32, "its eviction shows");
    bench.wait(2000);
    assert_eq!(bench.expected(1000..1100), 0);
}

#[test]
fn a_request_that_failed_before_its_first_token_leaves_no_trace() {
    for knowledge in [Knowledge::Events, Knowledge::Approximate] {
        let mut bench = Bench::knowing(knowledge);
        bench.serve(0..32, 0);
        let grant = bench.place(&ask(0..64));
        bench.pool.free(grant.booking, bench.now);
        assert_eq!(bench.expected(0..100), 32);
    }
}

#[test]
fn without_events_routed_prompts_are_remembered_within_the_capacity() {
    let mut bench = Bench::knowing(Knowledge::Approximate);
    for request in 1..100 {
        bench.serve(0..161, 160);
        bench.serve(request * 1000..request * 1000 + 320, 0);
        assert!(bench.pool.load(W0).indexed_blocks <= 100);
    }
    bench.wait(3_600_000);
    assert_eq!((bench.scored(0..161), bench.scored(1000..1320)), (10.0, 0.0));
    bench.pool.forget_cache(W0);
    assert_eq!(bench.scored(0..161), 0.0);
}

#[test]
fn text_is_remembered_even_where_there_are_events() {
    let mut bench = Bench::linear(1);
    let text = View::new(LAYOUT, 70, view(0..64).hashes().clone(), Fidelity::Text);
    let grant = bench.place(&ask_with(0..0, |ask| ask.prompt = text.into()));
    bench.finish(&grant);
    bench.wait(60_000);
    assert_eq!(bench.scored(0..70), 4.0);
    bench.apply(W0, CacheEvent::Cleared);
    assert_eq!(bench.scored(0..70), 0.0);
}

#[test]
fn patchy_events_still_report_the_eviction_of_what_they_confirmed() {
    let mut bench = Bench::knowing(Knowledge::Patchy);
    bench.serve(1000..1064, 0);
    let grant = bench.place(&ask(0..64));
    bench.apply(W0, stored(0..64));
    bench.finish(&grant);
    bench.apply(W0, removed(0..64));
    assert_eq!((bench.scored(0..70), bench.scored(1000..1070)), (0.0, 4.0));
}

#[test]
fn a_silent_clear_is_corrected_and_affinity_recovers_despite_orphans() {
    // The engine may have refilled a shared system prompt before any reply shows the loss.
    for delivered in [0, 32] {
        let mut bench = Bench::warm();
        bench.serve(0..170, delivered);
        assert_eq!(bench.scored(1000..1170), 0.0, "at once");
        bench.wait(1000);
        assert_eq!((bench.scored(1000..1170), bench.scored(0..170)), (0.0, 10.0));
        let load = bench.pool.load(W0);
        assert_eq!((load.index_drops, load.index_dropped), (1, true));

        let grant = bench.place(&ask(0..330));
        let orphans =
            bench.pool.apply(W0, &[stored_in(Tier::Device, Some(144), 160..320)], bench.now);
        assert_eq!(orphans.orphans, 10);
        bench.finish(&grant);
        bench.wait(60_000);
        assert_eq!(bench.scored(0..400), 20.0);
    }
}

#[test]
fn a_clear_that_comes_with_the_reply_leaves_the_index_alone() {
    let mut bench = Bench::warm();
    let grant = bench.place(&ask(0..170));
    bench.pool.apply(W0, &[CacheEvent::Cleared, stored(0..160)], bench.now);
    bench.pool.delivered(grant.booking, 0, bench.now);
    bench.wait(1000);
    assert_eq!(bench.pool.overlap(W0, &view(0..170)), 10);
}

#[test]
fn a_removal_that_trails_the_reply_restores_belief() {
    let mut bench = Bench::warm();
    bench.serve(0..170, 0);
    bench.wait(20);
    bench.apply(W0, removed(0..160));
    bench.wait(1000);
    assert_eq!(bench.scored(1000..1170), 10.0);
}

#[test]
fn a_small_shortfall_costs_the_worker_nothing() {
    let mut bench = Bench::warm();
    bench.serve(0..170, 96);
    bench.wait(1000);
    assert_eq!(bench.scored(1000..1170), 10.0);
}

#[test]
fn an_engine_that_often_delivers_less_is_soon_left_in_peace() {
    let mut bench = Bench::linear(1);
    let mut corrections = 0;
    for round in 0..100 {
        bench.apply(W0, stored(0..160));
        bench.serve(0..170, if round % 3 == 0 { 0 } else { 160 });
        bench.wait(1000);
        corrections += u32::from(bench.pool.overlap(W0, &view(0..170)) == 0);
    }
    assert_eq!(corrections, 2);
}

#[test]
fn two_misses_in_a_row_empty_the_approximate_index() {
    let mut bench = Bench::knowing(Knowledge::Approximate);
    for start in [0, 1000, 2000] {
        bench.serve(start..start + 160, 0);
    }
    bench.serve(0..170, 0);
    assert_eq!(bench.scored(2000..2170), 10.0);
    bench.serve(1000..1170, 0);
    assert_eq!((bench.scored(2000..2170), bench.scored(1000..1170)), (0.0, 10.0));
}
