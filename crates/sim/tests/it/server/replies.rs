use warmlane_core::EngineKind::{Generic, LlamaCpp, Sglang, Vllm};

use super::*;

fn chat(more: Value) -> Value {
    let mut body = completion(0, 0, more);
    body["messages"] =
        json!([{ "role": "user", "content": "Name a fruit, and say why. ".repeat(8) }]);
    body
}

#[tokio::test]
async fn cached_tokens_follow_the_engines_rules() {
    for (engine, repeat) in [(Vllm, 48), (Sglang, 48), (LlamaCpp, 63)] {
        let server = start(engine, |config| config.loras = vec!["sql".to_owned()]).await;
        let cached =
            async |more| post(&server, COMPLETIONS, &completion(1, 64, more)).await.cached_tokens();
        assert_eq!(cached(json!({})).await, 0);
        assert_eq!(cached(json!({})).await, repeat, "{engine}");
        assert_eq!(cached(json!({ "cache_salt": "s" })).await, 0);
        assert_eq!(cached(json!({ "model": "sql" })).await, 0);
        assert_eq!(cached(json!({ "model": "sql" })).await, repeat);
    }
    let uncached = start(Vllm, |config| config.prefix_caching = false).await;
    for _ in 0..2 {
        assert_eq!(
            post(&uncached, COMPLETIONS, &completion(1, 64, json!({}))).await.cached_tokens(),
            0
        );
    }
}

#[tokio::test]
async fn a_stream_says_what_the_whole_reply_says() {
    for engine in [Vllm, Sglang, LlamaCpp, Generic] {
        let server = start(engine, |_| {}).await;
        let whole = post(&server, CHAT, &chat(json!({ "max_tokens": 5, "n": 2 }))).await.json();
        let options = json!({ "include_usage": true, "continuous_usage_stats": true });
        let body =
            chat(json!({ "max_tokens": 5, "n": 2, "stream": true, "stream_options": options }));
        let stream = post(&server, CHAT, &body).await;
        assert!(stream.text.ends_with("\n\ndata: [DONE]\n\n"));

        let events = stream.events();
        assert_eq!(events[0]["choices"][0]["delta"]["role"], "assistant");
        for index in 0..2 {
            let own: Vec<_> =
                events.iter().filter(|event| event["choices"][0]["index"] == index).collect();
            let text: String = own
                .iter()
                .filter_map(|event| event["choices"][0]["delta"]["content"].as_str())
                .collect();
            assert_eq!(text, whole["choices"][index]["message"]["content"]);
            assert_eq!(text.split(' ').count(), 5);
            let last = own.last().unwrap();
            assert_eq!(last["choices"][0]["finish_reason"], "length");
            let running = matches!(engine, Vllm | Sglang).then_some(5);
            assert_eq!(last["usage"]["completion_tokens"].as_u64(), running);
        }
        let usage = &events.last().unwrap()["usage"];
        assert_eq!(usage["completion_tokens"], 10);
        assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() >= 16);
    }
}

#[tokio::test]
async fn tokenize_gives_the_ids_that_a_chat_uses() {
    let server = start(Vllm, |_| {}).await;
    let reply = post(&server, CHAT, &chat(json!({ "return_token_ids": true }))).await.json();
    let tokenized = post(&server, "/tokenize", &chat(json!({}))).await.json();
    let sglang = start(Sglang, |_| {}).await;
    assert_eq!(post(&sglang, "/tokenize", &chat(json!({}))).await.json(), tokenized);
    assert_eq!(reply["prompt_token_ids"], tokenized["tokens"]);
    assert_eq!(reply["usage"]["prompt_tokens"], tokenized["count"]);

    let llama = start(LlamaCpp, |_| {}).await;
    let text = &post(&llama, "/apply-template", &chat(json!({}))).await.json()["prompt"];
    let in_two_steps = post(&llama, "/tokenize", &json!({ "content": text })).await.json();
    assert_eq!(in_two_steps["tokens"], tokenized["tokens"]);
}

#[tokio::test]
async fn the_other_inference_routes_answer() {
    let server = start(Vllm, |_| {}).await;
    let embeddings = post(&server, "/v1/embeddings", &json!({ "input": ["a", "b"] })).await.json();
    assert_eq!(embeddings["data"][1]["index"], 1);

    let body = json!({ "query": "fruit", "documents": ["pear", "stone", "plum"] });
    let ranked = post(&server, "/v1/rerank", &body).await.json();
    let body = json!({ "text_1": "fruit", "text_2": body["documents"] });
    let scored = post(&server, "/v1/score", &body).await.json();
    let results = ranked["results"].as_array().unwrap();
    assert_eq!(results.len(), 3);
    assert!(results.is_sorted_by_key(|result| -result["relevance_score"].as_f64().unwrap()));
    for result in results {
        let index = result["index"].as_u64().unwrap() as usize;
        assert_eq!(result["relevance_score"], scored["data"][index]["score"]);
        assert_eq!(result["document"]["text"], body["text_2"][index]);
    }
    assert_eq!(post(&server, "/v1/rerank", &json!({ "query": "fruit" })).await.status, 400);
}

#[tokio::test]
async fn detokenize_gives_the_text_of_output_tokens() {
    for (engine, key) in [(Vllm, "prompt"), (Sglang, "text"), (LlamaCpp, "content")] {
        let server = start(engine, |_| {}).await;
        let body = completion(1, 4, json!({ "max_tokens": 30, "return_token_ids": true }));
        let choice = &post(&server, COMPLETIONS, &body).await.json()["choices"][0];
        let reply = post(&server, "/detokenize", &json!({ "tokens": choice["token_ids"] })).await;
        assert_eq!(reply.json()[key], choice["text"]);
    }
}

#[tokio::test]
async fn bad_requests_get_the_engines_own_errors() {
    let vllm = start(Vllm, |config| config.kv_tokens = 128).await;
    for (more, status, says) in [
        (json!({ "model": "nope" }), 404, "`nope` does not exist"),
        (json!({ "stream_options": {} }), 400, "stream=True"),
        (json!({ "min_tokens": 2 }), 400, "min_tokens"),
        (json!({ "max_tokens": "many" }), 400, "max_tokens"),
        (json!({ "n": u64::MAX }), 400, "choices"),
        (json!({ "prompt": [] }), 400, "empty"),
        (json!({ "prompt": [-1] }), 400, "token ids"),
        (json!({ "prompt": vec![1; 128], "stream": true }), 400, "maximum context length is 128"),
    ] {
        let reply = post(&vllm, COMPLETIONS, &completion(1, 4, more)).await;
        assert_eq!(reply.status, status, "{reply:?}");
        assert!(reply.json()["error"]["message"].as_str().unwrap().contains(says), "{reply:?}");
    }
    assert_eq!(post(&vllm, CHAT, &json!([1])).await.status, 400);
    let clipped =
        post(&vllm, COMPLETIONS, &completion(1, 100, json!({ "max_tokens": u32::MAX }))).await;
    assert_eq!(clipped.json()["usage"]["completion_tokens"], 28);

    let body = completion(1, 4, json!({ "stream": true }));
    let rank = [("X-Data-Parallel-Rank", "5")];
    let in_stream = Reply::read(open(&vllm, COMPLETIONS, &rank, &body).await.unwrap()).await;
    assert_eq!((in_stream.status, &in_stream.events()[0]["error"]["code"]), (200, &json!(400)));
    let sglang = start(Sglang, |_| {}).await;
    let flat = Reply::read(open(&sglang, COMPLETIONS, &rank, &body).await.unwrap()).await;
    assert_eq!((flat.status, &flat.json()["object"]), (400, &json!("error")));
}

#[tokio::test]
async fn each_engine_is_discovered_by_its_own_routes() {
    let vllm = start(Vllm, |config| {
        config.ranks = 2;
        config.kv_tokens = 1_600;
    })
    .await;
    let sources = get(&vllm, "/kv_event_sources").await.json();
    assert_eq!(sources["1"]["endpoint"], vllm.events_endpoint(1).unwrap());
    assert_eq!(sources["1"]["replay_endpoint"], vllm.replay_endpoint(1).unwrap());
    vllm.set_faults(|faults| faults.advertised_block_size = Some(8));
    let metrics = get(&vllm, "/metrics").await.text;
    assert!(metrics.contains(r#"vllm:cache_config_info{block_size="8","#), "{metrics}");
    assert!(metrics.contains(r#"num_gpu_blocks="202""#), "{metrics}");

    let sglang = start(Sglang, |config| config.loras = vec!["sql".to_owned()]).await;
    let info = get(&sglang, "/server_info").await.json();
    assert_eq!(info["kv_events"]["endpoint_port_base"], sglang.config().events_port);
    let models = get(&sglang, "/v1/models").await.json();
    assert_eq!(models["data"][1]["parent"], models["data"][0]["id"]);
    assert_eq!(get(&sglang, "/version").await.status, 404);

    let llama = start(LlamaCpp, |_| {}).await;
    assert_eq!(get(&llama, "/v1/models").await.json()["data"][0]["owned_by"], "llamacpp");
    assert_eq!((get(&llama, "/props").await.status, llama.events_endpoint(0)), (200, None));
}
