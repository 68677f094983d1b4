//! The client's bytes are the client's, and its mistakes get a clear answer.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_body_reaches_the_engine_byte_for_byte() {
    let engine = engine().await;
    let router = Router::over([&engine], &[]).await;
    let body = format!(
        "{{ \"z\": null, \"model\": \"{MODEL}\",\n \"messages\": [{{\"role\": \"user\", \"content\": \
         \"\\u00e9 é\", \"x\": {{\"b\": 1.50, \"a\": 123456789012345678901234567890}}}}], \"z\": 2 }}"
    );
    let request = Post::raw("/v1/chat/completions?api-version=1", body.clone());
    let reply = router
        .send(request.id("mine").header("x-custom", "kept").header("x-warmlane-probe", "1"))
        .await;

    assert_eq!((reply.worker(), reply.header("x-request-id")), ("a", "mine"));
    let received = engine.received().pop().unwrap();
    assert_eq!(
        (received.body, &*received.path),
        (body.into(), "/v1/chat/completions?api-version=1")
    );
    assert_eq!(received.headers["x-request-id"], "mine");
    assert_eq!(received.headers["x-custom"], "kept");

    let made_up = router.send(prompt(1, 1).id(&"x".repeat(300))).await;
    assert_eq!(made_up.header("x-request-id").len(), 32);
    assert_eq!(
        engine.received().pop().unwrap().headers["x-request-id"],
        made_up.header("x-request-id")
    );
}

#[tokio::test]
async fn fields_that_steer_the_engines_cache_are_removed_however_they_are_spelled() {
    let engine = engine().await;
    let router = Router::over([&engine], &[]).await;
    let body = r#"{"kv_transfer_par\u0061ms": {"remote_host": "x"}, "prompt": [10, 11], "bootstrap_room": 1,
        "vllm_xargs": {"kv_cache_report_mode": "full", "mine": 1, "kv_transfer_params": "x"},
        "kv_transfer_params": {}}"#;
    router.send(Post::raw("/v1/completions", body)).await.worker();
    assert_eq!(last_body(&engine), json!({"prompt": [10, 11], "vllm_xargs": {"mine": 1}}));
}

#[tokio::test]
async fn bad_requests_are_answered_in_openais_shape_and_reach_no_engine() {
    let engine = engine().await;
    let router = Router::over([&engine], &["--max-body-size=1MiB"]).await;
    let chat = |body: Vec<u8>| Post::raw("/v1/chat/completions", body);
    let deep = format!("{{\"messages\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for (request, status, code) in [
        (chat(b"{\"model\": ".into()), 400, "invalid_json"),
        (chat(b"".into()), 400, "invalid_json"),
        (chat(b"[1]".into()), 400, "invalid_json"),
        (chat(b"{\"a\": \"\xff\"}".into()), 400, "invalid_json"),
        (chat(deep.into()), 400, "invalid_json"),
        (chat(vec![b' '; 8 << 20]), 413, "body_too_large"),
        (prompt(1, 1).with("model", 7), 400, "invalid_model"),
        (prompt(1, 1).with("model", "nope"), 404, "model_not_found"),
        (Post::bare("POST", "/reset_prefix_cache"), 404, "unknown_route"),
        (Post::bare("GET", "/admin/workers"), 404, "unknown_route"),
        (Post::bare("GET", "/v1/completions"), 405, "method_not_allowed"),
    ] {
        assert_eq!(router.send(request).await.error(), (status, code.into()));
    }
    assert_eq!(engine.stats().requests, 0);
    until_eq!(router.rows("turned away").len(), 8);
    assert!(router.rows("turned away").iter().all(|row| row["request_id"].is_string()));
    assert_eq!(router.metric("warmlane_rejections_total{reason=\"invalid_json\"}").await, 5.0);
    router.settles().await;
}

#[tokio::test]
async fn a_prompt_that_the_router_cannot_tokenize_is_still_served() {
    let engine = engine().await;
    let router = Router::over([&engine], &[]).await;
    let reply = router.send(chat(&[]).with("messages", "not a list")).await;
    assert_eq!((reply.status, engine.stats().requests), (400, 1), "the engine is the judge");
}

#[tokio::test]
async fn usage_that_the_router_asked_for_is_taken_out_of_the_stream() {
    let engine = engine().await;
    let router = Router::over([&engine], &["--router-track-output-blocks"]).await;
    let usages = async |options| {
        let request = chat(&[says("user", 1, 5)]).streamed(3).with("stream_options", options);
        let reply = router.send(request).await;
        assert!(reply.text.ends_with("data: [DONE]\n\n"));
        let wanted = json!({"include_usage": true, "continuous_usage_stats": true});
        assert_eq!(last_body(&engine)["stream_options"], wanted);
        Vec::from_iter(
            reply.events().iter().map(|event| event["usage"]["completion_tokens"].as_u64()),
        )
    };
    assert_eq!(usages(json!(null)).await, [None; 4]);
    assert_eq!(usages(json!({"include_usage": true})).await, [None, None, None, None, Some(3)]);
    let both = json!({"include_usage": true, "continuous_usage_stats": true});
    assert_eq!(usages(both).await, [0, 1, 2, 3, 3].map(Some));
}
