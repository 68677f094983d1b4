//! Stored responses, with a client that knows nothing of the router.

use serde_json::{Value, json};
use warmlane_core::{EngineKind, PoolRole};

use crate::support::*;

#[tokio::test]
async fn a_conversation_stays_on_its_worker_through_another_router_and_a_drain() {
    for kind in [EngineKind::Vllm, EngineKind::Sglang] {
        let engines = engines_as(kind, 3).await;
        let (first, second) = (router_over(&engines).await, router_over(&engines).await);
        let input = format!("Hello.{}", " the".repeat(300));
        let opening = json!({"model": MODEL, "input": input, "max_output_tokens": 40});
        let opened = post(&first, "/v1/responses", &opening).await;
        let (id, home) = (opened.body["id"].as_str().unwrap(), &opened.worker);
        assert!(!id.contains("127.0.0.1"), "{id}");
        drop(first);

        let drain = format!("/admin/workers/{home}/drain");
        send(second.admin_routes(), "POST", &drain, &Value::Null).await;
        let more = json!({"model": MODEL, "previous_response_id": id, "input": "More.", "max_output_tokens": 2});
        let next = post(&second, "/v1/responses", &more).await;
        assert_eq!((next.status.as_u16(), &next.worker), (200, home), "{next:?}");
        let booked = last_request(&second).await.0["prompt_tokens"].as_u64().unwrap();
        let history = opened.body["usage"]["total_tokens"].as_u64().unwrap();
        assert!(history > 340 && booked == history + 2, "{booked} after {history}");

        let path = format!("/v1/responses/{id}");
        let fetched = send(second.public_routes(), "GET", &path, &json!({})).await;
        assert_eq!((&fetched.body["id"], &fetched.worker), (&json!(id), home));
        // The id alone led there: no other worker was asked.
        let was_asked = |engine: &&_| {
            warmlane_sim::SimServer::probes(engine).iter().any(|one| one.path.contains(id))
        };
        assert_eq!(engines.iter().filter(was_asked).count(), 1);
        assert_ne!(&post(&second, "/v1/responses", &opening).await.worker, home);
    }
}

#[tokio::test]
async fn a_background_response_is_cancelled_where_it_runs_and_a_dead_home_is_no_404() {
    let engines = engines_as(EngineKind::Vllm, 3).await;
    let router = router_over(&engines).await;
    for engine in &engines {
        engine.set_faults(|faults| faults.stall = Some(warmlane_sim::Stall::AfterTokens(1)));
    }
    let body =
        json!({"model": MODEL, "input": "Hello", "background": true, "max_output_tokens": 9});
    let queued = post(&router, "/v1/responses", &body).await;
    let id = queued.body["id"].as_str().unwrap();
    let cancelled = post(&router, &format!("/v1/responses/{id}/cancel"), &json!({})).await;
    assert_eq!(
        (&cancelled.body["status"], &cancelled.worker),
        (&json!("cancelled"), &queued.worker)
    );

    engines[usize::from(queued.worker.as_bytes()[0] - b'a')].kill().await;
    until(|| worker(&router, &queued.worker).state == warmlane_router::State::Down).await;
    let more = json!({"model": MODEL, "previous_response_id": id, "input": "More."});
    assert_eq!(
        post(&router, "/v1/responses", &more).await.body["error"]["code"],
        "worker_unavailable"
    );
}

#[tokio::test]
async fn sglangs_pools_which_store_nothing_say_so_themselves() {
    let mut engines = Vec::new();
    for role in [PoolRole::Prefill, PoolRole::Decode] {
        engines.push(engine_with(|c| (c.engine, c.role) = (EngineKind::Sglang, role)).await);
    }
    let router = router_over(&engines).await;
    let opening = json!({"model": MODEL, "input": "Hello", "max_output_tokens": 1});
    let id = post(&router, "/v1/responses", &opening).await.body["id"].take();
    for (key, value) in [("previous_response_id", id), ("background", json!(true))] {
        let mut body = opening.clone();
        body[key] = value;
        let reply = post(&router, "/v1/responses", &body).await;
        assert_eq!(reply.status, 400, "{reply:?}");
    }
}

#[tokio::test]
async fn a_follow_up_for_another_model_is_not_found_rather_than_worth_retrying() {
    let mut engines = engines_as(EngineKind::Vllm, 1).await;
    let other = engine_with(|config| {
        config.models = vec!["other".into()];
        config.response_store = true;
    });
    engines.push(other.await);
    let router = router_over(&engines).await;
    let opening = json!({"model": MODEL, "input": "Hello", "max_output_tokens": 1});
    let id = post(&router, "/v1/responses", &opening).await.body["id"].take();
    let more = json!({"model": "other", "previous_response_id": id, "input": "More."});
    let reply = post(&router, "/v1/responses", &more).await;
    assert_eq!((reply.status.as_u16(), &*reply.worker), (404, "b"), "{reply:?}");
}
