//! The files of a model.

use serde_json::{Value, json};
use warmlane_core::EngineKind::{Sglang, Vllm};
use warmlane_core::{Namespace, View};
use warmlane_prompt::{PromptError, Tokenizer};

use crate::support::{Body, add_token, bpe, byte_level, folder, layout, load};

/// Loads `files`, beside a plain `tokenizer.json` unless they bring their own.
fn from_files(files: &[(&str, &dyn ToString)]) -> Result<Tokenizer, String> {
    let plain = byte_level(&[], &[]);
    let dir = folder(&[&[("tokenizer.json", &plain as &dyn ToString)], files].concat());
    Tokenizer::from_dir(dir.path()).map_err(|error| error.to_string())
}

fn rendered(files: &[(&str, &dyn ToString)]) -> String {
    Body::saying("Hi").text(&from_files(files).unwrap(), Vllm).unwrap()
}

fn id(file: &Value, token: &str) -> u32 {
    file["model"]["vocab"][token].as_u64().unwrap() as u32
}

#[test]
fn a_template_file_wins_over_the_config_and_a_processors_only_on_vllm_without_tools() {
    let (config, processor) =
        (json!({ "chat_template": "config" }), json!({ "chat_template": "processor" }));
    let files: [(_, &dyn ToString); 3] = [
        ("chat_template.jinja", &"file"),
        ("tokenizer_config.json", &config),
        ("chat_template.json", &processor),
    ];
    let texts = |body: Body, engine| {
        [0, 1, 2].map(|skipped| body.text(&from_files(&files[skipped..]).unwrap(), engine).unwrap())
    };
    let with_tools = Body::saying("Hi").with("tools", r#"[{"function": {"name": "f"}}]"#);
    assert_eq!(texts(Body::saying("Hi"), Sglang), ["file", "config", "processor"]);
    assert_eq!(texts(with_tools, Vllm), ["file", "config", "processor"]);
    assert_eq!(texts(Body::saying("Hi"), Vllm), ["processor"; 3]);
}

#[test]
fn named_templates_are_chosen_by_tools_or_by_name() {
    let named = |name| json!({ "name": name, "template": format!("the {name}") });
    let list = json!({ "chat_template": (["default", "tool_use", "rag"].map(named)) });
    let in_config = from_files(&[("tokenizer_config.json", &list)]);
    let in_files = from_files(&[
        ("chat_template.jinja", &"the default"),
        ("additional_chat_templates/tool_use.jinja", &"the tool_use"),
        ("additional_chat_templates/rag.jinja", &"the rag"),
    ]);
    for tokenizer in [in_config.unwrap(), in_files.unwrap()] {
        let text = |key, raw| Body::saying("Hi").with(key, raw).text(&tokenizer, Vllm).unwrap();
        assert_eq!(text("tools", "null"), "the default");
        assert_eq!(text("tools", r#"[{"function": {"name": "f"}}]"#), "the tool_use");
        assert_eq!(text("chat_template", r#""rag""#), "the rag");
    }
}

#[test]
fn byte_order_marks_and_windows_line_endings_change_nothing() {
    let windows = |text: &str| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let config = windows(&format!("{:#}", json!({ "eos_token": "</s>" })));
    let text = rendered(&[
        ("tokenizer.json", &windows(&format!("{:#}", byte_level(&[4], &["a b"])))),
        ("tokenizer_config.json", &config),
        ("chat_template.jinja", &windows("{% if true %}\na\n{{ 'b\nc' + eos_token }}{% endif %}")),
    ]);
    assert_eq!(text, "a\nb\nc</s>");
}

#[test]
fn the_floats_that_python_writes_are_accepted() {
    let config = r#"{"a": Infinity, "chat_template": "\"NaN\\", "b": [-Infinity, NaN]}"#;
    assert_eq!(rendered(&[("tokenizer_config.json", &config)]), r#""NaN\"#);
}

#[test]
fn special_tokens_come_from_the_config_or_an_older_map() {
    let template = ("chat_template.jinja", &"{{ bos_token }}{{ eos_token }}{{ image_token }}" as _);
    let map = json!({ "bos_token": { "content": "<map>" } });
    let mut config = json!({
        "bos_token": "<s>", "eos_token": { "content": "</s>" }, "pad_token": null, "add_bos_token": true,
        "extra_special_tokens": { "image_token": "<img>" },
    });
    let text = |config: &Value| {
        rendered(&[template, ("tokenizer_config.json", config), ("special_tokens_map.json", &map)])
    };
    assert_eq!(text(&config), "<map></s><img>");
    config["added_tokens_decoder"] = json!({});
    assert_eq!(text(&config), "<s></s><img>");
}

#[test]
fn tokens_that_only_the_config_lists_are_added() {
    let mut file = byte_level(&[], &[]);
    add_token(&mut file, "<a>", &[]);
    let added = json!({ "256": { "content": "<a>", "rstrip": true }, "257": { "content": "<b>" } });
    let tokenizer = load(&file, &json!({ "added_tokens_decoder": added }));
    assert_eq!(tokenizer.encode("<a> <b>").unwrap(), [256, 257]);
}

#[test]
fn a_byte_that_the_vocabulary_lacks_is_dropped_before_merging() {
    let mut file = byte_level(&[0x04, 0xf1], &["! !", "a b"]);
    let end = add_token(&mut file, "<end>", &["special"]);
    let tokenizer = load(&file, &json!({}));
    let encode = |text| tokenizer.encode(text).unwrap();
    assert_eq!(encode("ab<end>"), [id(&file, "ab"), end]);
    assert_eq!(encode("!\x04!<end>"), [id(&file, "!!"), end]);
    // It still parts two words.
    assert_eq!(encode("a\x04b"), [id(&file, "a"), id(&file, "b")]);
    assert_eq!(encode("\x04"), [0; 0]);
    assert_eq!(encode("\u{40000}"), [id(&file, "Ģ"); 3]);

    file["model"]["unk_token"] = "?".into();
    assert_eq!(load(&file, &json!({})).encode("!\x04").unwrap(), [id(&file, "!"), id(&file, "?")]);
}

#[test]
fn the_gpt2_class_overrides_how_the_file_splits_words() {
    let mut file = byte_level(&[], &["Ċ Ċ"]);
    let steps = json!([{ "type": "Digits", "individual_digits": true }, file["pre_tokenizer"]]);
    file["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": steps });
    let encode = |class: &str, model_type: &str| {
        let (config, model) =
            (json!({ "tokenizer_class": class }), json!({ "model_type": model_type }));
        let tokenizer = from_files(&[
            ("tokenizer.json", &file),
            ("tokenizer_config.json", &config),
            ("config.json", &model),
        ]);
        tokenizer.unwrap().encode("\n\n1").unwrap()
    };
    assert_eq!(encode("GPT2Tokenizer", "llama"), [10, 10, 49]);
    assert_eq!(encode("GPT2Tokenizer", "phi3"), [256, 49]);
    assert_eq!(encode("PreTrainedTokenizerFast", "llama"), [256, 49]);
}

#[test]
fn the_llama_class_decides_where_a_space_is_prepended() {
    let mut file = bpe("▁a".chars(), &["▁ a"]);
    for byte in 0..=u8::MAX {
        file["model"]["vocab"][format!("<0x{byte:02X}>")] = (3 + u32::from(byte)).into();
    }
    file["model"]["byte_fallback"] = true.into();
    file["normalizer"] = json!({ "type": "Prepend", "prepend": "▁" });
    let start = add_token(&mut file, "<s>", &["special"]);
    let encode = |key: &str, value: bool| {
        load(&file, &json!({ "tokenizer_class": "LlamaTokenizerFast", key: value }))
            .encode("a<s>a")
            .unwrap()
    };
    assert_eq!(encode("legacy", true), [2, start, 2]);
    assert_eq!(encode("legacy", false), [2, start, 1]);
    assert_eq!(encode("add_prefix_space", false), [1, start, 1]);
}

#[test]
fn padding_and_truncation_in_the_file_are_ignored() {
    let mut file = byte_level(&[], &[]);
    file["truncation"] =
        json!({ "max_length": 2, "direction": "Right", "strategy": "LongestFirst", "stride": 0 });
    assert_eq!(load(&file, &json!({})).encode("abc").unwrap(), [97, 98, 99]);
}

#[test]
fn a_missing_or_broken_template_fails_chats_alone() {
    let without = from_files(&[]).unwrap();
    assert_eq!(without.check_template(), Err(PromptError::NoTemplate));
    let broken = from_files(&[("chat_template.jinja", &"\n{% if %}")]).unwrap();
    let error = broken.check_template().unwrap_err();
    assert!(error.to_string().contains("syntax error") && error.to_string().contains("line 2"));
    assert_eq!(Body::saying("Hi").text(&broken, Vllm), Err(error));
    assert_eq!(Body::completion("a").ids(&broken, Vllm), [97]);
    assert_eq!(Tokenizer::builtin().check_template(), Ok(()));
}

#[test]
fn a_broken_file_is_named_with_its_fault() {
    let mut stray_merge = byte_level(&[], &[]);
    stray_merge["model"]["merges"] = json!(["no such"]);
    let cases: [(_, &dyn ToString, _); 6] = [
        ("tokenizer.json", &"version https://git-lfs.github.com/spec/v1", "line 1"),
        ("tokenizer.json", &"{}", "no `model`"),
        ("tokenizer.json", &json!({ "model": { "type": "WordPiece", "vocab": {} } }), "WordPiece"),
        ("tokenizer.json", &stray_merge, "vocabulary"),
        ("tokenizer_config.json", &"{\n\"a\": 1,}", "line 2"),
        ("tokenizer_config.json", &json!({ "chat_template": [1] }), "`chat_template` must be"),
    ];
    for (name, content, fault) in cases {
        let error = from_files(&[(name, content)]).unwrap_err();
        assert!(error.contains(name) && error.contains(fault), "{error}");
    }
    let empty = folder(&[]);
    let error = |dir| Tokenizer::from_dir(dir).unwrap_err().to_string();
    assert!(error(empty.path()).contains("has no tokenizer.json"));
    assert!(error(&empty.path().join("absent")).contains("cannot read"));
}

#[test]
fn added_tokens_are_numbered_by_id_and_not_by_the_text_of_the_id() {
    let added = json!({ "9": { "content": "<a>" }, "10": { "content": "<b>" } });
    let tokenizer = load(&bpe('a'..='i', &[]), &json!({ "added_tokens_decoder": added }));
    assert_eq!(tokenizer.encode("<a><b>").unwrap(), [9, 10]);
}

#[test]
fn sglang_splits_words_as_the_file_says_whatever_the_class() {
    let mut file = byte_level(&[], &["Ġ Ġ"]);
    let digits = json!({ "type": "Digits", "individual_digits": true });
    file["pre_tokenizer"] =
        json!({ "type": "Sequence", "pretokenizers": [digits, file["pre_tokenizer"]] });
    let tokenizer = load(&file, &json!({ "tokenizer_class": "GPT2Tokenizer" }));
    let body = Body::completion("x  1".repeat(50));
    let ids = |tokens: &[&str]| tokens.iter().map(|token| id(&file, token)).collect::<Vec<_>>();
    for (engine, tokens) in [(Vllm, &["x", "Ġ", "Ġ", "1"][..]), (Sglang, &["x", "ĠĠ", "1"])] {
        // The view comes through the cache, which the two engines share.
        let expected = View::of_tokens(layout(engine, 4), &ids(tokens).repeat(50), Namespace::BASE);
        assert_eq!(body.view(&tokenizer, layout(engine, 4)), expected);
    }
}

#[test]
fn sglang_opens_a_text_with_the_start_token_if_the_config_asks() {
    let mut file = byte_level(&[], &[]);
    let start = add_token(&mut file, "<s>", &["special"]);
    let ids = |class: &str, flag: Value, engine| {
        let config = json!({ "tokenizer_class": class, "bos_token": "<s>", "add_bos_token": flag });
        Body::completion("a").ids(&load(&file, &config), engine)
    };
    assert_eq!(ids("LlamaTokenizerFast", json!(true), Sglang), [start, 97]);
    assert_eq!(ids("LlamaTokenizerFast", json!(null), Sglang), [start, 97]);
    assert_eq!(ids("LlamaTokenizerFast", json!(false), Sglang), [97]);
    assert_eq!(ids("LlamaTokenizerFast", json!(true), Vllm), [97]);
    assert_eq!(ids("Qwen2Tokenizer", json!(true), Sglang), [97]);
}

#[test]
fn a_wordpiece_tokenizer_loads_whether_or_not_it_names_its_kind() {
    let mut file = json!({
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "strip_accents": null, "lowercase": true,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "model": {
            "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
            "vocab": { "[UNK]": 0, "warm": 1, "##lane": 2, "!": 3 },
        },
    });
    assert_eq!(load(&file, &json!({})).encode("Wärmlane! cold").unwrap(), [1, 2, 3, 0]);
    file["model"]["type"] = "WordPiece".into();
    assert_eq!(load(&file, &json!({})).encode("Wärmlane! cold").unwrap(), [1, 2, 3, 0]);
}
