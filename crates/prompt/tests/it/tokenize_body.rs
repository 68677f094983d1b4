//! The bodies that ask an engine for a request's tokens.

use serde_json::{Value, json};
use warmlane_core::EngineKind::{self, LlamaCpp, Sglang, Vllm};
use warmlane_prompt::{EngineSettings, InlineSystem, PromptError, RequestKind, tokenize_body};

use crate::support::{Body, ECHO_STRING, cases, with};

fn ask(body: &Body, engine: EngineKind) -> Result<String, PromptError> {
    let settings = EngineSettings::default().with_inline_system(InlineSystem::InPlace);
    body.lend(|request| tokenize_body(&request.with_settings(&settings), engine))
}

fn asked(body: &Body, engine: EngineKind) -> Value {
    serde_json::from_str(&ask(body, engine).unwrap()).unwrap()
}

#[test]
fn each_body_is_a_chat_with_the_prompt_of_its_request() {
    let tokenizer = with(ECHO_STRING);
    let chats = cases(include_str!("../fixtures/conversations.jsonl"));
    let mut compared = 0;
    for (case, body) in chats.chain(cases(include_str!("../fixtures/agent-conversations.jsonl"))) {
        for engine in [Vllm, Sglang] {
            if case["request"].get("truncate_prompt_tokens").is_some() {
                continue;
            }
            let Ok(expected) = body.text(&tokenizer, engine) else { continue };
            // On its Responses route alone, vLLM puts a call's name before its arguments.
            if engine == Vllm && case["path"] == "/v1/responses" && expected.contains("tool_calls")
            {
                continue;
            }
            let question = Body::parse(RequestKind::Chat, &ask(&body, engine).unwrap());
            assert_eq!(question.text(&tokenizer, engine), Ok(expected), "{}", case["name"]);
            compared += 1;
        }
    }
    assert!(compared >= 190, "only {compared} were compared");
}

#[test]
fn what_vllms_route_ignores_is_spelled_so_that_it_counts() {
    let body = Body::chat(&json!({
        "model": "m", "stream": true, "reasoning_effort": "low", "documents": [{ "text": "d" }],
        "chat_template": "own", "messages": [{ "role": "assistant", "reasoning_content": "r" }],
    }));
    let expected = json!({
        "model": "m",
        "messages": [{ "role": "assistant", "reasoning_content": "r", "reasoning": "r" }],
        "chat_template": "own",
        "chat_template_kwargs":
            { "enable_thinking": true, "reasoning_effort": "low", "documents": [{ "text": "d" }] },
        "add_generation_prompt": true, "continue_final_message": false, "add_special_tokens": false,
    });
    assert_eq!(asked(&body, Vllm), expected);
}

#[test]
fn the_parts_of_a_response_are_sent_with_a_chats_types() {
    let input = json!([{ "role": "user", "content": [{ "type": "input_text", "text": "a" }] }]);
    let body = asked(&Body::new(RequestKind::Responses, &json!({ "input": input })), Vllm);
    assert_eq!(body["messages"][0]["content"], json!([{ "type": "text", "text": "a" }]));
}

#[test]
fn a_calls_arguments_are_sent_as_text() {
    let call = json!({ "type": "tool_use", "id": "1", "name": "f", "input": { "a": 1.0 } });
    let messages = json!({ "messages": [{ "role": "assistant", "content": [call] }] });
    for engine in [Vllm, Sglang] {
        let body = asked(&Body::new(RequestKind::Messages, &messages), engine);
        assert_eq!(body["messages"][0]["tool_calls"][0]["function"]["arguments"], r#"{"a":1.0}"#);
    }
}

#[test]
fn a_text_is_asked_for_in_each_engines_words() {
    let body = Body::completion("a").with("add_special_tokens", false);
    assert_eq!(asked(&body, Vllm), json!({ "prompt": "a", "add_special_tokens": false }));
    assert_eq!(asked(&body, Sglang), json!({ "prompt": "a", "add_special_tokens": true }));
    assert_eq!(asked(&body, LlamaCpp), json!({ "content": "a", "add_special": true }));
}

#[test]
fn what_one_call_cannot_answer_is_an_error() {
    for (body, engine) in [
        (Body::completion(json!([1, 2])), Vllm),
        (Body::completion(json!(["a", "b"])), Vllm),
        (Body::completion("a").with("truncate_prompt_tokens", 1), Vllm),
        (Body::saying("a").with("input_ids", "[1]"), Sglang),
        (Body::saying("a"), LlamaCpp),
        (Body::new(RequestKind::Other, &json!({ "input": "a" })), Vllm),
    ] {
        assert_eq!(ask(&body, engine), Err(PromptError::Unsupported));
    }

    let messages =
        json!([{ "role": "user", "content": "a" }, { "role": "system", "content": "b" }]);
    let body = Body::new(RequestKind::Messages, &json!({ "messages": messages }));
    assert_eq!(body.lend(|request| tokenize_body(request, Vllm)), Err(PromptError::NoTemplate));
}

#[test]
fn a_request_whose_rewriting_repeats_it_endlessly_is_refused() {
    let pair =
        [json!({ "type": "text", "text": "a" }), json!({ "type": "tool_reference", "name": "f" })];
    let pieces: Vec<_> = pair.iter().cycle().take(1000).collect();
    let result =
        json!({ "type": "tool_result", "tool_use_id": "i".repeat(30_000), "content": pieces });
    let messages = json!({ "messages": [{ "role": "user", "content": [result] }] });
    let body = Body::new(RequestKind::Messages, &messages);
    assert_eq!(ask(&body, Sglang).map(|body| body.len()), Err(PromptError::TooLong));
}
