//! Replies to messages and responses, as vLLM 0.33.0 and SGLang 1.0.1 sent them.

use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use serde_json::Value;
use warmlane_core::Target;
use warmlane_engines::{Answer, Api, Call, Engines, ReplyEdits};
use warmlane_host::{Backend, Cause, Failure, Usage};

use crate::support::{Heard, body_of, exchanges, relay_as, serve};

const CAPTURE: &str = include_str!("../fixtures/live-agent-apis.jsonl");

fn api_of(name: &str) -> Api {
    if name.contains("messages:") { Api::Messages } else { Api::Responses }
}

fn relayed(name: &str, edits: ReplyEdits) -> Heard {
    relay_as(api_of(name), &body_of(CAPTURE, name), usize::MAX, edits)
}

/// What comes of a request that an engine answers with `body`.
async fn answered(api: Api, body: &str) -> Result<Usage, Failure<Answer>> {
    let kind = if body.starts_with('{') { "application/json" } else { "text/event-stream" };
    let reply =
        format!("200 OK\r\ncontent-type: {kind}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let ((url, _), engines) = (serve(vec![(api.path(), reply)]).await, Engines::default());
    engines.add("w".into(), url.parse().unwrap());
    engines
        .trial(&Call::new(api, HeaderMap::new(), "{}".into()).unwrap(), &Target::new("w", 0))
        .await
}

fn counts(usage: Usage) -> [Option<u32>; 3] {
    [usage.prompt_tokens, usage.cached_tokens, usage.output_tokens]
}

#[tokio::test]
async fn each_engines_way_of_counting_gives_the_prompt_its_cached_part_and_the_output() {
    for (name, wanted) in [
        ("vllm messages: the same again, whole", [58, 32, 3]),
        ("vllm messages: the same again, streamed", [58, 32, 3]),
        ("sglang messages: the same again, whole", [100, 96, 3]),
        ("sglang messages: the same again, streamed", [100, 96, 3]),
        ("vllm responses: streamed and stored", [57, 0, 3]),
    ] {
        let usage = answered(api_of(name), &body_of(CAPTURE, name)).await.unwrap();
        assert_eq!(counts(usage), wanted.map(Some), "{name}");
    }
}

#[test]
fn a_stream_passes_unchanged_however_it_is_cut_and_is_no_success_if_it_stops_short() {
    let is_good_stream = |one: &Value| {
        one["body"].as_str().unwrap().starts_with("event:")
            && !one["name"].to_string().contains("too long")
    };
    let streams: Vec<Value> = exchanges(CAPTURE).filter(is_good_stream).collect();
    assert_eq!(streams.len(), 12);
    for one in streams {
        let (name, stream) = (one["name"].as_str().unwrap(), one["body"].as_str().unwrap());
        let (api, heard) = (api_of(name), relayed(name, ReplyEdits::default()));
        assert_eq!(
            (&heard.relayed[..], &heard.endings[..]),
            (stream.as_bytes(), &["complete"][..])
        );
        let output = heard.usage.output_tokens.unwrap();
        assert_eq!(heard.outputs[&0], Vec::from_iter(1..=output), "{name}");
        assert_eq!(heard.events_with_tokens, output, "{name}");
        assert_eq!(relay_as(api, stream, 7, ReplyEdits::default()), heard);

        let all_but_last = &stream[..stream.rfind("event:").unwrap()];
        for short in [all_but_last.to_owned(), format!("{all_but_last}data: [DONE]\n\n")] {
            let heard = relay_as(api, &short, usize::MAX, ReplyEdits::default());
            let ending = str::from_utf8(&heard.relayed[all_but_last.len()..]).unwrap();
            let error: Value =
                serde_json::from_str(ending.strip_prefix("event: error\ndata: ").unwrap()).unwrap();
            let kind = if api == Api::Messages { "api_error" } else { "server_error" };
            assert_eq!([&error["type"], &error["error"]["type"]], ["error", kind], "{name}");
            assert_eq!(heard.endings, ["fail"], "{name}");
        }
    }
}

#[tokio::test]
async fn an_error_after_the_opening_events_is_still_the_answer_and_a_long_prompt_is_the_clients() {
    for name in ["sglang messages: too long, streamed", "sglang responses: too long, streamed"] {
        let stream = body_of(CAPTURE, name);
        let failure = answered(api_of(name), &stream).await.unwrap_err();
        assert_eq!(failure.cause(), Cause::ClientError, "{name}");
        let answer = failure.answer.unwrap();
        assert!(answer.status == 400 && answer.message.unwrap().contains("exceeds"), "{name}");

        let crash = stream.replace("context length", "device").replace("invalid_request", "api");
        assert_eq!(answered(api_of(name), &crash).await.unwrap_err().cause(), Cause::ServerError);
    }
}

#[test]
fn the_prefill_workers_cached_tokens_replace_the_decode_workers_and_the_prompt_stays_whole() {
    let mut edits = ReplyEdits::default();
    edits.cached_tokens = Some(16);
    for name in [
        "vllm messages: the same again, streamed",
        "sglang messages: the same again, streamed",
        "vllm responses: streamed and stored",
    ] {
        let credited = String::from_utf8(relayed(name, edits).relayed).unwrap();
        let seen = relay_as(api_of(name), &credited, usize::MAX, ReplyEdits::default()).usage;
        let [prompt, _, output] = counts(relayed(name, ReplyEdits::default()).usage);
        assert_eq!(counts(seen), [prompt, Some(16), output], "{name}");
    }
}

#[tokio::test]
async fn a_stored_stream_may_open_with_its_failure_and_is_no_success_if_it_stops_short() {
    const PATH: &str = "/v1/responses/resp_1";
    for (kind, ends_well) in [("response.failed", true), ("response.created", false)] {
        let event = format!("data: {{\"type\":\"{kind}\"}}\n\n");
        let reply = format!("200 OK\r\ncontent-type: text/event-stream\r\n\r\n{event}");
        let ((url, _), engines) = (serve(vec![(PATH, reply)]).await, Engines::default());
        engines.add("w".into(), url.parse().unwrap());
        let call = Call::to_route(Method::GET, PATH, HeaderMap::new(), "".into()).unwrap();
        let reply = engines.send(&call, &Target::new("w", 0), None).await.unwrap();
        let relayed = reply.relay(()).into_body().collect().await.unwrap().to_bytes();
        let added = relayed.strip_prefix(event.as_bytes()).unwrap();
        assert_eq!((added.is_empty(), added.starts_with(b"event: error")), (ends_well, !ends_well));
    }
}

#[tokio::test]
async fn an_aborted_reply_is_no_success_whole_or_streamed() {
    let reply =
        |reason: &str| format!(r#"{{"choices":[{{"text":"abort","finish_reason":{reason}}}]}}"#);
    let (going, aborted) = (reply("null"), reply(r#""abort""#));
    assert!(answered(Api::Completions, &reply(r#""stop""#)).await.is_ok());
    let cut_short = format!("data: {going}\n\ndata: {aborted}\n\ndata: [DONE]\n\n");
    for body in [&aborted, &format!("data: {aborted}\n\n"), &cut_short] {
        assert_eq!(answered(Api::Completions, body).await.unwrap_err().cause(), Cause::Broken);
    }
    let relayed = relay_as(Api::Completions, &cut_short, 5, ReplyEdits::default()).relayed;
    let relayed = String::from_utf8(relayed).unwrap();
    assert!(relayed.contains("worker_failed") && !relayed.contains("[DONE]"), "{relayed}");
}
