//! Completions, the built-in tokenizer, and requests that make no sense.

use serde_json::json;
use warmlane_core::EngineKind::{self, LlamaCpp, Sglang, Vllm};
use warmlane_core::{Fidelity, Namespace, View};
use warmlane_prompt::{PromptError, RequestKind, TextPrefix, Tokenize, Tokenizer};

use crate::support::{Body, VLLM, cases, prose};

#[test]
fn the_builtin_tokenizer_is_about_as_dense_as_a_real_one() {
    let text = "The committee met on Tuesday to discuss the budget for the coming year. Several members \
        argued that spending on public transport should increase, while others wanted to reduce the \
        deficit first. After a long debate they agreed to ask the finance office for more information, \
        and to make a decision when they meet again next month.";
    let density = text.len() as f64 / Tokenizer::builtin().encode(text).unwrap().len() as f64;
    assert!((3.0..4.5).contains(&density), "{density} characters a token");
}

#[test]
fn the_builtin_template_renders_tools_and_calls() {
    let call = json!({ "function": { "name": "ping", "arguments": "{\"z\":1,\"a\":2}" } });
    let body = Body::chat(&json!({
        "tools": [{ "type": "function", "function": { "name": "ping" } }],
        "messages": [{ "role": "assistant", "tool_calls": [call] }, { "role": "tool", "content": "pong" }],
    }));
    assert_eq!(
        body.text(&Tokenizer::builtin(), Vllm).unwrap(),
        r#"<|im_start|>system
You may call these tools:
{"type": "function", "function": {"name": "ping", "description": null, "parameters": null}}
<|im_end|>
<|im_start|>assistant
<tool_call>{"name": "ping", "arguments": {"z": 1, "a": 2}}</tool_call><|im_end|>
<|im_start|>tool
pong<|im_end|>
<|im_start|>assistant
"#
    );
    assert_eq!(Tokenizer::builtin().encode("<|im_start|><|im_end|>").unwrap().len(), 2);
}

#[test]
fn token_ids_are_exact_with_or_without_a_tokenizer() {
    let ids: Vec<u32> = (0..40).collect();
    let expected = View::of_tokens(VLLM, &ids, Namespace::BASE);
    for tokenize in [&Tokenizer::builtin() as &dyn Tokenize, &TextPrefix] {
        assert_eq!(Body::completion(json!(ids)).view(tokenize, VLLM), expected);
        assert_eq!(Body::completion(json!([ids])).view(tokenize, VLLM), expected);

        let batch = Body::completion(json!([ids, [1, 2, 3]])).view(tokenize, VLLM);
        assert_eq!(batch.hashes(), expected.hashes());
        assert_eq!((batch.tokens(), batch.fidelity()), (43, Fidelity::Prefix));
    }
}

#[test]
fn a_batch_of_texts_is_matched_by_its_first_and_measured_whole() {
    let (tokenizer, first) = (Tokenizer::builtin(), prose(1, 400));
    let alone = Body::completion(first.as_str()).view(&tokenizer, VLLM);
    assert_eq!(alone, View::of_tokens(VLLM, &tokenizer.encode(&first).unwrap(), Namespace::BASE));
    assert_eq!(Body::completion(json!([first])).view(&tokenizer, VLLM), alone);

    let batch = Body::completion(json!([first, "x".repeat(400)])).view(&tokenizer, VLLM);
    assert_eq!(batch.hashes(), alone.hashes());
    assert_eq!((batch.tokens(), batch.fidelity()), (alone.tokens() + 100, Fidelity::Prefix));
}

#[test]
fn only_vllm_truncates_a_prompt() {
    let tokenizer = Tokenizer::builtin();
    let body = |keep| Body::completion(json!([1, 2, 3, 4])).with("truncate_prompt_tokens", keep);
    assert_eq!(body(2).ids(&tokenizer, Vllm), [3, 4]);
    assert_eq!(body(2).view(&tokenizer, VLLM).tokens(), 2);
    assert_eq!(body(2).with("truncation_side", json!("right")).ids(&tokenizer, Vllm), [1, 2]);
    for (keep, engine) in [(9, Vllm), (-1, Vllm), (2, Sglang)] {
        assert_eq!(body(keep).ids(&tokenizer, engine), [1, 2, 3, 4]);
    }
}

#[test]
fn of_two_equal_keys_the_last_counts() {
    let body = Body::completion(json!([1])).with("prompt", " [ 2 ]");
    assert_eq!(body.ids(&Tokenizer::builtin(), Vllm), [2]);
}

#[test]
fn other_routes_are_matched_by_text() {
    let (tokenizer, body) = (Tokenizer::builtin(), json!({ "input": prose(1, 400) }));
    let body = Body::new(RequestKind::Other, &body);
    assert_eq!(body.view(&tokenizer, VLLM), body.view(&TextPrefix, VLLM));
    assert_eq!(
        body.lend(|request| tokenizer.token_ids(request, Vllm)),
        Err(PromptError::Unsupported)
    );
}

#[test]
fn a_malformed_request_is_named_by_field_and_never_quoted() {
    let messages = |raw: &str| Body::saying("").with("messages", raw);
    let cases = [
        ("prompt", Body::new(RequestKind::Completion, &json!({}))),
        ("prompt", Body::completion(json!([1, "SECRET"]))),
        ("prompt", Body::completion(json!([-1]))),
        ("prompt", Body::completion(json!([1u64 << 32]))),
        ("prompt", Body::completion(json!({ "SECRET": 1 }))),
        ("messages", messages("[]")),
        ("messages", messages(r#""SECRET""#)),
        ("messages", messages(r#"[{"content": "SECRET"}]"#)),
        ("messages", messages(r#"[{"role": "user", "content": "SECRET \ud800"}]"#)),
        ("messages", messages(r#"[{"role": "assistant", "tool_calls": ["SECRET"]}]"#)),
        ("messages", Body::saying(json!([{ "type": "SECRET" }]))),
        ("messages", Body::saying(7)),
        ("tools", Body::saying("").with("tools", r#"["SECRET"]"#)),
    ];
    let tokenizer = Tokenizer::builtin();
    for (expected, body) in cases {
        for engine in [Vllm, Sglang, LlamaCpp] {
            let error = body.lend(|request| tokenizer.token_ids(request, engine)).unwrap_err();
            assert!(
                matches!(error, PromptError::Invalid { field, .. } if field == expected),
                "{error}"
            );
            assert!(!error.to_string().contains("SECRET"));
        }
        assert!(!body.lend(|request| format!("{request:?}")).contains("SECRET"));
    }
}

/// Replaces one value, anywhere in `value`, with one of another type.
fn mutate(value: &mut serde_json::Value, random: &mut fastrand::Rng) {
    let children: Vec<_> = match value {
        serde_json::Value::Array(items) => items.iter_mut().collect(),
        serde_json::Value::Object(members) => members.values_mut().collect(),
        _ => Vec::new(),
    };
    let Some(child) = random.choice(children) else { return };
    if (child.is_array() || child.is_object()) && random.u8(..5) > 0 {
        return mutate(child, random);
    }
    let odd = [
        json!(null),
        json!(true),
        json!(-1),
        json!(1e300),
        json!(""),
        json!([]),
        json!({}),
        json!([[{}]]),
    ];
    *child = random.choice(odd).unwrap();
}

#[test]
fn a_request_with_a_value_of_the_wrong_type_is_rendered_or_refused() {
    let tokenizer = Tokenizer::builtin();
    let mut random = fastrand::Rng::with_seed(1);
    let (mut rendered, mut refused) = (0, 0);
    let chats = cases(include_str!("../fixtures/conversations.jsonl"));
    for (case, sent) in chats.chain(cases(include_str!("../fixtures/agent-conversations.jsonl"))) {
        for _ in 0..20 {
            let mut request = case["request"].clone();
            mutate(&mut request, &mut random);
            let body = Body::new(sent.kind(), &request);
            assert_eq!(body.view(&TextPrefix, VLLM).fidelity(), Fidelity::Text);
            let engine: EngineKind = random.choice([Vllm, Sglang, LlamaCpp]).unwrap();
            match body.text(&tokenizer, engine) {
                Ok(_) => rendered += 1,
                Err(PromptError::Invalid { .. }) => refused += 1,
                Err(error) => panic!("{error} for {request}"),
            }
        }
    }
    assert!(rendered > 100 && refused > 100, "{rendered} rendered, {refused} refused");
}
