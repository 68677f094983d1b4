//! Selecting and booking.

use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, PoolRole, Tier, View};
use warmlane_scheduler::{POLICY_NAMES, Refusal, SeatLoad};

use crate::bench::*;

#[test]
fn a_cold_burst_spreads_evenly_under_every_policy() {
    for name in POLICY_NAMES {
        let mut bench = Bench::new(name, 4, |_| ());
        for request in 0..100 {
            bench.place(&ask(request * 100..request * 100 + 64));
        }
        let requests = [0, 1, 2, 3].map(|n| bench.pool.load(warmlane_core::Slot::new(n)));
        assert_eq!(requests.map(|load| load.active_requests), [25; 4], "{name}");
    }
}

#[test]
fn the_warm_worker_wins_and_books_only_what_it_lacks() {
    let mut bench = Bench::linear(2);
    bench.apply(W1, stored(0..128));
    let grant = bench.place(&ask(0..170));
    assert_eq!(grant.decision.winner().worker(), "w1");
    assert_eq!((grant.decision.chosen_tokens(), grant.confirmed_tokens), (128, 128));
    let load = bench.pool.load(W1);
    assert_eq!((load.prefill_tokens, load.active_blocks, load.indexed_blocks), (42, 11.0, 8));

    let again = bench.pool.query(&ask(0..170), bench.now).unwrap();
    let decode = |row: usize| again.scorecard().row(row).term("decode_blocks").unwrap();
    assert_eq!((decode(0), decode(1)), (11.0, 12.0), "running blocks are not new");
}

#[test]
fn the_decision_tells_what_was_available_and_never_the_whole_prompt() {
    let mut bench = Bench::new("round-robin", 2, |_| ());
    bench.apply(W1, stored(0..64));
    let decision = bench.place(&ask(0..64)).decision;
    assert_eq!((decision.available_tokens(), decision.chosen_tokens()), (48, 0));
}

#[test]
fn a_query_changes_no_later_decision() {
    for name in ["round-robin", "least-loaded"] {
        let winners = |queries: usize| {
            let mut bench = Bench::new(name, 5, |_| ());
            [(); 12].map(|()| {
                (0..queries).for_each(|_| drop(bench.pool.query(&ask(0..16), bench.now)));
                bench.place(&ask(0..16)).decision.winner().clone()
            })
        };
        assert_eq!(winners(0), winners(3));
    }
}

#[test]
fn pins_and_lists_narrow_the_candidates_without_fallback() {
    let mut bench = Bench::linear(3);
    let mut names = |ask| {
        let decision = bench.pool.query(&ask, bench.now)?;
        Ok(decision.candidates().map(|(target, _)| target.worker()).collect::<String>())
    };
    let allow =
        |ask: &mut warmlane_scheduler::Ask| ask.allow = Some(["w0".into(), "w2".into()].into());
    assert_eq!(names(pinned("w1", 0..1)), Ok("w1".into()));
    assert_eq!(names(pinned("w9", 0..1)), Err(Refusal::PinnedUnavailable));
    assert_eq!(names(ask_with(0..1, allow)), Ok("w0w2".into()));
    assert_eq!(names(ask_with(0..1, |ask| ask.avoid.push("w0".into()))), Ok("w1w2".into()));
    assert_eq!(names(ask_with(0..1, |ask| ask.allow = Some([].into()))), Err(Refusal::NoWorker));
}

#[test]
fn a_decode_pool_books_prefill_only_when_it_serves_alone() {
    let mut bench = Bench::new("linear", 1, |config| config.role = PoolRole::Decode);
    let raw =
        |grant: warmlane_scheduler::Grant| grant.decision.winner_row().term("raw_prefill_blocks");
    assert_eq!(raw(bench.place(&ask(0..160))), Some(0.0));
    assert_eq!(bench.pool.load(W0).prefill_tokens, 0);
    assert_eq!(raw(bench.place(&ask_with(500..660, |ask| ask.local_prefill = true))), Some(10.0));
    assert_eq!(bench.pool.load(W0).prefill_tokens, 160);
}

#[test]
fn each_member_sees_its_own_layout_and_terms_are_in_the_largest_blocks() {
    let wide = Layout::new(EngineKind::Sglang, BlockSize::new(64).unwrap());
    let mut bench = Bench::linear(2);
    bench.apply(W0, stored(0..128));
    bench.apply(W1, stored(0..128));
    bench.change_member(W0, |member| member.layout = wide);
    assert_eq!(bench.pool.load(W0).indexed_blocks, 0, "a new block size clears the index");
    assert_eq!(*bench.pool.layouts(), [wide, LAYOUT]);

    let mut table = |ask| {
        let decision = bench.pool.query(&ask, bench.now).unwrap();
        let terms = ["overlap_blocks", "raw_prefill_blocks"];
        let rows = decision.scorecard().rows();
        rows.map(|row| terms.map(|term| row.term(term).unwrap())).collect::<Vec<_>>()
    };
    assert_eq!(table(ask(0..192)), [[0.0, 3.0], [2.0, 3.0]]);
    let both = [view(0..192), View::of_tokens(wide, &[0; 256], Namespace::BASE)];
    let both = ask_with(0..0, |ask| ask.prompt = both.into_iter().collect());
    assert_eq!(table(both), [[0.0, 4.0], [2.0, 3.0]]);
}

#[test]
fn slower_tiers_reach_the_policy() {
    let mut bench = Bench::linear(1);
    bench.apply(W0, stored(0..32));
    bench.apply(W0, stored_in(Tier::Host, Some(16), 32..96));
    bench.apply(W0, stored_in(Tier::Disk, Some(80), 96..144));
    assert_eq!(bench.scored(0..170), 5.75);
}

#[test]
fn an_unstreamed_prefill_ends_with_its_events_or_its_time() {
    let mut bench = Bench::linear(1);
    let unstreamed = |tokens| ask_with(tokens, |ask| ask.streamed = false);
    bench.place(&unstreamed(0..1600));
    bench.place(&unstreamed(5000..6000));
    bench.place(&ask(9000..9007));
    bench.apply(W0, stored(0..800));
    assert_eq!(bench.pool.load(W0).prefill_tokens, 2607);
    bench.apply(W0, stored(0..1600));
    assert_eq!(bench.pool.load(W0).prefill_tokens, 1007);
    bench.wait(259);
    assert_eq!(bench.pool.load(W0).prefill_tokens, 1007);
    bench.wait(2);
    assert_eq!(bench.pool.load(W0).prefill_tokens, 7);
}

#[test]
fn a_slot_is_not_reused_while_its_bookings_remain() {
    let mut bench = Bench::linear(1);
    bench.apply(W0, stored(0..32));
    let grant = bench.place(&ask(0..64));
    bench.pool.leave(W0);
    assert_eq!(bench.refusal(&ask(0..1)), Some(Refusal::NoWorker));
    assert_eq!(bench.pool.join(member(1)), W1);
    bench.pool.delivered(grant.booking, 0, bench.now);
    bench.finish(&grant);
    assert_eq!(bench.pool.join(member(0)), W0);
    assert_eq!(bench.pool.load(W0), SeatLoad::default());
    bench.pool.set_available(W0, true);
    assert_eq!(bench.expected(0..64), 0);
}
