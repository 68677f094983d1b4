//! A long chat's known middle is skipped only where that changes nothing.

use fastrand::Rng;
use serde_json::{Value, json};
use warmlane_core::{EngineKind, Layout, Namespace, View};
use warmlane_prompt::{Effort, Tokenize, Tokenizer};

use crate::support::{Body, VLLM, add_start_token, add_token, byte_level, layout, load, with};

/// A template with `before` its loop over the messages, and `within` it.
fn template((before, within): (&str, &str)) -> String {
    let turn = "<|im_start|>{{ m.role }}";
    let end = "{{ m.content }}<|im_end|>{% endfor %}<|im_start|>";
    format!("{before}{{% for m in messages %}}{turn}{within}{end}")
}

const LOCAL: &[(&str, &str)] = &[
    ("", ""),
    ("", "{{ loop.first }}{{ loop.last }}{{ loop.index0 % 2 }}{{ loop.index0 == 1 }}"),
    ("", "{% if loop.previtem %}{{ loop.previtem.content[:9] }}{% endif %}"),
    ("", "{% if not loop.last %}{{ messages[loop.index0 + 1].content[:9] }}{% endif %}"),
    ("", "{{ messages[loop.index0 - 1].content[:9] if loop.index0 > 0 }}"),
    ("{% set messages = messages[1:] %}", "{{ messages[1].content[:9] }}{{ loop.first }}"),
    ("{% if messages and messages | length > 1 %}{{ tools }}{% endif %}", "{{ mood }}"),
    ("{% set ns = namespace(n=0) %}{% set ns.n = 1 %}", "{{ ns.n }}{% set n = 2 %}"),
    ("", "{% for c in m.role %}{{ loop.index }}{% endfor %}"),
    ("", "{% if m.role == 'user' %}{% continue %}{% endif %}"),
];

/// Text that is quick to encode, since tests are not optimized.
fn message(random: &mut Rng, role: &str) -> Value {
    let bytes = if random.u8(..4) == 0 { random.usize(..40) } else { random.usize(1000..2000) };
    json!({ "role": role, "content": format!("{} \"é\"\n{}", random.u32(..), " the".repeat(bytes / 4)) })
}

fn history(random: &mut Rng, messages: usize) -> Vec<Value> {
    (0..messages).map(|at| message(random, ["user", "assistant"][at % 2])).collect()
}

fn chat(messages: &[Value]) -> Body {
    Body::chat(&json!({ "messages": messages }))
}

fn uncached(body: &Body, tokenizer: &Tokenizer, layout: Layout) -> View {
    View::of_tokens(layout, &body.ids(tokenizer, layout.engine()), Namespace::BASE)
}

/// Whether the view of `body` can be had from reading a third of 50 messages. It must then be right.
fn skips(body: &Body, tokenizer: &Tokenizer, layout: Layout) -> bool {
    let view = body.view_within(tokenizer, layout, Effort::default().with_max_size(24_000, 17));
    view.inspect(|view| assert!(*view == uncached(body, tokenizer, layout))).is_ok()
}

/// Whether the third turn of a long chat skips its history.
fn third_turn_skips(tokenizer: &Tokenizer, messages: &[Value], layout: Layout) -> bool {
    let turn = |later: usize| chat(&messages[..messages.len() - 2 * later]);
    turn(2).view(tokenizer, layout);
    assert!(!skips(&turn(1), tokenizer, layout), "a chat that was seen once has a bookmark");
    turn(1).view(tokenizer, layout);
    skips(&turn(0), tokenizer, layout)
}

#[test]
fn a_known_history_is_skipped_under_local_templates_and_no_others() {
    let messages = history(&mut Rng::with_seed(1), 49);
    for &parts in LOCAL {
        assert!(third_turn_skips(&with(&template(parts)), &messages, VLLM), "{parts:?}");
    }
    let numbered = with(&template(("", "{{ loop.index if m.role == 'tool' }}")));
    assert!(!third_turn_skips(&numbered, &messages, VLLM));
    for engine in [EngineKind::Sglang, EngineKind::LlamaCpp] {
        assert!(third_turn_skips(&Tokenizer::builtin(), &messages, layout(engine, 7)));
    }
}

#[test]
fn long_chats_that_differ_near_their_ends_skip_what_they_share() {
    let (tokenizer, mut random) = (Tokenizer::builtin(), Rng::with_seed(7));
    let shared = history(&mut random, 130);
    let mut another = || chat(&[shared.clone(), history(&mut random, 7)].concat());
    for _ in 0..2 {
        another().view(&tokenizer, VLLM);
    }
    assert!(skips(&another(), &tokenizer, VLLM) && skips(&another(), &tokenizer, VLLM));
}

#[test]
fn a_bookmark_serves_only_requests_with_the_same_text_before_it() {
    let mut random = Rng::with_seed(2);
    let mut messages = history(&mut random, 49);
    // What differs below shows only in the gap.
    messages[10]["role"] = "tool".into();
    let tokenizer = with(&template(("", "{{ mood if m.role == 'tool' }}")));
    assert!(third_turn_skips(&tokenizer, &messages, VLLM));
    let changed =
        |at: usize, message| chat(&[&messages[..at], &[message], &messages[at + 1..]].concat());
    assert!(skips(&changed(48, message(&mut random, "assistant")), &tokenizer, VLLM));
    assert!(skips(&chat(&messages).with("max_tokens", 5), &tokenizer, VLLM));
    for other in [
        changed(20, message(&mut random, "user")),
        changed(48, message(&mut random, "developer")),
        chat(&messages).with("chat_template_kwargs", json!({ "mood": "glad" })),
    ] {
        assert!(!skips(&other, &tokenizer, VLLM));
    }
    assert!(!skips(&chat(&messages), &tokenizer, layout(EngineKind::Vllm, 32)));
    let salted = Namespace::new(None, Some("salt"));
    let view = chat(&messages).lend(|request| tokenizer.view(request, VLLM, salted));
    let ids = chat(&messages).ids(&tokenizer, EngineKind::Vllm);
    assert!(view == Ok(View::of_tokens(VLLM, &ids, salted)));
    let other = tokenizer.with_template(template(("", "{{ 1 if m.role == 'tool' }}")));
    assert!(!skips(&chat(&messages), &other, VLLM));
}

#[test]
fn an_opening_that_shows_the_last_message_is_noticed() {
    // Before the first message comes the last.
    let tokenizer = with(&template(("", "{{ messages[loop.index0 - 1].content[:9] }}")));
    let messages = history(&mut Rng::with_seed(3), 49);
    for _ in 0..2 {
        chat(&messages).view(&tokenizer, VLLM);
    }
    assert!(skips(&chat(&messages), &tokenizer, VLLM));
    assert!(!skips(&chat(&[&messages[..], &messages[..1]].concat()), &tokenizer, VLLM));
}

#[test]
fn a_later_message_that_has_sglang_unwrap_the_tools_changes_the_history_too() {
    let within = "{{ tools if m.role == 'system' }}{{ tools[0].name + ':' if m.role == 'tool' }}";
    let (tokenizer, sglang) = (with(&template(("", within))), layout(EngineKind::Sglang, 16));
    let mut random = Rng::with_seed(5);
    let mut messages = history(&mut random, 49);
    messages[10]["role"] = "system".into();
    let tools = json!([{ "type": "function", "function": { "name": "find" } }]);
    let body = chat(&messages).with("tools", &tools);
    for _ in 0..2 {
        body.view(&tokenizer, sglang);
    }
    assert!(skips(&body, &tokenizer, sglang));
    messages.push(message(&mut random, "tool"));
    assert!(!skips(&chat(&messages).with("tools", &tools), &tokenizer, sglang));
}

#[test]
fn an_image_after_the_bookmark_changes_nothing_before_it() {
    let mut messages = history(&mut Rng::with_seed(4), 49);
    let tokenizer = Tokenizer::builtin();
    assert!(third_turn_skips(&tokenizer, &messages, VLLM));
    let image = json!({ "type": "image_url", "image_url": { "url": "data:,1" } });
    messages.push(json!({ "role": "user", "content": [image] }));
    let effort = Effort::default().with_max_size(24_000, 24);
    let expected = chat(&messages).view(&Tokenizer::builtin(), VLLM);
    assert!(chat(&messages).view_within(&tokenizer, VLLM, effort) == Ok(expected));
}

#[test]
fn chats_that_grow_and_branch_have_the_views_of_their_whole_texts() {
    let mut file = byte_level(&[], &["Ġ t", "h e", "Ġt he"]);
    add_start_token(&mut file);
    add_token(&mut file, "<|im_start|>", &["special", "lstrip"]);
    add_token(&mut file, "<|im_end|>", &["special", "rstrip"]);
    let mut skipped = 0;
    for (seed, &parts) in (0..).zip(LOCAL) {
        let tokenizer = load(&file, &json!({ "chat_template": template(parts) }));
        let mut random = Rng::with_seed(seed);
        let engine =
            [EngineKind::Vllm, EngineKind::Sglang, EngineKind::LlamaCpp][seed as usize % 3];
        let layout = layout(engine, random.choice([1, 16, 200]).unwrap());
        let (mut messages, special) = (history(&mut random, 24), random.bool());
        for _ in 0..14 {
            messages.truncate(messages.len() - random.choice([0, 0, 0, 1, 4]).unwrap());
            for _ in 0..random.usize(..7) {
                let role = random.choice(["user", "assistant", "tool", "system"]).unwrap();
                messages.push(message(&mut random, role));
            }
            let body = chat(&messages).with("add_special_tokens", special);
            if messages.len() > 17 && skips(&body, &tokenizer, layout) {
                skipped += 1;
            } else {
                assert!(body.view(&tokenizer, layout) == uncached(&body, &tokenizer, layout));
            }
        }
    }
    assert!(skipped > 40, "only {skipped} turns used a bookmark");
}
