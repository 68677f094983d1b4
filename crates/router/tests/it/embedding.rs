use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use warmlane_router::{
    Access, Candidate, Context, Observation, Observer, Policy, Router, Scorecard, Update,
    UpdateError,
};

use crate::support::*;

/// Prefers whoever has the least cached, which no built-in policy does.
struct Coldest;

impl Policy for Coldest {
    fn score(&self, _: &Context, candidates: &[Candidate]) -> Scorecard {
        let mut card = Scorecard::new("coldest", &["cost_cached"], candidates.len());
        for one in candidates {
            card.push(one.slot, &[one.device_tokens.into()], one.device_tokens.into());
        }
        card
    }
}

#[derive(Default)]
struct Seen(Mutex<Vec<&'static str>>);

impl Observer for Seen {
    fn observe(&self, observation: Observation) {
        self.0.lock().push(match observation {
            Observation::Decided(decided) => decided.decision.scorecard().policy(),
            Observation::Ended(ended) => ended.outcome.as_str(),
            Observation::Rejected(why) => why,
            _ => return,
        });
    }
}

#[tokio::test]
async fn a_users_policy_routes_and_each_observer_hears_beside_the_admin_api() {
    let (a, b, seen) = (engine().await, engine().await, [(); 2].map(|()| Arc::<Seen>::default()));
    let builder = Router::builder().workers([spec(&a, "name=a"), spec(&b, "name=b")]);
    let builder = builder.observer(seen[0].clone()).observer(seen[1].clone());
    let router = started(builder.policy(|| Box::new(Coldest))).await;

    let first = chat(&router, 1).await.worker;
    until(|| worker(&router, &first).indexed_blocks >= 10).await;
    let second = chat(&router, 1).await;
    assert!(second.status == 200 && second.worker != first, "{second:?}");
    let decisions = send(router.admin_routes(), "GET", "/admin/decisions", &json!({})).await.body;
    assert_eq!(decisions["decisions"][0]["policy"], "coldest");

    let mut access = Access::default();
    access.api_keys.push("key".into());
    router.set_access(access);
    assert_eq!(chat(&router, 1).await.status, 401);
    for seen in seen {
        let served_twice = ["coldest", "completed"].repeat(2);
        assert_eq!(*seen.0.lock(), [&served_twice[..], &["invalid_api_key"]].concat());
    }
}

#[tokio::test]
async fn a_dropped_router_lets_go_of_its_workers_though_its_routes_are_kept() {
    let engine = engine().await;
    let router = started(Router::builder().workers([spec(&engine, "")])).await;
    until(|| engine.stats().subscribers == 1).await;
    let (_routes, source) = (router.admin_routes(), router.source("pods"));
    drop(router);
    until(|| engine.stats().subscribers == 0).await;
    assert_eq!(source.apply([Update::Add(spec(&engine, ""))]), Err(UpdateError::Stopped));
}

#[tokio::test]
async fn an_examination_tells_a_sound_worker_from_one_without_events() {
    let (sound, silent) = (engine().await, engine_with(|config| config.events = false).await);
    let builder = Router::builder().workers([spec(&sound, "name=a"), spec(&silent, "name=b")]);
    let findings = builder.examine().await.unwrap();
    let codes = |index: usize| {
        Vec::from_iter(findings[index].report.problems.iter().map(|one| one.code().as_str()))
    };
    assert!(!findings[0].is_faulty() && findings[1].is_faulty(), "{findings:?}");
    assert_eq!(codes(1), ["events_off"]);
}
