//! Traffic shaped like coding agents', on each API and each engine.

use serde_json::{Value, json};
use warmlane_core::{EngineKind, PoolRole};
use warmlane_sim::SimServer;

use crate::support::*;

const ENGINES: [EngineKind; 2] = [EngineKind::Vllm, EngineKind::Sglang];

/// Turn `turn` of conversation `chat`, with a new billing line each time.
fn agent_request(path: &str, chat: u32, turn: u32) -> Value {
    let system = format!("You are an agent.{}", " Be brief.".repeat(20));
    let says = |n: u32| {
        let role = if n.is_multiple_of(2) { "user" } else { "assistant" };
        json!({"role": role, "content": format!("{chat}.{n}{}", " the".repeat(60))})
    };
    let (turns, stream) = (Value::from_iter((0..=2 * turn).map(says)), turn.is_multiple_of(2));
    let billing = format!("x-anthropic-billing-header: cc_version=9.0.0; cch={chat}{turn};");
    if path == "/v1/responses" {
        let system = format!("{billing}\n{system}");
        return json!({"model": MODEL, "instructions": system, "input": turns, "store": false,
            "max_output_tokens": 2, "stream": stream});
    }
    let blocks = [billing, system].map(|text| json!({"type": "text", "text": text}));
    json!({"model": MODEL, "system": blocks, "messages": turns, "max_tokens": 2, "stream": stream})
}

fn totals(engines: &[SimServer]) -> [u64; 2] {
    let sum = |count: fn(&SimServer) -> u64| engines.iter().map(count).sum();
    [sum(|engine| engine.stats().prompt_tokens), sum(|engine| engine.stats().cached_tokens)]
}

#[tokio::test]
async fn follow_ups_return_and_are_predicted_as_their_engines_count_them() {
    for (kind, path) in
        ENGINES.into_iter().flat_map(|e| [(e, "/v1/messages"), (e, "/v1/responses")])
    {
        let engines = engines_as(kind, 3).await;
        let (router, mut homes) = (router_over(&engines).await, Vec::new());
        for (turn, chat) in (0..3).flat_map(|turn| (0..4).map(move |chat| (turn, chat))) {
            let before = totals(&engines);
            let reply = post(&router, path, &agent_request(path, chat, turn)).await;
            assert_eq!(reply.status, 200, "{reply:?}");
            let ([prompt, cached], (decision, _)) = (totals(&engines), last_request(&router).await);
            assert_eq!(decision["prompt_tokens"], prompt - before[0], "{kind} {path}");
            if turn == 0 {
                homes.push(reply.worker);
                continue;
            }
            assert_eq!(reply.worker, homes[chat as usize], "{kind} {path}");
            assert_eq!(decision["chosen_tokens"], cached - before[1], "{kind} {path}");
        }
        let delivered = metric(&router, "warmlane_cached_tokens_total{stage=\"delivered\"").await;
        assert_eq!(delivered, totals(&engines)[1] as f64, "{kind} {path}");
    }
}

#[tokio::test]
async fn chats_that_open_with_their_own_image_return() {
    let engines = engines_as(EngineKind::Vllm, 4).await;
    let (router, mut homes) = (router_over(&engines).await, Vec::new());
    for (turn, chat) in (0..5).flat_map(|turn| (0..8).map(move |chat| (turn, chat))) {
        let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,AAA{chat}")}});
        let mut messages = agent_request("/v1/messages", 0, turn)["messages"].take();
        messages[0]["content"] = json!([image, {"type": "text", "text": messages[0]["content"]}]);
        let body = json!({"model": MODEL, "messages": messages, "max_tokens": 2});
        let reply = post(&router, "/v1/chat/completions", &body).await;
        if turn == 0 {
            homes.push(reply.worker.clone());
        }
        assert_eq!((reply.status.as_u16(), &reply.worker), (200, &homes[chat]), "{turn}");
    }
    assert!(router.workers().iter().all(|worker| worker.problems.is_empty()));
}

#[tokio::test]
async fn a_failure_after_the_opening_events_moves_to_another_worker() {
    for path in ["/v1/messages", "/v1/responses"] {
        let engines = engines_as(EngineKind::Sglang, 2).await;
        let router = router_over(&engines).await;
        let home = post(&router, path, &agent_request(path, 0, 0)).await.worker;
        engines[usize::from(home == "b")].set_faults(|faults| {
            faults.reject = Some((500, std::time::Duration::ZERO));
            faults.reject_in_stream = true;
        });
        let reply = post(&router, path, &agent_request(path, 0, 2)).await;
        assert!(reply.status == 200 && reply.worker != home, "{reply:?}");
        assert_eq!(last_request(&router).await.1["outcome"], "completed");
    }
}

#[tokio::test]
async fn both_apis_are_split_between_prefill_and_decode_workers() {
    for kind in ENGINES {
        let mut engines = Vec::new();
        for role in [PoolRole::Prefill, PoolRole::Decode] {
            engines.push(engine_with(|config| (config.engine, config.role) = (kind, role)).await);
        }
        let router = router_over(&engines).await;
        for (path, turn) in
            [("/v1/messages", 0), ("/v1/messages", 1), ("/v1/responses", 0), ("/v1/responses", 1)]
        {
            let prefills = engines[0].stats().completed;
            let reply = post(&router, path, &agent_request(path, 0, turn)).await;
            assert_eq!((reply.status.as_u16(), &*reply.worker), (200, "b"), "{kind} {reply:?}");
            until(|| engines[0].stats().completed == prefills + 1).await;
            until(|| engines[0].stats().held_blocks == 0).await;
        }
    }
}

#[tokio::test]
async fn an_sglang_that_was_started_for_another_role_is_named() {
    let engine =
        engine_with(|c| (c.engine, c.role) = (EngineKind::Sglang, PoolRole::Prefill)).await;
    let router =
        started(warmlane_router::Router::builder().workers([spec(&engine, "name=a")])).await;
    let problems = worker(&router, "a").problems;
    assert!(problems.iter().any(|one| one.message().contains("Set role=prefill")), "{problems:?}");
}
