//! Each engine's way from a chat to text.

use serde_json::json;
use warmlane_core::EngineKind::{self, Generic, LlamaCpp, Sglang, Vllm};
use warmlane_prompt::PromptError;

use crate::support::{
    Body, CHATML, ECHO_PARTS, ECHO_STRING, add_start_token, byte_level, cases, lines, load, with,
};

#[test]
fn prompts_captured_from_vllm_match_as_text() {
    let cases: Vec<_> = cases(include_str!("../fixtures/vllm-captured.jsonl")).collect();
    assert_eq!(cases.len(), 12);
    for (case, body) in cases {
        // Two captures brought a template that prints its inputs. Here it is the model's.
        let tokenizer = with(case["request"]["chat_template"].as_str().unwrap_or(CHATML));
        let body = body.with("chat_template", "null");
        for engine in [Vllm, Generic] {
            let text = body.text(&tokenizer, engine).unwrap();
            assert_eq!(text, case["prompt_text"].as_str().unwrap(), "{}", case["name"]);
        }
    }
}

/// `recorded` holds what the engine's own code made of each conversation, or null if it refused.
fn assert_renders_as_recorded(engine: EngineKind, recorded: &str) {
    let mut compared = 0;
    for (format, template) in [("string", ECHO_STRING), ("parts", ECHO_PARTS)] {
        let tokenizer = with(template);
        for ((case, body), row) in
            cases(include_str!("../fixtures/conversations.jsonl")).zip(lines(recorded))
        {
            assert_eq!(case["name"], row["name"]);
            if let Some(expected) = row[format].as_str() {
                let text = body.text(&tokenizer, engine);
                assert_eq!(text.as_deref(), Ok(expected), "{} as {format}", case["name"]);
                compared += 1;
            }
        }
    }
    assert!(compared >= 100, "only {compared} were compared");
}

#[test]
fn templates_are_given_what_vllm_gives_them() {
    assert_renders_as_recorded(Vllm, include_str!("../fixtures/vllm-rendered.jsonl"));
}

#[test]
fn templates_are_given_what_sglang_gives_them() {
    assert_renders_as_recorded(Sglang, include_str!("../fixtures/sglang-rendered.jsonl"));
}

#[test]
fn each_engine_decides_between_strings_and_parts_in_its_own_way() {
    let body = Body::saying(json!([{ "type": "text", "text": "Hi" }]));
    let over = |list: &str, inner: &str| format!("{{% for turn in {list} %}}{inner}{{% endfor %}}");
    let parts = |of: &str| format!("{{% for part in {of} %}}{{% endfor %}}");
    let show = format!("{{% macro show(role, what) %}}{}{{% endmacro %}}", parts("what"));
    let cases = [
        (over("messages", "{{ turn.content }}"), false, false),
        (over("messages", &parts("turn['content'] | list")), true, false),
        (over("others", &parts("turn.content")), false, false),
        (over("others", &parts("msg.content")), false, true),
        (over("messages", &parts("content")), true, false),
        (
            "{% set rest = messages[0:] %}".to_owned() + &over("rest", &parts("turn.content")),
            true,
            false,
        ),
        (
            "{% set ns = namespace(all=messages) %}".to_owned()
                + &over("ns.all", &parts("turn.content")),
            true,
            false,
        ),
        (
            show.clone() + &over("messages", "{{ show(turn.role, turn.content) | trim }}"),
            true,
            false,
        ),
        (show + &over("messages", "{{ show(turn.content, turn.role) }}"), false, false),
        ("{# no vision here #}".to_owned(), false, true),
    ];
    for (template, vllm, sglang) in cases {
        let tokenizer = with(&format!("{template}|{{{{ messages[0].content is string }}}}"));
        let gets_parts = |engine| body.text(&tokenizer, engine).unwrap().ends_with("|False");
        assert_eq!((gets_parts(Vllm), gets_parts(Sglang)), (vllm, sglang), "{template}");
    }
}

#[test]
fn sglang_encodes_a_continued_reply_apart() {
    let tokenizer = with("{% for m in messages %}{{ m.content }}{% endfor %}");
    let messages =
        json!([{ "role": "user", "content": " th" }, { "role": "assistant", "content": "e" }]);
    let body = Body::chat(&json!({ "messages": messages, "continue_final_message": true }));
    let encode = |text| tokenizer.encode(text).unwrap();
    assert_eq!(body.ids(&tokenizer, Sglang), [encode(" th"), encode("e")].concat());
    assert_eq!(body.ids(&tokenizer, Vllm), encode(" the"));
    assert_ne!(body.ids(&tokenizer, Sglang), body.ids(&tokenizer, Vllm));
}

#[test]
fn sglang_unwraps_tools_for_a_template_that_fails_on_them() {
    let tokenizer = with("{{ tools[0].name + '!' }}");
    let body = Body::saying("Hi").with("tools", json!([{ "function": { "name": "ping" } }]));
    assert_eq!(body.text(&tokenizer, Sglang).unwrap(), "ping!");
    assert!(body.text(&tokenizer, Vllm).is_err());
}

#[test]
fn a_requests_own_template_is_left_to_the_engine_that_reads_it() {
    let tokenizer = with("model's");
    let texts = |body: Body| [Vllm, Sglang, LlamaCpp].map(|engine| body.text(&tokenizer, engine));
    let (own, models) = (|| Err(PromptError::OwnTemplate), || Ok("model's".to_owned()));
    let in_field = Body::saying("Hi").with("chat_template", json!("own"));
    assert_eq!(texts(in_field), [own(), models(), models()]);
    let in_arguments =
        Body::saying("Hi").with("chat_template_kwargs", json!({ "chat_template": "own" }));
    assert_eq!(texts(in_arguments), [own(), own(), models()]);
}

#[test]
fn llamacpp_joins_parts_and_continues_a_final_reply() {
    let parts = json!([{ "type": "text", "text": "Hello" }, { "type": "text", "text": "wörld" }]);
    let messages = json!([
        { "role": "developer", "content": "Be brief." },
        { "role": "user", "content": parts },
        { "role": "assistant", "content": "Well" },
    ]);
    assert_eq!(
        Body::chat(&json!({ "messages": messages })).text(&with(CHATML), LlamaCpp).unwrap(),
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello\nwörld<|im_end|>\n<|im_start|>assistant\nWell"
    );
}

#[test]
fn the_start_token_is_added_only_where_the_engine_adds_it() {
    let mut file = byte_level(&[], &[]);
    let start = add_start_token(&mut file);
    let model = |template| load(&file, &json!({ "bos_token": "<s>", "chat_template": template }));
    let (bare, opened) = (model("a"), model("{{ bos_token }}a"));
    let chat = || Body::saying("");
    assert_eq!(chat().ids(&bare, Vllm), [97]);
    assert_eq!(chat().ids(&bare, Sglang), [97]);
    assert_eq!(chat().with("add_special_tokens", true).ids(&bare, Vllm), [start, 97]);
    assert_eq!(chat().ids(&bare, LlamaCpp), [start, 97]);
    assert_eq!(chat().ids(&opened, LlamaCpp), [start, 97]);

    let unmarked = Body::completion("a").with("add_special_tokens", false);
    assert_eq!(Body::completion("a").ids(&bare, Vllm), [start, 97]);
    assert_eq!(unmarked.ids(&bare, Vllm), [97]);
    assert_eq!(unmarked.ids(&bare, Sglang), [start, 97]);
    assert_eq!(bare.encode("a").unwrap(), [97]);
}
