//! Nothing that a client sends makes a model's template hang the router, fill its memory or
//! overflow its stack.

use serde_json::json;
use warmlane_core::EngineKind::Vllm;
use warmlane_prompt::{PromptError, Tokenizer};

use crate::support::{Body, with};

const TOO_MUCH: &str = "too much work";

fn assert_fails_on(template: &str, body: Body, cause: &str) {
    let outcome = body.text(&with(template), Vllm).map(|text| text.len());
    let error = outcome.expect_err(template).to_string();
    assert!(error.contains(cause) && !error.contains("SECRET"), "{error} for {template:.200}");
}

fn assert_fails(template: &str, cause: &str) {
    assert_fails_on(template, Body::saying("SECRET"), cause);
}

fn with_argument(raw: impl std::fmt::Display) -> Body {
    Body::saying("SECRET").with("chat_template_kwargs", format!(r#"{{"v": {raw}}}"#))
}

#[test]
fn a_clients_number_buys_neither_work_nor_memory() {
    let nested = "{% for a in range(v) %}{% for b in range(v) %}{% endfor %}{% endfor %}";
    assert_fails_on(nested, with_argument(99_999), TOO_MUCH);
    for expression in [
        "'a' * (v // 1000)",
        "'a\nb' | indent(v)",
        "('{:>' ~ v ~ '}').format(1)",
        "[1] | batch(v, 0)",
    ] {
        let template = format!("{{{{ {expression} }}}}");
        assert_fails_on(&template, with_argument(99_999_999_999_u64), TOO_MUCH);
    }
    assert_fails_on("{{ 'a' * v }}", with_argument(2_000_000), "output is too long");
}

#[test]
fn a_clients_text_is_not_split_into_millions_of_pieces() {
    for method in ["split('\\n')", "splitlines()"] {
        let template = format!("{{{{ messages[0].content.{method} | length }}}}");
        assert_fails_on(&template, Body::saying("\n".repeat(1_100_000)), TOO_MUCH);
    }
}

#[test]
fn a_template_that_descends_into_a_clients_value_cannot_overflow_the_stack() {
    let deep = || with_argument("[".repeat(126) + &"]".repeat(126));
    let by_macro = "{% macro f(x) %}{% for y in x %}{{ f(y) }}{% endfor %}{% endmacro %}{{ f(v) }}";
    assert_fails_on(by_macro, deep(), "invalid operation");
    assert_fails_on(
        "{% for x in v recursive %}{{ loop(x) }}{% endfor %}",
        deep(),
        "invalid operation",
    );
}

#[test]
fn a_list_that_is_sliced_for_each_message_does_not_nest() {
    let template = "{% set ns = namespace(all=[0]) %}{% for m in messages %}\
        {% set ns.all = ns.all[:-1] + [loop.index] %}{% endfor %}{{ 'n' ~ ns.all[0:] }}";
    let body = Body::chat(&json!({ "messages": vec![json!({ "role": "tool" }); 20_000] }));
    assert_eq!(body.text(&with(template), Vllm).unwrap(), "n[20000]");
}

#[test]
fn a_template_too_deep_to_compile_is_an_error() {
    assert_fails(&format!("{{{{ {}1 }}}}", "1+".repeat(30_000)), "too long");
    let longest = format!("{{{{ {}1 }}}}", "1~".repeat(499));
    assert_eq!(Body::saying("").text(&with(&longest), Vllm).unwrap(), "1".repeat(500));
    assert_fails(&format!("{{{{ {}1{} }}}}", "(".repeat(200), ")".repeat(200)), "recursion");
    assert_fails(&"{% for a in b %}".repeat(6000), "recursion");
    let branches =
        |count| format!("{{% if a %}}{}{{% else %}}b{{% endif %}}", "{% elif a %}".repeat(count));
    assert_fails(&branches(6500), "too many branches");
    assert_eq!(Body::saying("").text(&with(&branches(99)), Vllm).unwrap(), "b");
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
fn work_beyond_the_square_of_the_messages_is_refused() {
    let cubic = "{% for m in messages %}".repeat(3) + &"{% endfor %}".repeat(3);
    let body = Body::chat(&json!({ "messages": vec![json!({ "role": "user" }); 200] }));
    assert_fails_on(&cubic, body, TOO_MUCH);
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
