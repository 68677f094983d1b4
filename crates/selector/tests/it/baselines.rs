use fastrand::Rng;
use warmlane_core::{Scorecard, Slot};
use warmlane_selector::{Candidate, Context, POLICY_NAMES, Settings, policy_named};

use crate::{candidates, context, decode_pool, run};

/// Cached tokens of 160, prefill tokens, requests.
fn pool(rows: &[[u32; 3]]) -> Vec<Candidate> {
    candidates(160, rows, |one, &[cached, prefill, requests]| {
        (one.device_tokens, one.prefill_tokens, one.requests) = (cached, prefill.into(), requests);
    })
}

fn winner(name: &str, context: Context, rows: &[[u32; 3]]) -> usize {
    run(name, &Settings::default(), context, &pool(rows)).1
}

#[test]
fn lmetric_multiplies_prefill_by_requests() {
    let pool = pool(&[[160, 0, 6], [128, 100, 1], [0, 0, 0]]);
    let logits = |context| run("lmetric", &Settings::default(), context, &pool).0.logits().to_vec();
    assert_eq!(logits(context()), [7.0, 264.0, 160.0]);
    assert_eq!(logits(decode_pool()), [7.0, 2.0, 1.0]);
}

#[test]
fn two_tier_follows_the_cache_only_while_balanced_and_over_half_warm() {
    let two_tier = |rows| winner("two-tier", context(), rows);
    assert_eq!(two_tier(&[[0, 0, 0], [96, 0, 32], [96, 0, 31]]), 2);
    assert_eq!(two_tier(&[[0, 0, 0], [96, 0, 33]]), 0, "a gap over 32");
    assert_eq!(two_tier(&[[0, 0, 400], [96, 0, 439]]), 1, "but not over a tenth");
    assert_eq!(two_tier(&[[0, 0, 0], [80, 0, 1]]), 0, "only half is cached");
    assert_eq!(winner("two-tier", decode_pool(), &[[0, 0, 0], [160, 0, 1]]), 0);
}

#[test]
fn least_loaded_ignores_the_cache() {
    assert_eq!(winner("least-loaded", context(), &[[160, 0, 2], [0, 999, 1]]), 1);
}

#[test]
fn round_robin_takes_the_next_slot_that_is_there() {
    let pool = [1, 4, 6].map(|slot| Candidate::new(Slot::new(slot), 1));
    let next = |cursor| {
        let mut context = context();
        context.cursor = Slot::new(cursor);
        run("round-robin", &Settings::default(), context, &pool).1
    };
    assert_eq!([0, 1, 2, 4, 5, 6, 7, 99].map(next), [0, 0, 1, 1, 2, 2, 0, 0]);
}

#[test]
fn every_policy_has_its_name_and_costs_that_add_up_to_the_logit() {
    let mut rng = Rng::with_seed(1);
    let rows = [(); 50].map(|()| [rng.u32(..=160), rng.u32(..9000), rng.u32(..20)]);
    for (name, context) in POLICY_NAMES.iter().flat_map(|n| [(n, context()), (n, decode_pool())]) {
        let (card, _) = run(name, &Settings::default(), context, &pool(&rows));
        assert_eq!((card.policy(), card.terms()[0]), (*name, "overlap_blocks"));
        assert_eq!(card.rows().len(), rows.len());
        for row in card.rows() {
            let costs = row.terms().filter(|(term, _)| term.starts_with(Scorecard::COST_PREFIX));
            let sum: f64 = costs.map(|(_, cost)| cost).sum();
            assert!((sum - row.logit()).abs() < 1e-9, "{name}: {row:?}");
        }
    }
    assert!(policy_named("fastest", &Settings::default()).is_none());
}
