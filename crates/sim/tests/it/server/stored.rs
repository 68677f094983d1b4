//! Stored and background responses.

use warmlane_core::EngineKind::{LlamaCpp, Sglang, Vllm};
use warmlane_sim::Stall;

use super::*;

async fn create(server: &SimServer, more: Value) -> Reply {
    post(server, RESPONSES, &agent_request(RESPONSES, 3, more)).await
}

async fn retrieve(server: &SimServer, id: &str) -> Reply {
    get(server, &format!("{RESPONSES}/{id}")).await
}

async fn cancel(server: &SimServer, id: &str) -> Reply {
    post(server, &format!("{RESPONSES}/{id}/cancel"), &json!({})).await
}

#[tokio::test]
async fn a_follow_up_has_the_whole_history_but_not_the_instructions() {
    for engine in [Vllm, Sglang] {
        let server = start(engine, |_| {}).await;
        let first = json!({ "request_id": "resp_a", "input": "One?", "instructions": "Be brief." });
        create(&server, first).await;
        let second =
            json!({ "request_id": "resp_b", "input": "Two?", "previous_response_id": "resp_a" });
        create(&server, with(second, json!({ "stream": true }))).await;
        let third =
            create(&server, json!({ "input": "Three?", "previous_response_id": "resp_b" })).await;

        let asks = |text| json!({ "role": "user", "content": text });
        let answer = json!({ "role": "assistant", "content": "This reply comes" });
        let input = json!([asks("One?"), answer, asks("Two?"), answer, asks("Three?")]);
        let spelled_out = create(&server, json!({ "input": input })).await.json();
        let prompt = third.json()["usage"]["input_tokens"].as_u64().unwrap();
        assert_eq!(spelled_out["usage"]["input_tokens"], prompt);
        let cached = &spelled_out["usage"]["input_tokens_details"]["cached_tokens"];
        assert_eq!(*cached, (prompt - 1) / 16 * 16);
    }
}

#[tokio::test]
async fn a_response_is_kept_if_asked_and_until_a_restart() {
    let mut server = start(Vllm, |_| {}).await;
    let kept = create(&server, json!({ "request_id": "resp_kept" })).await;
    create(&server, json!({ "request_id": "resp_not", "store": false })).await;
    assert_eq!(retrieve(&server, "resp_kept").await.json(), kept.json());
    assert_eq!(retrieve(&server, "resp_not").await.status, 404);
    assert_eq!(cancel(&server, "resp_not").await.status, 404);
    server.restart().await.unwrap();
    assert_eq!(retrieve(&server, "resp_kept").await.status, 404);
}

#[tokio::test]
async fn without_a_store_each_engine_refuses_in_its_own_way() {
    for (engine, status) in [(Vllm, 404), (Sglang, 400), (LlamaCpp, 400)] {
        let server = start(engine, |config| config.response_store = false).await;
        assert_eq!(create(&server, json!({ "request_id": "resp_a" })).await.status, 200);
        assert_eq!(
            create(&server, json!({ "previous_response_id": "resp_a" })).await.status,
            status
        );
        assert_eq!(create(&server, json!({ "background": true })).await.status, 400);
    }
}

#[tokio::test]
async fn a_background_response_runs_on_until_it_ends_or_is_cancelled() {
    for engine in [Vllm, Sglang] {
        let server = start(engine, |_| {}).await;
        server.set_faults(|faults| faults.stall = Some(Stall::AfterTokens(1)));
        for id in ["resp_ends", "resp_stopped"] {
            let queued = create(&server, json!({ "request_id": id, "background": true })).await;
            assert_eq!(queued.json()["status"], "queued");
        }
        assert_eq!(server.stats().running, 2);
        assert_eq!(cancel(&server, "resp_stopped").await.json()["status"], "cancelled");
        eventually("the cancelled one stops", || server.stats().running == 1).await;

        server.set_faults(|faults| faults.stall = None);
        eventually("the other ends", || server.stats().running == 0).await;
        let ended = retrieve(&server, "resp_ends").await.json();
        assert_eq!(ended["output"][0]["content"][0]["text"], "This reply comes");
        assert_eq!(retrieve(&server, "resp_stopped").await.json()["status"], "cancelled");
        assert_eq!(server.stats().completed, 1);

        server.set_faults(|faults| faults.die_after = Some(1));
        create(&server, json!({ "request_id": "resp_dies", "background": true })).await;
        eventually("it dies", || server.stats().running == 0).await;
        assert_eq!(retrieve(&server, "resp_dies").await.json()["status"], "failed");
    }
}
