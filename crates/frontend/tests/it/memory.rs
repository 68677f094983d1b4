//! What one client's large prompts and replies may take of the router.

use std::sync::Arc;

use axum::body::Body;
use http::StatusCode;
use http_body::Body as _;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;
use warmlane_core::EngineKind;
use warmlane_fleet::{Facts, ModelCard};
use warmlane_frontend::{Limits, TokenizerState, Tokenizers};
use warmlane_prompt::Tokenizer;

use crate::support::*;

async fn metric(rig: &Rig, name: &str) -> usize {
    let text = rig.admin(request("GET /metrics", &[], "")).await.text;
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
}

/// A frontend whose replies may use 2 MiB, and whose worker answers everything with `reply`.
async fn answering(reply: Value) -> Rig {
    let mut limits = Limits::default();
    limits.max_body_bytes = 1 << 20;
    limits.max_bytes_in_flight = 4 << 20;
    let rig = Rig::empty(|frontend| frontend.with_limits(limits));
    rig.add("a", &["m"], move |_| (StatusCode::OK, reply.clone())).await;
    rig
}

async fn unread_reply(rig: &Rig) -> Body {
    let reply = rig.frontend.public_routes().oneshot(request(CHAT, &[], HELLO)).await.unwrap();
    assert_eq!(reply.status(), 200);
    reply.into_body()
}

#[tokio::test]
async fn replies_count_until_they_are_taken_and_are_relayed_when_there_is_no_room() {
    let reply = json!({"data": "a".repeat(900_000)});
    let (text, rig) = (reply.to_string(), answering(reply).await);
    let mut unread = Vec::new();
    for held in [1, 2, 2, 2] {
        unread.push(unread_reply(&rig).await);
        assert_eq!(metric(&rig, "warmlane_body_bytes").await, held * text.len());
    }
    let is_held = unread.iter().map(|body| body.size_hint().exact().is_some());
    assert_eq!(Vec::from_iter(is_held), [true, true, false, false]);

    let largest = json!({"prompt": "a".repeat(1_000_000)}).to_string();
    assert_eq!(rig.public(request("POST /v1/completions", &[], largest)).await.status, 200);

    // A server drops the body once it has the last frame, and may take long to write that.
    let unwritten = unread.remove(0).frame().await;
    for body in unread {
        assert!(body.collect().await.unwrap().to_bytes() == text);
    }
    assert_eq!(metric(&rig, "warmlane_body_bytes").await, text.len());
    drop(unwritten);
    assert_eq!(metric(&rig, "warmlane_body_bytes").await, 0);
}

#[tokio::test]
async fn a_large_reply_is_still_read_for_an_abort() {
    let choice = json!({"text": "a".repeat(900_000), "finish_reason": "abort"});
    let rig = answering(json!({"choices": [choice]})).await;
    assert_eq!(rig.public(request(CHAT, &[], HELLO)).await.status, 502);
    assert_eq!(metric(&rig, "warmlane_body_bytes").await, 0);
}

struct Always(TokenizerState);

impl Tokenizers for Always {
    fn of(&self, _: &str) -> TokenizerState {
        self.0.clone()
    }
}

/// A vLLM worker whose model `m` has a context of 1,000 tokens, and an adapter `lora`.
async fn with_short_context(tokenizer: TokenizerState) -> Rig {
    let rig = Rig::new(|frontend| frontend.with_tokenizers(Arc::new(Always(tokenizer)))).await;
    let (mut base, mut adapter) = (ModelCard::new("m"), ModelCard::new("lora"));
    base.max_model_len = Some(1000);
    adapter.adapter = true;
    let worker = rig.fleet.worker("a").unwrap();
    rig.fleet.enrol(&worker, Facts::new(EngineKind::Vllm, vec![base, adapter]));
    rig.fleet.probed(&worker, Ok(()));
    rig
}

/// Has `body` served, and gives the prompt's length as it was booked.
async fn booked_tokens(rig: &Rig, line: &str, body: Value) -> Value {
    let reply = rig.public(request(line, &[], body.to_string())).await;
    assert_eq!(reply.status, 200);
    assert!(rig.take_received().pop().unwrap().body == body.to_string());
    let path = format!("GET /admin/decisions/{}", reply.headers["x-request-id"].to_str().unwrap());
    rig.admin(request(&path, &[], "")).await.json()["decisions"][0]["prompt_tokens"].take()
}

#[tokio::test]
async fn a_prompt_past_the_context_is_forwarded_and_booked_as_one_context() {
    const COMPLETION: &str = "POST /v1/completions";
    const ASKED: &str = r#"warmlane_engine_tokenize_total{outcome="skipped"}"#;
    let builtin = TokenizerState::Ready(Arc::new(Tokenizer::builtin()));
    for (tokenizer, asked) in [(builtin, 0), (TokenizerState::Missing, 1)] {
        let rig = with_short_context(tokenizer).await;
        let messages = json!([{"role": "user", "content": "a".repeat(1 << 20)}]);
        for (line, body, tokens) in [
            (CHAT, json!({"model": "m", "messages": messages}), 1000),
            (CHAT, json!({"model": "lora", "messages": messages}), 1000),
            (COMPLETION, json!({"model": "m", "prompt": vec![7; 5000]}), 1000),
            // Each prompt of a batch has a context of its own.
            (COMPLETION, json!({"model": "m", "prompt": vec![vec![7; 800]; 5]}), 4000),
        ] {
            assert_eq!(booked_tokens(&rig, line, body).await, tokens);
        }
        assert_eq!(metric(&rig, ASKED).await, 0);
        assert_eq!(rig.public(request(CHAT, &[], HELLO)).await.status, 200);
        assert_eq!(metric(&rig, ASKED).await, asked, "a prompt that fits is for the engine");
    }
}
