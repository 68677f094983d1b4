//! Messages and Responses requests, as each engine rewrites them.

use serde_json::{Value, json};
use warmlane_core::EngineKind::{self, LlamaCpp, Sglang, Vllm};
use warmlane_core::{Fidelity, Namespace, View};
use warmlane_prompt::{RequestKind, TextPrefix, Tokenize, Tokenizer};

use crate::support::{Body, CHATML, ECHO_PARTS, ECHO_STRING, cases, layout, lines, prose, with};

const CONVERSATIONS: &str = include_str!("../fixtures/agent-conversations.jsonl");
const ECHO_STRICT: &str = include_str!("../fixtures/echo-strict.jinja");

/// The capture's SGLang was sent the billing line, which the router takes out.
fn without_billing_line(text: &str) -> String {
    let lines = text.split_inclusive('\n');
    lines.filter(|line| !line.starts_with("x-anthropic-billing-header")).collect()
}

#[test]
fn prompts_captured_from_running_engines_match_as_text() {
    let tokenizer = with(CHATML);
    let (mut whole, mut stored) = (0, 0);
    for (case, body) in cases(include_str!("../fixtures/agent-captured.jsonl")) {
        if let Some(expected) = case["prompt_text"].as_str() {
            assert_eq!(body.text(&tokenizer, Vllm).unwrap(), expected, "{}", case["name"]);
            whole += 1;
        } else {
            // Stored blocks end at a block's edge, either before the prompt's end or in the reply.
            let expected = without_billing_line(case["stored_text"].as_str().unwrap());
            let text = body.text(&tokenizer, Sglang).unwrap();
            assert!(
                text.starts_with(&expected) || expected.starts_with(&text),
                "{text}\n{expected}"
            );
            stored += 1;
        }
    }
    assert_eq!((whole, stored), (9, 7));
}

/// `recorded` holds what the engine's own code made of each conversation, or null if it refused.
fn assert_renders_as_recorded(engine: EngineKind, recorded: &str, server_infos: [Value; 3]) {
    let templates = [("string", ECHO_STRING), ("parts", ECHO_PARTS), ("strict", ECHO_STRICT)];
    let mut compared = 0;
    for ((format, template), server_info) in templates.into_iter().zip(server_infos) {
        let tokenizer = with(template);
        for ((case, body), row) in cases(CONVERSATIONS).zip(lines(recorded)) {
            assert_eq!(case["name"], row["name"]);
            if let Some(expected) = row[format].as_str() {
                let text = body.served_by(&server_info).text(&tokenizer, engine);
                assert_eq!(text.as_deref(), Ok(expected), "{} as {format}", case["name"]);
                compared += 1;
            }
        }
    }
    assert!(compared >= 120, "only {compared} were compared");
}

#[test]
fn templates_are_given_what_vllm_gives_them() {
    let recorded = include_str!("../fixtures/agent-vllm-rendered.jsonl");
    assert_renders_as_recorded(Vllm, recorded, Default::default());
}

#[test]
fn templates_are_given_what_sglang_gives_them() {
    let defaults = json!({ "style": "usual", "enable_thinking": true });
    let server_infos = [
        json!({ "reasoning_parser": null }),
        json!({ "reasoning_parser": "qwen3", "default_chat_template_kwargs": defaults }),
        json!({ "reasoning_parser": "qwen3" }),
    ];
    let recorded = include_str!("../fixtures/agent-sglang-rendered.jsonl");
    assert_renders_as_recorded(Sglang, recorded, server_infos);
}

#[test]
fn what_sglang_reports_about_later_system_messages_wins_over_the_template() {
    let messages =
        json!([{ "role": "user", "content": "a" }, { "role": "system", "content": "b" }]);
    let tokenizer = with("{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}");
    let text = |server_info| {
        let body = Body::new(RequestKind::Messages, &json!({ "messages": messages }));
        body.served_by(&server_info).text(&tokenizer, Sglang).unwrap()
    };
    assert_eq!(text(json!({})), "[user a][system b]");
    assert_eq!(text(json!({ "supports_inline_system": false })), "[user a\n\n<system>b</system>]");
}

#[test]
fn the_billing_block_changes_no_view() {
    let block = |text: &str| json!({ "type": "text", "text": text });
    let billing = block("x-anthropic-billing-header: cc_version=9.0.0; cch=1;");
    let messages = json!([{ "role": "user", "content": prose(2, 300) }]);
    let body = |system| {
        Body::new(RequestKind::Messages, &json!({ "system": system, "messages": messages }))
    };
    let billed = body(json!([billing, block(&prose(1, 300))]));
    let plain = body(json!([block(&prose(1, 300))]));
    for engine in [Vllm, Sglang, LlamaCpp] {
        let layout = layout(engine, 16);
        for tokenize in [&Tokenizer::builtin() as &dyn Tokenize, &TextPrefix] {
            assert_eq!(billed.view(tokenize, layout), plain.view(tokenize, layout));
        }
        let view = billed.view(&Tokenizer::builtin(), layout);
        assert_eq!(view.fidelity(), Fidelity::Exact);
        assert!(view.hashes().len() > 5);
    }
}

#[test]
fn a_previous_response_adds_nothing_to_the_view() {
    let body = || Body::new(RequestKind::Responses, &json!({ "input": prose(1, 300) }));
    let follow_up = body().with("previous_response_id", json!("resp_1"));
    let (tokenizer, layout) = (Tokenizer::builtin(), layout(Vllm, 16));
    assert_eq!(follow_up.view(&tokenizer, layout), body().view(&tokenizer, layout));
}

#[test]
fn only_sglang_takes_input_ids_for_a_chats_prompt() {
    let ids: Vec<u32> = (0..40).collect();
    let body = Body::saying("Hi").with("input_ids", json!(ids));
    let (sglang, vllm) = (layout(Sglang, 16), layout(Vllm, 16));
    for tokenize in [&Tokenizer::builtin() as &dyn Tokenize, &TextPrefix] {
        assert_eq!(body.view(tokenize, sglang), View::of_tokens(sglang, &ids, Namespace::BASE));
        assert_eq!(body.view(tokenize, vllm), Body::saying("Hi").view(tokenize, vllm));
    }
}
