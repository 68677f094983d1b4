//! Templates mean what they mean to Python.

use serde_json::json;
use warmlane_core::EngineKind::Vllm;
use warmlane_prompt::Tokenizer;

use crate::support::{Body, lines};

/// Renders `template` both as the model's and as a client's, which is rewritten first.
fn render(template: &str, body: Body) -> String {
    let as_models = body.text(&Tokenizer::builtin().with_template(template.into()), Vllm);
    let as_clients = body.with("chat_template", json!(template)).text(&Tokenizer::builtin(), Vllm);
    assert_eq!(as_models, as_clients, "{template}");
    as_models.expect(template)
}

#[test]
fn templates_render_as_in_transformers() {
    for case in lines(include_str!("../fixtures/jinja-rendered.jsonl")) {
        let template = case["template"].as_str().unwrap();
        assert_eq!(
            render(template, Body::saying("Hi")),
            case["text"].as_str().unwrap(),
            "{template}"
        );
    }
}

#[test]
fn numbers_keep_the_type_that_python_reads() {
    let raw = r#"{"v": [1, "2 \" -3", -0, 0.0, -0.0, 1e19, {"4": 20000000000000000001}, 1E2]}"#;
    assert_eq!(
        render("{{ v }}", Body::saying("").with("chat_template_kwargs", raw)),
        r#"[1, '2 " -3', 0, 0.0, -0.0, 1e+19, {'4': 20000000000000000001}, 100.0]"#
    );
}

#[test]
fn strftime_now_gives_the_local_date() {
    let today = || jiff::ZonedDateTime::now().date().to_string();
    let (before, text, after) =
        (today(), render("{{ strftime_now('%Y-%m-%d') }}", Body::saying("")), today());
    assert!(text == before || text == after, "{text}");
}
