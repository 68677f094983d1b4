//! Conversations with images, audio or video.

use serde_json::{Value, json};
use warmlane_core::EngineKind::{LlamaCpp, Sglang, Vllm};
use warmlane_core::{Fidelity, View};
use warmlane_prompt::{PromptError, RequestKind, Tokenizer, tokenize_body};

use crate::support::{Body, CHATML, VLLM, layout, prose, shared_blocks, with};

const PARTS: &str = "{% for message in messages %}<|im_start|>\
    {% if message.content is string %}{{ message.content }}{% else %}\
    {% for part in message.content %}{{ part.text or '<picture>' }}{% endfor %}{% endif %}{% endfor %}";

const KINDS: [RequestKind; 3] = [RequestKind::Chat, RequestKind::Messages, RequestKind::Responses];

fn image(kind: RequestKind, data: &str) -> Value {
    match kind {
        RequestKind::Messages => {
            json!({ "type": "image", "source": { "type": "base64", "data": data } })
        }
        RequestKind::Responses => json!({ "type": "input_image", "image_url": data }),
        _ => json!({ "type": "image_url", "image_url": { "url": data } }),
    }
}

fn text(seed: u64) -> Value {
    json!({ "type": "text", "text": prose(seed, 600) })
}

/// A conversation whose first message has `middle` between two texts, and then `later` messages.
fn conversation(kind: RequestKind, middle: Value, later: &[Value]) -> Body {
    let mut messages = vec![json!({ "role": "user", "content": [text(1), middle, text(2)] })];
    messages.extend(later.iter().map(|part| json!({ "role": "user", "content": [part] })));
    let field = if kind == RequestKind::Responses { "input" } else { "messages" };
    Body::new(kind, &json!({ field: messages }))
}

fn chat(middle: Value) -> Body {
    conversation(RequestKind::Chat, middle, &[])
}

#[test]
fn a_prompt_is_exact_up_to_its_first_image() {
    let tokenizer = with(PARTS);
    for (kind, engine) in KINDS.into_iter().flat_map(|k| [(k, Vllm), (k, Sglang), (k, LlamaCpp)]) {
        let body = conversation(kind, image(kind, "A"), &[]);
        let known = body.text(&tokenizer, engine).unwrap();
        assert_eq!(known.trim_end(), format!("<|im_start|>{}", prose(1, 600)).trim_end());

        let view = body.view(&tokenizer, layout(engine, 1));
        let words = conversation(kind, text(3), &[]).view(&tokenizer, layout(engine, 1));
        assert_eq!(view.fidelity(), Fidelity::Mixed);
        assert_eq!(view.exact_hashes().len(), body.ids(&tokenizer, engine).len());
        assert!(words.hashes().starts_with(view.exact_hashes()));
        assert!((1024 + 250..1024 + 400).contains(&view.tokens()), "{}", view.tokens());
    }

    // For a template of strings, vLLM puts the image before the message's text.
    let body = chat(image(RequestKind::Chat, "A"));
    assert!(body.text(&with(CHATML), Vllm).unwrap().ends_with("<|im_start|>user\n"));
}

#[test]
fn a_follow_up_shares_the_earlier_turn_and_another_image_does_not() {
    let (cached, uncached) = (with(PARTS), with(PARTS).with_cache_bytes(0));
    for (kind, engine) in KINDS.into_iter().flat_map(|k| [(k, Vllm), (k, Sglang), (k, LlamaCpp)]) {
        let view = |data, later: &[Value]| {
            let body = conversation(kind, image(kind, data), later);
            let view = body.view(&cached, layout(engine, 16));
            assert_eq!(view, body.view(&uncached, layout(engine, 16)));
            view
        };
        let (first, second) = (view("A", &[]), view("A", &[image(kind, "B")]));
        assert_eq!(first.hashes().len(), first.tokens() as usize / 16);
        assert_eq!(shared_blocks(&first, &second), first.hashes().len());
        let third = view("A", &[image(kind, "B"), text(4)]);
        assert_eq!(shared_blocks(&second, &third), second.hashes().len());
        assert!(shared_blocks(&first, &view("B", &[])) <= first.exact_hashes().len() + 1);
    }
}

#[test]
fn a_medium_is_known_by_all_that_changes_its_tokens() {
    let tokenizer = with(PARTS);
    let url = |url| json!({ "type": "image_url", "image_url": url });
    let plain = || chat(url(json!({ "url": "A" })));
    let bodies = [
        plain(),
        plain().with("mm_processor_kwargs", json!({ "max_pixels": 9 })),
        chat(url(json!({ "url": "A", "detail": "low" }))),
        chat(json!({ "type": "image_url", "image_url": { "url": "A" }, "uuid": "1" })),
        chat(json!({ "type": "video_url", "video_url": { "url": "A" } })),
        chat(json!({ "type": "input_audio", "input_audio": { "data": "A", "format": "wav" } })),
    ];
    let views: Vec<View> = bodies.iter().map(|body| body.view(&tokenizer, VLLM)).collect();
    for (place, view) in views.iter().enumerate() {
        assert!(!views[..place].contains(view), "{place}");
    }
    let by_uuid_alone = chat(json!({ "type": "image_url", "image_url": null, "uuid": "1" }));
    assert_eq!(by_uuid_alone.view(&tokenizer, VLLM), views[3]);
}

#[test]
fn sglang_shares_nothing_between_sessions_with_other_images() {
    let view = |data| {
        let body = chat(image(RequestKind::Chat, data)).with("session_id", json!("s"));
        body.view(&with(PARTS), layout(Sglang, 16))
    };
    assert_eq!(view("A"), view("A"));
    assert_eq!((view("A").exact_hashes().len(), shared_blocks(&view("A"), &view("B"))), (0, 0));
}

#[test]
fn countless_images_make_a_bounded_view() {
    let view =
        Body::saying(vec![image(RequestKind::Chat, "A"); 3000]).view(&Tokenizer::builtin(), VLLM);
    assert!((1 << 20..1_100_000).contains(&view.tokens()), "{}", view.tokens());
}

#[test]
fn no_engine_is_asked_to_tokenize_media() {
    for (kind, engine) in KINDS.into_iter().flat_map(|kind| [(kind, Vllm), (kind, Sglang)]) {
        let body = conversation(kind, image(kind, "A"), &[]);
        assert_eq!(body.lend(|request| tokenize_body(request, engine)), Err(PromptError::Media));
    }
}
