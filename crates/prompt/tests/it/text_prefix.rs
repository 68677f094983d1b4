//! Matching by text.

use serde_json::{Value, json};
use warmlane_core::{Fidelity, Namespace, View};
use warmlane_prompt::{RequestKind, TextPrefix};

use crate::support::{Body, VLLM, prose, shared_blocks};

fn turn(seed: u64) -> Value {
    json!({ "role": if seed.is_multiple_of(2) { "user" } else { "assistant" }, "content": prose(seed, 640) })
}

fn turns(seeds: &[u64]) -> Value {
    seeds.iter().copied().map(turn).collect()
}

fn view(kind: RequestKind, body: Value) -> View {
    Body::new(kind, &body).view(&TextPrefix, VLLM)
}

#[test]
fn conversations_share_hashes_as_far_as_they_share_messages() {
    let routes = [
        (RequestKind::Chat, "messages", "tools"),
        (RequestKind::Messages, "messages", "system"),
        (RequestKind::Responses, "input", "instructions"),
        (RequestKind::Other, "input", "instructions"),
    ];
    for (kind, list, preamble) in routes {
        let of = |seeds: &[u64], opening| {
            view(kind, json!({ list: turns(seeds), preamble: prose(opening, 640) }))
        };
        let short = of(&[0, 1, 2], 9);
        assert_eq!(short.fidelity(), Fidelity::Text);
        assert_eq!(short.hashes().len(), 40);
        assert!((640..680).contains(&short.tokens()));
        assert_eq!(shared_blocks(&short, &of(&[0, 1, 2, 3, 4], 9)), 40);
        assert_eq!(shared_blocks(&short, &of(&[0, 1, 4], 9)), 30);
        assert_eq!(shared_blocks(&short, &of(&[0, 1, 2], 8)), 0);
    }
}

#[test]
fn the_spelling_of_the_json_does_not_matter() {
    let text = prose(1, 300);
    let spelled = |raw: String| Body::saying("").with("messages", raw).view(&TextPrefix, VLLM);
    let plain = spelled(format!(r#"[{{"role":"user","content":"é{text}"}}]"#));
    for other in [
        format!(r#"[ {{ "content": "\u00e9{text}", "name": null, "role": "user" }} ]"#),
        format!(
            r#"[{{"role":"user","content":[{{"type":"text","text":"é{text}","cache_control":{{"ttl":"1h"}}}}]}}]"#
        ),
    ] {
        assert_eq!(spelled(other), plain);
    }
    assert_ne!(spelled(format!(r#"[{{"role":"tool","content":"é{text}"}}]"#)), plain);
}

#[test]
fn a_longer_completion_extends_a_shorter_one() {
    let of = |bytes| Body::completion(&prose(1, 2000)[..bytes]).view(&TextPrefix, VLLM);
    assert_eq!((of(640).tokens(), shared_blocks(&of(640), &of(1000))), (160, 10));
}

#[test]
fn an_image_counts_by_its_identity_and_not_by_its_size() {
    let of = |data: String| {
        let content = json!([{ "type": "image_url", "image_url": { "url": data } }, prose(1, 640)]);
        Body::saying(content).view(&TextPrefix, VLLM)
    };
    let image = of("A".repeat(100_000));
    assert!((1100..1300).contains(&image.tokens()));
    assert_eq!(shared_blocks(&image, &of("A".repeat(100_000))), 10);
    assert_eq!(shared_blocks(&image, &of("B".repeat(100_000))), 0);
}

#[test]
fn text_matches_neither_another_namespace_nor_tokens_with_its_bytes() {
    let text = Body::completion("a".repeat(64));
    let base = text.view(&TextPrefix, VLLM);
    let salted = text.lend(|r| TextPrefix::estimate(r, VLLM, Namespace::new(None, Some("salt"))));
    let tokens = View::of_tokens(VLLM, &[u32::from_le_bytes(*b"aaaa"); 16], Namespace::BASE);
    assert_eq!([&base, &salted, &tokens].map(|other| shared_blocks(&base, other)), [1, 0, 0]);
}

#[test]
fn what_cannot_be_parsed_is_hashed_as_it_is() {
    let raw = format!(r#"[{{"role":"user","content":"\ud800{}"}}]"#, prose(1, 640));
    assert_eq!(Body::saying("").with("messages", raw).view(&TextPrefix, VLLM).hashes().len(), 10);
    assert_eq!(view(RequestKind::Chat, json!({})).tokens(), 0);
}

#[test]
fn the_billing_line_is_left_out_of_any_system_text() {
    let of = |system: String| {
        let messages = json!([{ "role": "system", "content": system }, turn(0)]);
        view(RequestKind::Chat, json!({ "messages": messages }))
    };
    assert_eq!(of("x-anthropic-billing-header: cch=1;\nBe brief.".into()), of("Be brief.".into()));
}
