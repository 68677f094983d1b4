use warmlane_core::EngineKind::{Sglang, Vllm};
use warmlane_core::PoolRole;

use super::*;

async fn pair(engine: EngineKind, timeout: Duration) -> (SimServer, SimServer) {
    let one = |role| {
        start(engine, move |config| {
            config.role = role;
            config.handoff_timeout = timeout;
        })
    };
    (one(PoolRole::Prefill).await, one(PoolRole::Decode).await)
}

fn prefill_leg(more: Value) -> Value {
    let mut body = completion(1, 64, more);
    body["kv_transfer_params"] = json!({ "do_remote_decode": true, "do_remote_prefill": false });
    body
}

#[tokio::test]
async fn vllm_holds_the_kv_until_one_decode_collects_it() {
    let (prefill, decode) = pair(Vllm, Duration::from_secs(60)).await;
    let reply = post(&prefill, COMPLETIONS, &prefill_leg(json!({}))).await.json();
    assert_eq!(prefill.stats().held_blocks, 5);

    let body = json!({ "max_tokens": 3, "kv_transfer_params": reply["kv_transfer_params"] });
    let body = completion(1, 64, body);
    assert_eq!(post(&prefill, COMPLETIONS, &body).await.status, 400);
    assert_eq!(post(&decode, COMPLETIONS, &body).await.json()["usage"]["completion_tokens"], 3);
    assert_eq!(prefill.stats().held_blocks, 0);
    assert_eq!(post(&decode, COMPLETIONS, &body).await.status, 500);
}

#[tokio::test]
async fn vllm_refuses_wrong_legs_and_ends_a_lease() {
    let (prefill, decode) = pair(Vllm, Duration::from_millis(20)).await;
    for wrong in
        [json!({ "max_tokens": 2 }), json!({ "stream": true }), json!({ "bootstrap_room": 1 })]
    {
        assert_eq!(post(&prefill, COMPLETIONS, &prefill_leg(wrong)).await.status, 400);
    }
    assert_eq!(post(&decode, COMPLETIONS, &prefill_leg(json!({}))).await.status, 400);
    assert_eq!(post(&decode, COMPLETIONS, &completion(1, 64, json!({}))).await.status, 200);

    post(&prefill, COMPLETIONS, &prefill_leg(json!({}))).await;
    eventually("the lease ends", || prefill.stats().expired_leases == 1).await;
    assert_eq!(prefill.stats().held_blocks, 0);
}

fn in_room(prefill: &SimServer, first: u32, room: u64) -> Value {
    let port = prefill.config().bootstrap_port;
    let meeting = json!({
        "bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room,
        "max_tokens": 3,
    });
    completion(first, 64, meeting)
}

#[tokio::test]
async fn sglang_legs_meet_in_their_room_whichever_comes_first() {
    let (prefill, decode) = pair(Sglang, Duration::from_secs(60)).await;
    for (room, first, second, cached) in [(1, &prefill, &decode, 0), (2, &decode, &prefill, 48)] {
        let body = in_room(&prefill, 1, room);
        let later = async {
            eventually("the first leg waits", || first.stats().running == 1).await;
            post(second, COMPLETIONS, &body).await
        };
        let (one, other) = tokio::join!(post(first, COMPLETIONS, &body), later);
        assert_eq!((one.cached_tokens(), other.cached_tokens()), (cached, cached));
        let tokens = |reply: Reply| reply.json()["usage"]["completion_tokens"].as_u64().unwrap();
        assert_eq!(tokens(one) + tokens(other), 1 + 3);
    }
    assert_eq!(prefill.stats().held_blocks, 0);

    let (one, other) = (in_room(&prefill, 1, 3), in_room(&prefill, 2, 3));
    let (_, mixed) =
        tokio::join!(post(&prefill, COMPLETIONS, &one), post(&decode, COMPLETIONS, &other));
    assert!(mixed.text.contains("different prompts"), "{mixed:?}");
}

#[tokio::test]
async fn sglang_refuses_a_leg_without_a_room_a_peer_or_the_right_rank() {
    let (prefill, decode) = pair(Sglang, Duration::from_millis(20)).await;
    for server in [&prefill, &decode] {
        assert_eq!(post(server, COMPLETIONS, &completion(1, 64, json!({}))).await.status, 400);
    }
    assert_eq!(post(&prefill, COMPLETIONS, &in_room(&prefill, 1, 1)).await.status, 500);
    assert_eq!(post(&decode, COMPLETIONS, &in_room(&prefill, 1, 2)).await.status, 500);

    let ranked = start(Sglang, |config| {
        config.role = PoolRole::Prefill;
        config.ranks = 2;
    })
    .await;
    let reply =
        open(&ranked, COMPLETIONS, &[("X-Data-Parallel-Rank", "0")], &in_room(&ranked, 1, 7)).await;
    assert_eq!(reply.unwrap().status(), 400);
}

#[tokio::test]
async fn messages_and_responses_take_both_handshakes() {
    for path in [MESSAGES, RESPONSES] {
        let (prefill, decode) = pair(Vllm, Duration::from_secs(60)).await;
        let ask = json!({ "kv_transfer_params": { "do_remote_decode": true } });
        assert_eq!(post(&prefill, path, &agent_request(path, 2, ask.clone())).await.status, 400);
        let reply = post(&prefill, path, &agent_request(path, 1, ask)).await.json();
        assert!(prefill.stats().held_blocks > 0);
        let collect = json!({ "kv_transfer_params": reply["kv_transfer_params"] });
        let reply = post(&decode, path, &agent_request(path, 3, collect)).await.json();
        assert_eq!((&reply["usage"]["output_tokens"], prefill.stats().held_blocks), (&json!(3), 0));

        let (prefill, decode) = pair(Sglang, Duration::from_secs(60)).await;
        assert_eq!(post(&decode, path, &agent_request(path, 3, json!({}))).await.status, 400);
        let port = prefill.config().bootstrap_port;
        let room =
            json!({ "bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 7 });
        let body = agent_request(path, 3, room);
        let (first, second) = tokio::join!(post(&prefill, path, &body), post(&decode, path, &body));
        assert_eq!([first, second].map(|leg| leg.json()["usage"]["output_tokens"].clone()), [1, 3]);
    }
}
