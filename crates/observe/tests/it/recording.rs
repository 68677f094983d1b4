//! What the recorder keeps, counts and logs.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use warmlane_core::{Decision, PoolRole, RequestId, Scorecard, Slot, Target};
use warmlane_observe::logs::Verdict;
use warmlane_observe::{
    CachedTokens, Decided, DecisionStore, Ended, Gauges, Observation, Observer, Outcome, Recorder,
};

fn decided(id: &str, candidates: usize) -> Decided {
    let mut card = Scorecard::new("test", &["overlap_blocks", "cost_load"], candidates);
    (0..candidates).for_each(|n| card.push(Slot::new(n as _), &[0.0, n as f64], n as f64));
    let roster = (0..candidates).map(|n| Some(Target::new(format!("w{n}"), 0))).collect();
    let decision = Decision::new(RequestId::new(id), PoolRole::Aggregated, 64, card, 0, roster);
    Decided::new(Arc::new(decision.unwrap()))
}

fn ended(id: &str, outcome: Outcome) -> Ended {
    Ended::new(RequestId::new(id), outcome, Duration::from_secs(2))
}

#[test]
fn the_store_forgets_the_oldest() {
    let store = DecisionStore::default();
    for id in (0..DecisionStore::MAX_DECISIONS + 2).map(|n| n.to_string()) {
        store.add_decision(decided(&id, 1));
        store.add_ending(ended(&id, Outcome::Completed));
    }
    let all = store.latest(usize::MAX, |_| true);
    assert_eq!([all.decisions.len(), all.endings.len()], [DecisionStore::MAX_DECISIONS; 2]);
    assert_eq!(["1", "2"].map(|id| store.find(id).decisions.len()), [0, 1]);

    store.add_decision(decided("1", 1));
    assert!(store.find("1").endings.is_empty(), "endings are bounded too");
}

#[test]
fn the_store_keeps_fewer_decisions_of_a_large_fleet() {
    let (store, wide) = (DecisionStore::default(), decided("r", 1000));
    (0..500).for_each(|_| store.add_decision(wide.clone()));
    assert_eq!(store.find("r").decisions.len(), DecisionStore::MAX_CANDIDATES / 1000);
}

#[test]
fn metrics_count_requests_but_not_queries() {
    let recorder = Recorder::new();
    let mut query = decided("q", 1);
    query.query = true;
    let answered = |delivered| {
        let (mut ending, mut cached) = (ended("r", Outcome::Completed), CachedTokens::default());
        (cached.prompt, cached.available, cached.chosen) = (100, 80, 60);
        cached.delivered = delivered;
        ending.cached = Some(cached);
        Observation::Ended(ending)
    };
    for observation in [
        Observation::Decided(decided("r", 1)),
        Observation::Decided(query),
        Observation::FirstToken(Duration::from_millis(200)),
        Observation::Retried,
        Observation::Rejected("queue_depth"),
        Observation::Ended(ended("s", Outcome::Cancelled)),
        answered(Some(40)),
        answered(None),
    ] {
        recorder.observe(observation);
    }
    let mut gauges = Gauges::default();
    gauges.add("warmlane_load", "Load.", &[("worker", "a\"\n")], 3.0);
    gauges.add("warmlane_events_total", "Events.", &[], 4.0);
    let text = recorder.metrics().render(gauges);
    for line in [
        "warmlane_queue_seconds_count 1",
        r#"warmlane_time_to_first_token_seconds_bucket{le="0.15"} 0"#,
        r#"warmlane_time_to_first_token_seconds_bucket{le="0.25"} 1"#,
        "warmlane_request_duration_seconds_sum 4",
        "warmlane_retries_total 1",
        r#"warmlane_rejections_total{reason="queue_depth"} 1"#,
        r#"warmlane_requests_total{outcome="cancelled"} 1"#,
        r#"warmlane_requests_total{outcome="failed"} 0"#,
        "warmlane_prompt_tokens_total 200",
        "warmlane_reported_prompt_tokens_total 100",
        r#"warmlane_cached_tokens_total{stage="available"} 160"#,
        r#"warmlane_cached_tokens_total{stage="chosen"} 120"#,
        r#"warmlane_cached_tokens_total{stage="delivered"} 40"#,
        r#"warmlane_load{worker="a\"\n"} 3"#,
        "# TYPE warmlane_events_total counter",
    ] {
        assert!(text.lines().any(|rendered| rendered == line), "no {line} in\n{text}");
    }
}

#[test]
fn the_reader_understands_what_the_recorder_logs() {
    let (mut output, input) = io::pipe().unwrap();
    let logger = tracing_subscriber::fmt().json().with_max_level(tracing::Level::DEBUG);
    let decided = decided("r", 3);
    let id = decided.decision_id;
    let logger = tracing::Dispatch::new(logger.with_writer(Arc::new(input)).finish());
    // With one subscriber only, another test's thread could register the rows as never wanted.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    tracing::dispatcher::with_default(&logger, || {
        Recorder::new().observe(Observation::Decided(decided));
    });
    drop(logger);
    let mut log = Vec::new();
    output.read_to_end(&mut log).unwrap();

    let found = crate::rows::decisions(log, "r").remove(0);
    assert_eq!((found.decision_id, found.candidates.len()), (Some(id), 3));
    assert!(
        matches!(found.verdict(), Verdict::Cheapest(it) if it.term == Some(("cost_load", 1.0)))
    );
}
