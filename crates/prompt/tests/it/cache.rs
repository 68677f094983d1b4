//! The view that comes through the cache is always that of encoding the whole text at once.

use fastrand::Rng;
use serde_json::{Value, json};
use warmlane_core::{EngineKind, Namespace, View};
use warmlane_prompt::{Effort, PromptError, Tokenize, Tokenizer, Unfinished};

use crate::support::{
    Body, VLLM, add_start_token, add_token, bpe, byte_level, layout, load, prose,
};

const TEMPLATE: &str = "{% for m in messages %}<t>{{ m.content }}{{ m.name }}{% endfor %}<t>";

/// Whatever may behave differently at the edge of a piece: whitespace, marks that combine, added
/// tokens whole and in part, and a byte that one vocabulary lacks.
const FRAGMENTS: [&str; 23] = [
    "a", "b", "ab", "abab", " ", "  ", "\n", "\u{301}", "e", "é", "A", "_", "▁", "\x04", "<t>",
    "<t", "t>", "<t><t>", "<l>", "<r>", "<n>", "word", " wordAa",
];

fn tokenizers() -> Vec<(&'static str, Value)> {
    let bytes = || byte_level(&[], &["a b", "Ġ a", "Ġ Ġ", "ab ab"]);
    let pieces = || bpe("▁abeAé\n<>_tlrnwod\u{301}".chars(), &["a b", "▁ a", "▁ ▁", "▁ ab"]);
    let with = |mut file: Value, key: &str, value| {
        file[key] = value;
        file
    };
    let metaspace =
        |scheme| json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme });
    let sequence = |normalizers| json!({ "type": "Sequence", "normalizers": normalizers });
    let prepend = json!([
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ]);
    let strip = json!([{ "type": "Strip", "strip_left": true, "strip_right": true }, { "type": "Lowercase" }]);
    let mut files = vec![
        ("byte level", bytes()),
        ("a missing byte", byte_level(&[4], &["a b", "< <", "_ _"])),
        ("composing", with(bytes(), "normalizer", json!({ "type": "NFC" }))),
        ("stripping", with(bytes(), "normalizer", sequence(strip))),
        ("prepending", with(pieces(), "normalizer", sequence(prepend))),
        ("a space first", with(pieces(), "pre_tokenizer", metaspace("first"))),
        ("a space always", with(pieces(), "pre_tokenizer", metaspace("always"))),
        ("whole words", bytes()),
    ];
    for (name, file) in &mut files {
        add_start_token(file);
        add_token(file, "<t>", &["special"]);
        add_token(file, "<t><t>", &["special"]);
        add_token(file, "<l>", &["lstrip"]);
        add_token(file, "<r>", &["rstrip"]);
        add_token(file, "<n>", &["normalized"]);
        add_token(file, "\n\n", &[]);
        add_token(file, "word", if *name == "whole words" { &["single_word"] } else { &[] });
        add_token(file, "Aa", &[]);
    }
    files
}

fn message(random: &mut Rng) -> Value {
    let length = random.usize(..120);
    let content: String = (0..length).map(|_| random.choice(FRAGMENTS).unwrap()).collect();
    json!({ "role": random.choice(["user", "assistant"]), "content": content })
}

#[test]
fn cached_views_equal_uncached_encoding() {
    for (seed, (name, file)) in (0..).zip(tokenizers()) {
        // The small cache evicts all the time.
        for cache_bytes in [6_000, 1 << 20] {
            let config = json!({ "chat_template": TEMPLATE });
            let tokenizer = load(&file, &config).with_cache_bytes(cache_bytes);
            let mut random = Rng::with_seed(seed);
            let mut messages = Vec::new();
            for _ in 0..40 {
                messages.truncate(random.usize(..24));
                messages.push(message(&mut random));
                let body = Body::chat(&json!({
                    "messages": messages,
                    "add_special_tokens": random.bool(),
                    "continue_final_message": random.u8(..4) == 0,
                }));
                let engine = random.choice([EngineKind::Vllm, EngineKind::Sglang]).unwrap();
                let layout = layout(engine, random.choice([1, 16, 200]).unwrap());
                let namespace = Namespace::new(None, random.choice([None, Some("salt")]).unwrap());
                let expected = View::of_tokens(layout, &body.ids(&tokenizer, engine), namespace);
                for _ in 0..2 {
                    let view = body.lend(|request| tokenizer.view(request, layout, namespace));
                    assert!(view.as_ref() == Ok(&expected), "{name}: {messages:?}");
                }
            }
        }
    }
}

#[test]
fn threads_share_one_cache() {
    let tokenizer = Tokenizer::builtin().with_cache_bytes(8_000);
    let turn = |seed| json!({ "role": "user", "content": prose(seed, 300) });
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for turns in 1..30 {
                    let body =
                        Body::chat(&json!({ "messages": Vec::from_iter((0..turns).map(turn)) }));
                    let ids = body.ids(&tokenizer, EngineKind::Vllm);
                    assert_eq!(
                        body.view(&tokenizer, VLLM),
                        View::of_tokens(VLLM, &ids, Namespace::BASE)
                    );
                }
            });
        }
    });
}

#[test]
fn a_block_longer_than_any_prompt_has_no_hashes() {
    let (tokenizer, body) = (Tokenizer::builtin(), Body::saying(prose(1, 50_000)));
    let view = body.view(&tokenizer, layout(EngineKind::Vllm, u32::MAX));
    assert!(view.hashes().is_empty());
    assert_eq!(view.tokens() as usize, body.ids(&tokenizer, EngineKind::Vllm).len());
}

fn conversation(turns: std::ops::Range<u64>, bytes: usize) -> Body {
    let turn = |seed| json!({ "role": "user", "content": prose(seed, bytes) });
    Body::chat(&json!({ "messages": Vec::from_iter(turns.map(turn)) }))
}

#[test]
fn several_threads_give_the_view_that_one_does_at_any_context_length() {
    let (alone, together) = (Tokenizer::builtin().with_cache_bytes(0), Tokenizer::builtin());
    for (turns, context) in [(0..20, u32::MAX), (0..45, u32::MAX), (5..45, 15_000), (9..45, 100)] {
        conversation(turns, 2000).lend(|request| {
            let request = request.with_context_length(context);
            let (effort, unfinished) =
                (Effort::default().with_threads(3), &mut Unfinished::default());
            let expected = alone.view(&request, VLLM, Namespace::BASE);
            let view = together.view_within(&request, VLLM, Namespace::BASE, effort, unfinished);
            assert!(view == expected, "{context}");
        });
    }
}

#[test]
fn a_limit_on_effort_counts_only_the_text_that_the_cache_lacks() {
    let (tokenizer, effort) = (Tokenizer::builtin(), Effort::default().with_max_new_bytes(5000));
    let briefly = |body: &Body| body.view_within(&tokenizer, VLLM, effort);
    let (history, longer) = (conversation(0..10, 2000), conversation(0..11, 2000));
    assert_eq!(briefly(&history), Err(PromptError::NeedsMoreEffort));
    history.view(&tokenizer, VLLM);
    assert_eq!(briefly(&longer), Ok(longer.view(&Tokenizer::builtin(), VLLM)));
    assert_eq!(briefly(&conversation(0..15, 2000)), Err(PromptError::NeedsMoreEffort));
    let uncached = longer.with("truncate_prompt_tokens", 10);
    assert_eq!(briefly(&uncached), Err(PromptError::NeedsMoreEffort));
}

#[test]
fn a_second_try_goes_on_from_the_text_of_the_first() {
    let (tokenizer, body) = (Tokenizer::builtin(), conversation(0..10, 2000));
    let encodes_little = Effort::default().with_max_new_bytes(5000);
    let reads_nothing = Effort::default().with_max_size(0, 0);
    let unfinished = &mut Unfinished::default();
    let mut view = |tokenizer: &Tokenizer, layout, effort| {
        body.lend(|it| tokenizer.view_within(it, layout, Namespace::BASE, effort, unfinished))
    };
    let too_much = Err(PromptError::NeedsMoreEffort);
    assert_eq!(view(&tokenizer, VLLM, encodes_little), too_much);
    // That text is of no use for another view, or to another tokenizer.
    assert_eq!(view(&tokenizer, layout(EngineKind::Sglang, 16), reads_nothing), too_much);
    assert_eq!(view(&Tokenizer::builtin(), VLLM, reads_nothing), too_much);
    assert_eq!(view(&tokenizer, VLLM, reads_nothing), Ok(body.view(&Tokenizer::builtin(), VLLM)));
}
