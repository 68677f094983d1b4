//! Prefill on one worker and decode on another, under both engines' handshakes.

use std::time::Duration;

use serde_json::json;
use warmlane_core::{EngineKind, PoolRole};
use warmlane_sim::{SimServer, Stall};

use crate::support::*;

const KINDS: [EngineKind; 2] = [EngineKind::Vllm, EngineKind::Sglang];

/// Prefill worker `a` and decode worker `b`.
async fn pair(kind: EngineKind, flags: &[&str]) -> ([SimServer; 2], Router) {
    let engines =
        [engine_as(kind, PoolRole::Prefill).await, engine_as(kind, PoolRole::Decode).await];
    let router = Router::over(&engines, flags).await;
    (engines, router)
}

#[tokio::test]
async fn both_legs_are_decided_and_the_client_sees_the_prefill_workers_cache_hit() {
    for kind in KINDS {
        let (_engines, router) = pair(kind, &[]).await;
        assert_eq!(router.send(prompt(1, 4)).await.cached_tokens(), 0);
        let streamed =
            prompt(1, 8).streamed(3).with("stream_options", json!({"include_usage": true}));
        let reply = router.send(streamed.id("r")).await;
        assert_eq!((reply.worker(), reply.cached_tokens(), reply.events().len()), ("b", 64, 4));
        assert_eq!(router.send(prompt(1, 12)).await.cached_tokens(), 128);

        let told = router.get("/admin/decisions/r").await;
        let legs = told["decisions"].as_array().unwrap().iter();
        let legs =
            Vec::from_iter(legs.map(|leg| json!([leg["worker_type"], leg["winner"]["worker"]])));
        assert_eq!(legs, [json!(["decode", "b"]), json!(["prefill", "a"])]);
        until_eq!(router.metric("warmlane_cached_tokens_total{stage=\"delivered\"}").await, 192.0);
        until_eq!(router.column("problems").await, [json!([]), json!([])]);
        router.settles().await;
    }
}

#[tokio::test]
async fn vllms_prefill_leg_is_a_valid_one_token_request_and_decode_gets_the_original() {
    let ([prefill, decode], router) = pair(EngineKind::Vllm, &[]).await;
    let schema = json!({"type": "object", "properties": {"z": {}, "a": {}, "m": {}}});
    let original = json!({
        "model": MODEL, "messages": [says("user", 1, 40)],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "min_tokens": 3, "max_completion_tokens": 5,
        "stream": true, "stream_options": {"include_usage": true},
    });
    let hostile = json!({"remote_host": "elsewhere"});
    let request =
        Post::json("/v1/chat/completions", original.clone()).with("kv_transfer_params", hostile);
    router.send(request.id("same")).await.worker();

    let expected = json!({
        "model": MODEL, "messages": original["messages"], "tools": original["tools"],
        "max_completion_tokens": 1, "stream": false,
        "kv_transfer_params": {"do_remote_decode": true, "do_remote_prefill": false}, "max_tokens": 1,
    });
    assert_eq!(last_body(&prefill).to_string(), expected.to_string());
    let mut decoded = last_body(&decode);
    let ticket = decoded.as_object_mut().unwrap().shift_remove("kv_transfer_params").unwrap();
    assert_eq!(decoded.to_string(), original.to_string());
    assert_eq!(ticket["do_remote_prefill"], true);
    assert_eq!(decode.received()[0].headers["x-request-id"], "same");
}

#[tokio::test]
async fn sglangs_room_names_the_prefill_rank() {
    let prefill =
        engine_with(|c| (c.engine, c.role, c.ranks) = (EngineKind::Sglang, PoolRole::Prefill, 3))
            .await;
    let decode = engine_as(EngineKind::Sglang, PoolRole::Decode).await;
    let router = Router::over([&prefill, &decode], &["--policy=round-robin"]).await;
    for seed in 0..6 {
        router.send(prompt(seed, 2)).await.worker();
        let rank = prefill.received().pop().unwrap().headers["x-data-parallel-rank"].clone();
        assert_eq!((last_body(&decode)["bootstrap_room"].as_u64().unwrap() % 3).to_string(), rank);
    }
}

#[tokio::test]
async fn a_leg_that_fails_ends_the_other() {
    for (kind, failing) in [(EngineKind::Sglang, 0), (EngineKind::Sglang, 1), (EngineKind::Vllm, 0)]
    {
        let (engines, router) = pair(kind, &[]).await;
        for engine in &engines {
            engine.set_faults(|faults| faults.stall = Some(Stall::BeforeHeaders));
        }
        engines[failing].set_faults(|faults| faults.reject = Some((400, Duration::ZERO)));
        let client = tokio::spawn(router.send(prompt(1, 2).streamed(3)));
        let legs_at_once = if kind == EngineKind::Sglang { 2 } else { 1 };
        until_eq!(running_on(&engines), legs_at_once);
        engines[failing].set_faults(|faults| faults.stall = None);
        assert_eq!(client.await.unwrap().status, 400);
        until_eq!(running_on(&engines), 0);
        router.settles().await;
    }
}

#[tokio::test]
async fn a_client_that_leaves_between_the_legs_strands_no_blocks() {
    let ([prefill, decode], router) = pair(EngineKind::Vllm, &[]).await;
    let cleanups = async |result| {
        router.metric(&format!("warmlane_kv_cleanups_total{{result=\"{result}\"}}")).await
    };
    decode.set_faults(|faults| faults.stall = Some(Stall::BeforeHeaders));
    let client = tokio::spawn(router.send(prompt(1, 4).streamed(3)));
    until_eq!((decode.stats().running, prefill.stats().held_blocks > 0), (1, true));
    client.abort();
    until_eq!(cleanups("freed").await, 1.0);
    until_eq!(prefill.stats().held_blocks, 0);
    assert_eq!(prefill.stats().expired_leases, 0);
    until_eq!(decode.stats().running, 0);

    let client = tokio::spawn(router.send(prompt(2, 4)));
    until_eq!(decode.stats().running, 1);
    decode.kill().await;
    assert_eq!(client.await.unwrap().status / 100, 5);
    until_eq!(cleanups("failed").await, 1.0);
    router.settles().await;
}

#[tokio::test]
async fn without_a_prefill_worker_vllm_decodes_alone_and_sglang_says_that_it_cannot() {
    for (kind, status) in [(EngineKind::Vllm, 200), (EngineKind::Sglang, 503)] {
        let ([prefill, _decode], router) = pair(kind, &[]).await;
        prefill.kill().await;
        assert_eq!(router.send(prompt(1, 2)).await.status / 100, status / 100);
        until_eq!(router.column("state").await, ["down", "healthy"]);
        assert_eq!(router.send(prompt(1, 2)).await.status, status);
        assert_eq!(router.send(Post::bare("GET", "/ready")).await.status, status);
        router.settles().await;
    }
}

#[tokio::test]
async fn remote_prefill_is_skipped_when_the_decode_worker_has_most_of_the_prompt() {
    let (engines, router) = pair(EngineKind::Vllm, &["--skip-remote-prefill"]).await;
    router.send(prompt(1, 8)).await.worker();
    until_eq!(router.column("indexed_blocks").await, [8, 8]);
    assert_eq!(router.send(prompt(1, 9)).await.cached_tokens(), 128);
    assert_eq!(requests_of(&engines), [1, 2]);
}

#[tokio::test]
async fn vllm_decodes_a_batch_alone_because_a_ticket_covers_one_sequence() {
    let (engines, router) = pair(EngineKind::Vllm, &[]).await;
    router.send(prompt(1, 2).with("n", 2)).await.worker();
    router.send(prompt(1, 2).with("prompt", json!(["one", "two"]))).await.worker();
    assert_eq!(requests_of(&engines), [0, 2]);
    router.send(prompt(1, 2).with("prompt", json!(["one"]))).await.worker();
    assert_eq!(requests_of(&engines), [1, 3]);
}
