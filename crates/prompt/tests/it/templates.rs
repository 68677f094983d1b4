//! Templates mean what they mean to Python.

use warmlane_core::EngineKind::Vllm;

use crate::support::{Body, lines, with};

fn render(template: &str, body: Body) -> String {
    body.text(&with(template), Vllm).expect(template)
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
fn pythons_floats_that_json_lacks_are_read() {
    let raw = r#"{"v": [NaN, 0.0, Infinity, "NaN \" NaN", -Infinity, -0]}"#;
    let body =
        Body::saying("").with("chat_template_kwargs", raw).with("logit_bias", r#"{"5": NaN}"#);
    assert_eq!(
        render("{{ v | tojson }}", body),
        r#"[NaN, 0.0, Infinity, "NaN \" NaN", -Infinity, 0]"#
    );
}

#[test]
fn strftime_now_gives_the_local_date() {
    let today = || jiff::ZonedDateTime::now().date().to_string();
    let (before, text, after) =
        (today(), render("{{ strftime_now('%Y-%m-%d') }}", Body::saying("")), today());
    assert!(text == before || text == after, "{text}");
}
