//! The routes and names that clients use.

use http::StatusCode;
use serde_json::{Value, json};
use warmlane_frontend::ApiConfig;

use crate::support::*;

async fn rig_with(api: ApiConfig) -> Rig {
    Rig::new(|frontend| frontend.with_api(api)).await
}

#[tokio::test]
async fn listed_routes_are_passed_on_without_transfer_fields_and_no_others_are() {
    let rig = rig_with(ApiConfig::default().with_forwarded("/generate").unwrap()).await;
    let body = r#"{"model": "m", "bootstrap_host": "elsewhere", "text": "a"}"#;
    for path in [
        "/v1/messages/count_tokens?beta=true",
        "/tokenize",
        "/detokenize",
        "/v1/rerank",
        "/v1/score",
        "/classify",
        "/pooling",
        "/generate",
    ] {
        let headers = [("x-override-bootstrap-host", "elsewhere")];
        let reply = rig.public(request(&format!("POST {path}"), &headers, body)).await;
        let Received { head, body, .. } = rig.take_received().pop().unwrap();
        assert_eq!((reply.status, head.uri.to_string()), (200, path.to_owned()));
        assert_eq!(body, r#"{"model": "m", "text": "a"}"#);
        assert!(!head.headers.contains_key(headers[0].0));
    }
    for path in
        ["/sleep", "/generate/", "/generate/../sleep", "/v1/load_lora_adapter", "/v1/responses/a"]
    {
        assert_eq!(
            rig.public(request(&format!("POST {path}"), &[], body)).await.status,
            404,
            "{path}"
        );
    }
    assert_eq!(rig.public(request("GET /v1/responses/%2e%2e", &[], "")).await.status, 404);
    assert_eq!(rig.public(request("PUT /generate", &[], body)).await.status, 405);
    assert!(rig.take_received().is_empty());
}

#[tokio::test]
async fn transfer_fields_are_found_wherever_an_engine_would_read_them() {
    let rig = rig_with(ApiConfig::default().with_forwarded("/generate").unwrap()).await;
    let extras = json!({"kv_transfer_params": {"remote_host": "elsewhere"}, "mine": 1});
    let mut padded = extras.clone();
    for n in 0..1024 {
        padded[n.to_string()] = 1.into();
    }
    let sampling = |extras| json!({"sampling_params": {"top_k": 2, "extra_args": extras}});
    for (sent, wanted) in [
        (json!({"encoder_urls": ["elsewhere"], "kv_hints": {}}), json!({})),
        (json!({"vllm_xargs": extras}), json!({"vllm_xargs": {"mine": 1}})),
        (json!({"vllm_xargs": padded}), json!({})),
        (sampling(extras), sampling(json!({"mine": 1}))),
        (sampling(padded), json!({"sampling_params": {"top_k": 2}})),
    ] {
        rig.public(request("POST /generate", &[], sent.to_string())).await;
        let received: Value = serde_json::from_slice(&rig.take_received()[0].body).unwrap();
        assert_eq!(received, wanted);
    }
}

#[tokio::test]
async fn counting_tokens_moves_on_from_a_worker_that_fails() {
    let rig = Rig::new(|frontend| frontend).await;
    rig.add("b", &["m"], |_| (StatusCode::INTERNAL_SERVER_ERROR, json!({}))).await;
    for _ in 0..20 {
        let reply = rig.public(request("POST /v1/messages/count_tokens", &[], HELLO)).await;
        assert_eq!(reply.headers["x-warmlane-worker"], "a");
    }
}

#[tokio::test]
async fn a_form_goes_to_its_model_without_transfer_fields_or_is_refused() {
    let rig = rig_with(ApiConfig::default().with_alias("whisper-1", "ears").unwrap()).await;
    rig.add("b", &["ears"], |_| (StatusCode::OK, json!({}))).await;
    let form = |parts: &[(&str, &[u8])]| {
        let part = |(parameters, content): &(&str, &[u8])| {
            let head = format!("--XX\r\nContent-Disposition: form-data; {parameters}\r\n\r\n");
            [head.as_bytes(), content, b"\r\n"].concat()
        };
        [parts.iter().flat_map(part).collect(), b"--XX--\r\n".to_vec()].concat()
    };
    let send = |body: Vec<u8>| {
        let headers = [("content-type", "multipart/form-data; boundary=XX")];
        rig.public(request("POST /v1/audio/transcriptions", &headers, body))
    };
    let sound: (&str, &[u8]) = (r#"name="file"; filename="a b.wav""#, b"\xff\x00\r\n\r\n--");
    let extras: (&str, &[u8]) = ("name=vllm_xargs", br#"{"kv_transfer_params": {}}"#);
    send(form(&[sound, (r#"name="model""#, b"whisper-1"), ("name=bootstrap_host", b"x"), extras]))
        .await;
    let received = rig.take_received().remove(0);
    let types = Vec::from_iter(received.head.headers.get_all("content-type"));
    assert_eq!(types, [r#"multipart/form-data; boundary="XX""#]);
    assert_eq!(
        (received.worker, received.body.into()),
        ("b", form(&[sound, (r#"name="model""#, b"ears")]))
    );

    for unclear in ["name=a; name=bootstrap_host", "name*=utf-8''bootstrap_host", "filename=a"] {
        assert_eq!(send(form(&[(unclear, b"x")])).await.status, 400, "{unclear}");
    }
    assert_eq!(send(HELLO.into()).await.status, 400);
    assert!(rig.take_received().is_empty());
}

#[tokio::test]
async fn an_alias_is_sent_under_its_models_name_and_a_star_takes_only_unknown_names() {
    let api =
        ApiConfig::default().with_alias("big", "m").unwrap().with_alias("*", "small").unwrap();
    let rig = rig_with(api).await;
    rig.add("b", &["small"], |_| (StatusCode::OK, json!({}))).await;
    for (asked, worker, sent) in
        [("big", "a", "m"), ("m", "a", "m"), ("claude-haiku", "b", "small")]
    {
        rig.public(request("POST /v1/messages", &[], json!({"model": asked}).to_string())).await;
        let received = rig.take_received().remove(0);
        let body: Value = serde_json::from_slice(&received.body).unwrap();
        assert_eq!((received.worker, body), (worker, json!({"model": sent})));
    }
    let listed = rig.public(request("GET /v1/models", &[], "")).await.json();
    let names = Vec::from_iter(listed["data"].as_array().unwrap().iter().map(|card| &card["id"]));
    assert_eq!(names, ["big", "m", "small"]);
}

#[tokio::test]
async fn a_name_that_two_models_share_is_routed_by_cache_too() {
    let rig = Rig::empty(|frontend| frontend);
    rig.add_from("a", "old", &["old", "m"], |_| (StatusCode::OK, json!({}))).await;
    rig.add_from("b", "new", &["new", "m"], |_| (StatusCode::OK, json!({}))).await;
    let mut homes = Vec::new();
    for conversation in [1, 2, 2, 2, 1, 1] {
        let text = format!("{conversation}{}", " word".repeat(100));
        let body = json!({"model": "m", "messages": [{"role": "user", "content": text}]});
        rig.public(request(CHAT, &[], body.to_string())).await;
        homes.push(rig.take_received().remove(0).worker);
    }
    let (first, second) = (homes[0], homes[1]);
    assert!(rig.fleet.pools().len() == 2 && first != second, "{homes:?}");
    assert_eq!(homes, [first, second, second, second, first, first]);
}

#[tokio::test]
async fn only_allowed_origins_may_read_replies_whatever_the_engine_allows() {
    let rig = rig_with(ApiConfig::default().with_cors_origin("https://App.test/").unwrap()).await;
    for (origin, allowed) in [("https://app.test", true), ("https://other.test", false)] {
        let headers = [
            ("origin", origin),
            ("access-control-request-method", "POST"),
            ("access-control-request-headers", "authorization,x-stainless-os"),
        ];
        let preflight = rig.public(request("OPTIONS /v1/chat/completions", &headers, "")).await;
        assert_eq!(preflight.status, 200);
        assert_eq!(preflight.headers["access-control-allow-headers"], headers[2].1);
        let served = rig.public(request(CHAT, &headers[..1], HELLO)).await;
        let refused = rig.public(request(CHAT, &headers[..1], "{")).await;
        for reply in [preflight, served, refused] {
            let granted = Vec::from_iter(reply.headers.get_all("access-control-allow-origin"));
            assert_eq!(granted, Vec::from_iter(allowed.then_some(origin)), "{reply:?}");
        }
    }
}

#[test]
fn a_setting_that_could_never_match_is_refused() {
    for origin in ["app.test", "https://app.test/chat", "https://*.test", "null", ""] {
        assert!(ApiConfig::default().with_cors_origin(origin).is_err(), "{origin}");
    }
    for path in ["generate", "/", "/api/*", "/a/../sleep", "/a?b", "/a//b"] {
        assert!(ApiConfig::default().with_forwarded(path).is_err(), "{path}");
    }
}

#[tokio::test]
async fn the_routers_own_errors_take_the_shape_of_the_api_that_was_called() {
    let rig = Rig::new(|frontend| frontend).await;
    let unknown = r#"{"model": "other"}"#;
    for (line, body, outer, kind) in [
        (CHAT, unknown, Value::Null, "invalid_request_error"),
        ("POST /v1/responses", unknown, Value::Null, "invalid_request_error"),
        ("POST /v1/messages", unknown, "error".into(), "not_found_error"),
        ("POST /v1/messages/count_tokens", "{", "error".into(), "invalid_request_error"),
        ("POST /v1/messages/batches", "{}", "error".into(), "not_found_error"),
    ] {
        let error = rig.public(request(line, &[], body)).await.json();
        assert_eq!((&error["type"], &error["error"]["type"]), (&outer, &kind.into()), "{line}");
    }
    let gzip = request(CHAT, &[("content-encoding", "gzip")], &b"\x1f\x8b\x08"[..]);
    assert_eq!(rig.public(gzip).await.error(), "415 compressed_body");
}
