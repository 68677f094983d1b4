//! Rows join by identity, and each decision gets the right verdict.

use warmlane_observe::logs::{RequestSearch, Step, Timeline, Verdict};

use crate::rows::{candidate, decisions, selected, survey};

#[test]
fn rows_join_in_any_order() {
    // Neighbours differ in one part of their identity only.
    let identities =
        [("r", "prefill", 1), ("r", "decode", 1), ("r", "decode", 2), ("r2", "decode", 2)];
    let rows = identities.iter().zip(1..).flat_map(|(&(request, pool, id), n)| {
        let it = (request, pool, Some(id));
        let dearer = candidate(it, "b", 0.0, 10.0 * f64::from(n));
        [candidate(it, "a", 1.0, 0.0), dearer, selected(it, "a", 2)]
    });
    let mut rows: Vec<String> = rows.collect();
    for seed in 0..50 {
        fastrand::Rng::with_seed(seed).shuffle(&mut rows);
        let mut found = decisions(rows.join("\n"), "r");
        found.sort_by_key(|one| (one.decision_id, one.worker_type == "decode"));
        let margins = found.iter().map(|one| match one.verdict() {
            Verdict::Cheapest(lead) => lead.margin,
            other => panic!("{other:?}"),
        });
        assert_eq!(Vec::from_iter(margins), [9.0, 19.0, 29.0]);
        let pools = survey(rows.join("\n")).0.pools;
        let reasons = Vec::from_iter(pools.iter().map(|pool| pool.reasons.ranked()));
        assert_eq!(reasons, [[("cost_load", 3)], [("cost_load", 1)]]);
    }
}

#[test]
fn attempts_without_an_id_stay_apart() {
    let (it, other) = (("r", "decode", None), ("s", "decode", None));
    let rows = [
        candidate(it, "a", 1.0, 0.0),
        candidate(other, "a", 9.0, 0.0),
        candidate(it, "b", 2.0, 0.0),
        selected(it, "a", 2),
        candidate(it, "b", 3.0, 0.0),
        selected(other, "a", 1),
        candidate(it, "c", 4.0, 0.0),
        selected(it, "b", 2),
    ];
    for log in [rows.join("\n"), rows.join("\n").replace("\"candidates\"", "\"other\"")] {
        let found = decisions(log, "r");
        let logits = found.iter().map(|it| Vec::from_iter(it.candidates.iter().map(|c| c.logit)));
        assert_eq!(Vec::from_iter(logits), [[1.0, 2.0], [3.0, 4.0]]);
    }
}

#[test]
fn each_verdict_is_told_from_the_others() {
    let it = ("r", "decode", Some(1));
    let [a, b, c] = [("a", 1.0, 4.0), ("b", 2.0, 3.0), ("c", 9.0, 2.0)]
        .map(|(worker, prefill, load)| candidate(it, worker, prefill, load));
    let decide = |rows: &[&str], winner, candidates| {
        decisions(rows.join("\n") + "\n" + &selected(it, winner, candidates), "r").remove(0)
    };
    let clear = decide(&[&c, &a], "a", 2);
    let Verdict::Cheapest(lead) = clear.verdict() else { panic!("{clear:?}") };
    assert_eq!(
        (&*lead.over.worker, lead.margin, lead.term),
        ("c", 6.0, Some(("cost_prefill", 8.0)))
    );
    assert_eq!(decide(&[&a, &b, &c], "b", 3).verdict(), Verdict::Tie(2));
    assert!(matches!(decide(&[&a, &c], "c", 2).verdict(), Verdict::Drawn(it) if it.worker == "a"));
    assert_eq!(decide(&[&a], "a", 1).verdict(), Verdict::Unopposed);
    assert_eq!(decide(&[], "a", 3).verdict(), Verdict::Unlogged);
    assert_eq!(decide(&[&a, &c], "a", 3).verdict(), Verdict::Incomplete);

    let endless = decide(&[&candidate(it, "d", f64::INFINITY, 0.0), &a], "a", 2);
    assert!(matches!(endless.verdict(), Verdict::Cheapest(lead) if lead.margin.is_infinite()));
}

fn finished(id: &str, second: u32) -> String {
    let at = format!("2026-01-01T00:{:02}:{:02}Z", second / 60, second % 60);
    let rest = r#""message":"finished","outcome":"completed""#;
    format!(r#"{{"timestamp":"{at}","request_id":"{id}","ttft_ms":{second},{rest}}}"#) + "\n"
}

#[test]
fn logs_merge_by_time_and_a_reused_id_keeps_its_latest_steps() {
    let mut search = RequestSearch::new("r");
    for seconds in [100..130, 0..110] {
        search.read(String::from_iter(seconds.map(|n| finished("r", n))).as_bytes()).unwrap();
    }
    let timeline = search.finish();
    let ttft = |step: &Step| if let Step::Finish(it) = step { it.ttft_ms } else { None };
    let kept = Vec::from_iter(timeline.steps.iter().filter_map(ttft));
    assert_eq!(kept, Vec::from_iter((30..130).map(f64::from)));
    assert_eq!((kept.len(), timeline.omitted), (Timeline::MAX_STEPS, 30));
}

#[test]
fn a_summary_has_quantiles_and_the_slowest() {
    let log = String::from_iter((1..=1000).map(|n| finished(&format!("r{n}"), n)));
    let requests = survey(log).0.requests;
    for (share, exact) in [(0.5, 500.0), (0.9, 900.0), (0.99, 990.0), (1.0, 1000.0)] {
        assert!((exact..=exact * 1.01).contains(&requests.ttft.quantile(share).unwrap()));
    }
    let slowest = Vec::from_iter(requests.slowest.iter().map(|it| &*it.request_id));
    assert_eq!(slowest, ["r1000", "r999", "r998", "r997", "r996"]);
    assert_eq!(requests.duration.quantile(0.5), None);
}

#[test]
fn bounds_forget_names_and_waiting_rows_but_no_count() {
    let (id, count) = ("x".repeat(500), 12_000);
    let waiting = |n| selected((&id, "decode", Some(n)), &format!("{n:0500}"), 2) + "\n";
    let late = ["a", "b"].map(|name| candidate((&id, "decode", Some(0)), name, 1.0, 0.0));
    let (summary, _) = survey(String::from_iter((0..count).map(waiting)) + &late.join("\n"));
    let pool = &summary.pools[0];
    assert_eq!((pool.decisions, pool.unlogged, pool.chosen_tokens), (count, count, 25 * count));
    assert_eq!((pool.winners.total(), pool.winners.ranked().len()), (count, 2048));
    assert_eq!(summary.uncounted, 1, "the first decision was given up before its candidates came");

    let pools = (0..40).map(|n| selected(("r", &n.to_string(), None), "a", 1));
    let (summary, _) = survey(String::from_iter(pools));
    assert_eq!((summary.pools.len(), summary.uncounted), (32, 8));
}
