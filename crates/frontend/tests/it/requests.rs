use std::sync::Arc;
use std::thread::{self, ThreadId};

use http::StatusCode;
use parking_lot::Mutex;
use serde_json::json;
use warmlane_frontend::{Limits, TokenizerState, Tokenizers};

use crate::support::*;

#[tokio::test]
async fn a_body_reaches_the_engine_as_it_came_except_for_its_transfer_fields() {
    let rig = Rig::new(|frontend| frontend).await;
    let body = r#"{ "z": 1e400, "kv_transfer_params": {"remote_host": "x"}, "messages": [] }"#;
    let reply = rig.public(request(CHAT, &[("x-request-id", "r1")], body)).await;
    assert_eq!((reply.status, &reply.text[..]), (200, r#"{"served":true}"#));
    assert_eq!([&reply.headers["x-request-id"], &reply.headers["x-warmlane-worker"]], ["r1", "a"]);
    let received = rig.take_received().remove(0);
    assert_eq!(
        (received.worker, &received.body[..]),
        ("a", &br#"{ "z": 1e400, "messages": [] }"#[..])
    );
}

#[tokio::test]
async fn a_bad_request_is_told_its_cause_and_reaches_no_engine() {
    let mut limits = Limits::default();
    limits.max_body_bytes = 100;
    let rig = Rig::new(|frontend| frontend.with_limits(limits)).await;
    for (line, header, body, error) in [
        (CHAT, None, "{".to_owned(), "400 invalid_json"),
        (CHAT, None, r#"{"model": 1}"#.into(), "400 invalid_model"),
        (CHAT, None, r#"{"model": "other"}"#.into(), "404 model_not_found"),
        (CHAT, None, " ".repeat(101), "413 body_too_large"),
        (CHAT, Some(("x-warmlane-priority", "high")), HELLO.into(), "400 invalid_hint"),
        ("GET /v1/chat/completions", None, String::new(), "405 method_not_allowed"),
        ("POST /sleep", None, String::new(), "404 unknown_route"),
    ] {
        assert_eq!(rig.public(request(line, header.as_slice(), body)).await.error(), error);
    }
    assert!(rig.take_received().is_empty());
}

#[tokio::test]
async fn an_engines_refusal_passes_through_and_its_own_error_is_tried_elsewhere() {
    for (status, attempts, seen) in [(400, 1, "400 theirs"), (500, 3, "500 worker_failed")] {
        let rig = Rig::empty(|frontend| frontend);
        for name in ["a", "b", "c", "d"] {
            let error = json!({"error": {"message": "no", "code": "theirs"}});
            rig.add(name, &["m"], move |_| (StatusCode::from_u16(status).unwrap(), error.clone()))
                .await;
        }
        assert_eq!(rig.public(request(CHAT, &[], HELLO)).await.error(), seen);
        assert_eq!(rig.take_received().len(), attempts);
    }
}

/// Notes the threads on which the frontend looks for a tokenizer, and so tokenizes.
#[derive(Default)]
struct Threads(Mutex<Vec<ThreadId>>);

impl Tokenizers for Threads {
    fn of(&self, _: &str) -> TokenizerState {
        self.0.lock().push(thread::current().id());
        TokenizerState::Missing
    }
}

#[tokio::test]
async fn a_small_body_of_many_messages_is_tokenized_off_the_runtimes_threads() {
    let threads = Arc::new(Threads::default());
    let rig = Rig::new(|frontend| frontend.with_tokenizers(threads.clone())).await;
    let code = json!([{"role": "user", "content": r#"{"a": {}}"#.repeat(1000)}]);
    let many = json!(vec![json!({"role": "user", "content": "a"}); 1000]);
    for (line, body, is_moved) in [
        (CHAT, json!({"messages": code}), false),
        (CHAT, json!({"messages": many}), true),
        (CHAT, json!({"messages": code, "tools": many}), true),
        ("POST /v1/responses", json!({"input": many}), true),
    ] {
        assert_eq!(rig.public(request(line, &[], format!("{body:#}"))).await.status, 200);
        assert_eq!(threads.0.lock().pop().unwrap() != thread::current().id(), is_moved, "{line}");
    }
}
