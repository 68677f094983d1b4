//! Templates mean what they mean to Python.

use serde_json::json;
use warmlane_core::EngineKind::Vllm;

use crate::support::{Body, lines, prose, with};

fn render(template: &str, body: Body) -> String {
    body.text(&with(template), Vllm).expect(template)
}

#[test]
fn templates_render_as_in_transformers() {
    for case in lines(include_str!("../fixtures/jinja-rendered.jsonl")) {
        let template = case["template"].as_str().unwrap();
        let text = Body::saying("Hi").text(&with(template), Vllm);
        assert_eq!(text.as_deref().ok(), case["text"].as_str(), "{template}: {text:?}");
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

#[test]
fn a_namespace_has_members_where_a_dict_has_methods() {
    let template =
        "{% set ns = namespace(items=[1]) %}{% set ns.items = ns.items + [2] %}{{ ns.items }}";
    assert_eq!(render(template, Body::saying("")), "[1, 2]");
}

#[test]
fn a_long_table_of_constants_compiles() {
    let table: Vec<_> = (0..2000).map(|n| format!("'k{n}': 'v{n}'")).collect();
    let template = format!("{{% set table = {{{}}} %}}{{{{ table.k1999 }}}}", table.join(", "));
    assert_eq!(render(&template, Body::saying("")), "v1999");
}

/// A task, and then a call and its result for each of the `steps`.
fn agent_run(steps: usize) -> Body {
    let mut messages = vec![json!({ "role": "user", "content": "Go." })];
    for step in 0..steps {
        messages.push(json!({ "role": "assistant", "content": prose(step as u64, 100) }));
        messages.push(json!({ "role": "tool", "content": format!("<{step}>") }));
    }
    Body::chat(&json!({ "messages": messages }))
}

fn results(steps: usize) -> String {
    (0..steps).map(|step| format!("<{step}>")).collect()
}

#[test]
fn a_template_may_look_at_every_later_message_from_each_one() {
    let template = "{% for m in messages if m.role == 'assistant' %}{% set own = loop.index * 2 %}\
        {% for later in range(own, messages | length) %}\
        {% if messages[later].role == 'tool' and later == own %}{{ messages[later].content }}{% endif %}\
        {% endfor %}{% endfor %}";
    assert_eq!(render(template, agent_run(300)), results(300));
}

#[test]
fn a_search_that_ends_by_a_flag_renders_a_run_of_2000_steps() {
    // Were these loops to run to their ends, no bound would be large enough.
    let found = "{% if (messages[later] or m).role == 'tool' %}{{ messages[later].content }}\
        {% else %}{% set scan.done = true %}{% endif %}";
    for body in [
        format!("{{%- if not scan.done -%}}{found}{{% endif %}}"),
        format!("{{% if scan.done %}}{{% else %}}{found}{{% endif %}}"),
    ] {
        let template = format!(
            "{{% for m in messages %}}{{% if m.role == 'assistant' %}}\
            {{% set scan = namespace(done=false) %}}{{% for later in range(loop.index, 99999) %}}\
            {body}{{% endfor %}}{{% endif %}}{{% endfor %}}"
        );
        assert_eq!(render(&template, agent_run(2000)), results(2000));
    }
}

#[test]
fn a_loop_goes_on_past_a_flag_of_its_own_item() {
    let template = "{% for m in [{'a': 0}, {'a': 1}, {'a': 0}, {'a': 2}] %}\
        {% if m.a %}{{ m.a }}{% endif %}{% endfor %}\
        {% for m in [1, 2, 3] %}{% if loop.last %}{{ m }}{% endif %}{% endfor %}";
    assert_eq!(render(template, Body::saying("")), "123");
}

#[test]
fn of_equal_keys_the_last_value_stands_in_the_first_place() {
    let raw = r#"{"v": {"a": 1, "b": 2, "\u0061": 3}}"#;
    let body = Body::saying("").with("chat_template_kwargs", raw);
    assert_eq!(render("{{ v }} {{ v.a }}", body), "{'a': 3, 'b': 2} 3");
}
