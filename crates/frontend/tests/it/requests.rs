use http::StatusCode;
use serde_json::json;
use warmlane_frontend::Limits;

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
