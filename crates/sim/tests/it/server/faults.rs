use warmlane_core::EngineKind::{Sglang, Vllm};
use warmlane_sim::Stall;

use super::*;

fn stream(tokens: u32) -> Value {
    let options = json!({ "include_usage": true, "continuous_usage_stats": true });
    completion(1, 16, json!({ "max_tokens": tokens, "stream": true, "stream_options": options }))
}

#[tokio::test]
async fn a_rejection_spares_probes_and_both_are_recorded_apart() {
    let server = start(Vllm, |_| {}).await;
    server.set_faults(|faults| faults.reject = Some((503, Duration::ZERO)));
    assert_eq!(post(&server, COMPLETIONS, &stream(1)).await.status, 503);
    let probe = open(&server, COMPLETIONS, &[("x-warmlane-probe", "1")], &stream(2)).await;
    assert_eq!(probe.unwrap().status(), 200);

    assert_eq!(server.stats().requests, 1);
    let bodies =
        |all: Vec<warmlane_sim::Received>| all.into_iter().map(|one| one.body).collect::<Vec<_>>();
    assert_eq!(bodies(server.received()), [stream(1).to_string()]);
    assert_eq!(bodies(server.probes()), [stream(2).to_string()]);
}

#[tokio::test]
async fn chunks_have_the_sizes_asked_for() {
    let server = start(Vllm, |_| {}).await;
    server.set_faults(|faults| faults.chunk_tokens = vec![1, 32, 15]);
    let events = post(&server, COMPLETIONS, &stream(48)).await.events();
    let totals: Vec<_> = events.iter().map(|event| &event["usage"]["completion_tokens"]).collect();
    assert_eq!(totals, [1, 33, 48, 48]);
}

#[tokio::test]
async fn a_death_breaks_the_connection_after_the_tokens_before_it() {
    let server = start(Vllm, |_| {}).await;
    for mid_frame in [false, true] {
        server.set_faults(|faults| {
            faults.die_after = Some(5);
            faults.die_mid_frame = mid_frame;
        });
        let reply = post(&server, COMPLETIONS, &stream(9)).await;
        assert_eq!((reply.broken, reply.events().len()), (true, 5));
        assert_eq!(reply.text.ends_with("\n\n"), !mid_frame);
    }
    let whole = completion(1, 16, json!({ "max_tokens": 9 }));
    assert!(open(&server, COMPLETIONS, &[], &whole).await.is_err());
}

#[tokio::test]
async fn a_stall_lasts_until_it_is_lifted() {
    let server = start(Vllm, |_| {}).await;
    for (round, stall) in
        [Stall::BeforeHeaders, Stall::AfterHeaders, Stall::AfterTokens(2)].into_iter().enumerate()
    {
        server.set_faults(|faults| faults.stall = Some(stall));
        let lift = async {
            eventually("it arrives", || server.stats().requests > round as u64).await;
            assert_eq!(get(&server, "/health").await.status, 200);
            assert_eq!((server.stats().running, server.stats().completed), (1, round as u64));
            server.set_faults(|faults| faults.stall = None);
        };
        let body = stream(4);
        let (reply, ()) = tokio::join!(post(&server, COMPLETIONS, &body), lift);
        assert_eq!(reply.events().len(), 5);
    }
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_kv_streamed_or_not() {
    let server = start(Vllm, |config| config.profile = Profile::default()).await;
    for streamed in [true, false] {
        let body = completion(1, 16, json!({ "max_tokens": 100_000, "stream": streamed }));
        tokio::select! {
            reply = post(&server, COMPLETIONS, &body) => panic!("{reply:?}"),
            () = eventually("it runs", || server.stats().held_blocks > 0) => {}
        }
        eventually("it ends", || (server.stats().running, server.stats().held_blocks) == (0, 0))
            .await;
    }
    assert_eq!(server.stats().completed, 0);
}

#[tokio::test]
async fn a_crash_breaks_streams_and_a_restart_comes_back_cold() {
    let mut server = start(Vllm, |config| config.profile = Profile::default()).await;
    let body = completion(1, 64, json!({}));
    post(&server, COMPLETIONS, &body).await;
    let url = server.url();
    let running = open(&server, COMPLETIONS, &[], &stream(100_000)).await.unwrap();
    server.restart().await.unwrap();
    assert!(Reply::read(running).await.broken);
    assert_eq!((server.url(), post(&server, COMPLETIONS, &body).await.cached_tokens()), (url, 0));

    let running = open(&server, COMPLETIONS, &[], &stream(100_000)).await.unwrap();
    drop(server);
    assert!(Reply::read(running).await.broken);
}

#[tokio::test]
async fn a_rejection_in_a_stream_has_the_events_of_its_api_and_engine() {
    let failed = ["response.created", "response.in_progress", "response.failed"];
    for (engine, path, events) in [
        (Vllm, MESSAGES, &["error"][..]),
        (Sglang, MESSAGES, &["message_start", "error", "message_stop"]),
        (Vllm, RESPONSES, &failed),
        (Sglang, RESPONSES, &failed),
    ] {
        let server = start(engine, |_| {}).await;
        server.set_faults(|faults| {
            faults.reject = Some((503, Duration::ZERO));
            faults.reject_in_stream = true;
        });
        let reply = post(&server, path, &agent_request(path, 4, json!({ "stream": true }))).await;
        assert_eq!(reply.status, 200);
        assert_eq!(reply.event_types(), events);

        let reply = post(&server, path, &agent_request(path, 4, json!({}))).await;
        let kind = if path == MESSAGES { "overloaded_error" } else { "InternalServerError" };
        assert_eq!((reply.status, &reply.json()["error"]["type"]), (503, &json!(kind)));
    }
}

#[tokio::test]
async fn messages_and_responses_are_chunked_and_die_as_told() {
    let server = start(Vllm, |_| {}).await;
    server.set_faults(|faults| {
        faults.chunk_tokens = vec![2];
        faults.die_after = Some(3);
    });
    for path in [MESSAGES, RESPONSES] {
        let reply = post(&server, path, &agent_request(path, 9, json!({ "stream": true }))).await;
        let events = reply.events();
        let text = |event: &Value| {
            event["delta"].as_str().or(event["delta"]["text"].as_str()).map(str::to_owned)
        };
        assert_eq!(Vec::from_iter(events.iter().filter_map(text)), ["This reply", " comes"]);
        assert!(reply.broken);
        assert!(open(&server, path, &[], &agent_request(path, 9, json!({}))).await.is_err());
    }
}

#[tokio::test]
async fn a_response_is_announced_before_the_engine_has_it() {
    let server = start(Vllm, |_| {}).await;
    server.set_faults(|faults| faults.stall = Some(Stall::AfterHeaders));
    let body = agent_request(RESPONSES, 2, json!({ "stream": true }));
    let mut response = open(&server, RESPONSES, &[], &body).await.unwrap();
    let first = response.frame().await.unwrap().unwrap().into_data().unwrap();
    assert!(first.starts_with(b"event: response.created\n"));
    assert_eq!(server.stats().prompt_tokens, 0);

    server.set_faults(|faults| faults.stall = None);
    assert!(Reply::read(response).await.text.contains("event: response.incomplete\n"));
}

#[tokio::test]
async fn routes_that_do_not_run_the_model_meet_faults_and_are_not_counted() {
    let server = start(Vllm, |_| {}).await;
    let body = agent_request(MESSAGES, 1, json!({ "tokens": [1] }));
    for path in ["/tokenize", "/detokenize", "/v1/messages/count_tokens", "/v1/responses/a/cancel"]
    {
        server.set_faults(|faults| faults.reject = Some((429, Duration::ZERO)));
        assert_eq!(post(&server, path, &body).await.status, 429, "{path}");
        server.set_faults(|faults| {
            faults.reject = None;
            faults.die_after = Some(0);
        });
        assert!(open(&server, path, &[], &body).await.is_err(), "{path}");
    }
    assert_eq!(server.stats().requests, 0);
}
