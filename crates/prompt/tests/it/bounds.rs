//! No template or request from a client can hang the router, fill its memory or overflow its stack.

use serde_json::json;
use warmlane_core::EngineKind::Vllm;
use warmlane_prompt::{PromptError, Tokenizer};

use crate::support::Body;

const TOO_MUCH: &str = "too much work";

fn render(template: &str) -> Result<String, PromptError> {
    Body::saying("SECRET").with("chat_template", json!(template)).text(&Tokenizer::builtin(), Vllm)
}

fn assert_fails(template: &str, cause: &str) {
    let outcome = render(template).map(|text| text.len());
    let error = outcome.expect_err(template).to_string();
    assert!(error.contains(cause) && !error.contains("SECRET"), "{error} for {template:.200}");
}

/// Sets `ns.x` to `value`, over and over.
fn repeating(start: &str, value: &str) -> String {
    format!(
        "{{% set ns = namespace(x={start}) %}}{{% for i in range(100000) %}}\
        {{% set ns.x = {value} %}}{{% endfor %}}{{{{ ns.x ~ '' }}}}"
    )
}

#[test]
fn endless_work_runs_out_of_fuel() {
    assert_fails(
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        TOO_MUCH,
    );
    assert_fails(&repeating("'a' * 9999999", "ns.x[9999990] and ns.x"), TOO_MUCH);
    assert_fails(
        "{% set s = 'a' * 9999999 %}{% for i in range(99999) if 'b' in s %}{% endfor %}",
        TOO_MUCH,
    );
    assert_fails("{{ (['b'] * 9999) | select('in', 'a' * 999999) | list }}", TOO_MUCH);
}

#[test]
fn huge_values_are_refused_before_they_exist() {
    for expression in [
        "'a' * 99999999",
        "([[[1] * 9999] * 9999] * 9999) ~ ''",
        "'{:>99999999999}'.format(1)",
        "('{0}' * 99999).format('a' * 999999)",
        "'%99999999999d' | format(1)",
        "'a\nb' | indent(99999999999)",
        "('a' * 999999).replace('a', 'b' * 999999)",
        "('a' * 999999).join(['b'] * 9999)",
        "[1] | batch(99999999999, 0)",
        "[1] | slice(99999999999, 0)",
        "([[1]] * 9999) | tojson(indent=' ' * 999)",
    ] {
        assert_fails(&format!("{{{{ {expression} }}}}"), TOO_MUCH);
    }
    assert_fails("{{ 'a' * 2000000 }}", "output is too long");
}

#[test]
fn values_that_double_run_out_of_fuel() {
    assert_fails(&repeating("'a'", "ns.x ~ ns.x"), TOO_MUCH);
    assert_fails(&repeating("[1]", "ns.x + ns.x"), TOO_MUCH);
    assert_fails(&repeating("1", "dict(a=ns.x, b=ns.x)"), TOO_MUCH);
    assert_fails(&("{% set a = [a, a] %}".repeat(64) + "{{ a ~ '' }}"), TOO_MUCH);
}

#[test]
fn nothing_nests_deep_enough_to_overflow_the_stack() {
    assert_fails(&repeating("1", "[ns.x]"), "invalid operation");
    assert_fails(&repeating("1", "ns"), "invalid operation");
    assert_fails("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "invalid operation");
    assert_fails("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "invalid operation");
    assert_fails(&format!("{{{{ {}1 }}}}", "1+".repeat(30_000)), "too long");
    assert_fails(&format!("{{{{ {}1 }}}}", "-".repeat(990)), "recursion");
    assert_fails(&format!("{{{{ {}1{} }}}}", "(".repeat(400), ")".repeat(400)), "recursion");
    assert_fails(&"{% if a %}".repeat(6000), "recursion");
    assert_fails(&format!("{{% if a %}}{}{{% endif %}}", "{%elif a%}".repeat(6500)), "recursion");
    assert_fails(&"a".repeat(70_000), "longer than 64 KiB");
    // The namespace gets a copy of itself, and so no cycle.
    assert_eq!(
        render("{% set ns = namespace() %}{% set ns.x = ns %}{{ ns ~ '' }}").unwrap(),
        "{'x': {}}"
    );
}

#[test]
fn errors_do_not_quote_the_prompt() {
    assert_fails("{{ raise_exception(messages[0].content) }}", "refused the conversation");
    assert_fails("{{ messages[0].content | float(1, 2, 3) }}", "too many arguments");
    assert_fails("{{ [1] | map(messages[0].content) | list }}", "unknown filter");
    assert_fails("{{ [1] | select(messages[0].content) | list }}", "unknown test");
    assert_fails("{% include messages[0].content %}", "unknown statement");
}

#[test]
fn a_models_own_template_is_bounded_too() {
    let quadratic = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}";
    let tokenizer = Tokenizer::builtin().with_template(quadratic.into());
    let body = Body::chat(&json!({ "messages": vec![json!({ "role": "user" }); 3000] }));
    assert!(body.text(&tokenizer, Vllm).unwrap_err().to_string().contains(TOO_MUCH));
}

#[test]
fn deep_or_countless_values_in_a_request_are_safe() {
    let tokenizer = Tokenizer::builtin();
    let nested = |depth| format!("{{\"a\":{}{}}}", "[".repeat(depth), "]".repeat(depth));
    let call = |arguments| {
        let calls = json!([{ "function": { "name": "f", "arguments": arguments } }]);
        let body =
            Body::chat(&json!({ "messages": [{ "role": "assistant", "tool_calls": calls }] }));
        body.text(&tokenizer, Vllm).unwrap()
    };
    assert!(call(nested(126)).contains(&"[".repeat(126)));
    assert!(call(nested(100_000)).contains(r#""arguments": {}"#));

    let countless = Body::saying("").with("messages", format!("[{}0]", "0,".repeat(500_000)));
    assert!(countless.text(&tokenizer, Vllm).unwrap_err().to_string().contains("500,000 values"));
}

#[test]
fn a_text_that_would_take_many_times_its_size_to_encode_is_refused() {
    let tokenizer = Tokenizer::builtin();
    for text in ["a".repeat(1 << 20), "a ".repeat(5 << 20)] {
        assert_eq!(tokenizer.encode(&text), Err(PromptError::TooLong));
    }
}
