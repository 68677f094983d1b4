//! Finds the images, sounds and videos in a request, and gives them tokens.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use warmlane_core::{ContentHash, EngineKind};

use super::sequence::{MediaSpan, Prompt};

/// The tokens of each medium. In a real engine their number depends on the medium's size.
const MEDIUM_TOKENS: usize = 256;
/// The one id that fills a medium's span on vLLM.
const PLACEHOLDER_ID: u32 = 999_999;
/// SGLang fills the span with an id of at least this, which it derives from the medium's hash.
const FIRST_SGLANG_ID: u32 = 1_000_000;
/// The deepest medium is in a tool's result, which is a part of a message.
const MAX_DEPTH: usize = 3;

/// The text that stands for a medium while the prompt is rendered.
pub(super) const MARK: &str = "SIMMEDIUM3f9a61c2";

/// Replaces each medium in the JSON list `messages` with a text part that holds [`MARK`], and
/// appends its identifier to `identifiers`.
pub(super) fn replace_with_marks(messages: &str, identifiers: &mut Vec<String>) -> String {
    let mut parts = Vec::new();
    find(messages, MAX_DEPTH, &mut parts);
    let (mut marked, mut copied) = (String::new(), 0);
    for part in parts {
        // Each part is a slice of `messages`, so its address gives its place.
        let start = part.as_ptr().addr() - messages.as_ptr().addr();
        let value: Value = serde_json::from_str(part).unwrap_or_default();
        let is_input = value["type"].as_str().is_some_and(|kind| kind.starts_with("input_"));
        let kind = if is_input { "input_text" } else { "text" };
        marked += &messages[copied..start];
        marked += &json!({ "type": kind, "text": MARK }).to_string();
        copied = start + part.len();
        identifiers.push(identifier(value));
    }
    marked + &messages[copied..]
}

fn find<'a>(list: &'a str, depth: usize, parts: &mut Vec<&'a str>) {
    for item in serde_json::from_str::<Vec<&RawValue>>(list).unwrap_or_default() {
        let members: BTreeMap<String, &RawValue> =
            serde_json::from_str(item.get()).unwrap_or_default();
        let is_medium = |name: &str| ["image", "audio", "video"].iter().any(|m| name.contains(m));
        // vLLM lets a part go without a type, as in `{"image_url": …}`.
        let holds_medium = match members.get("type") {
            Some(kind) => is_medium(kind.get()),
            None => !members.contains_key("role") && members.keys().any(|key| is_medium(key)),
        };
        if holds_medium {
            parts.push(item.get());
        } else if depth > 1
            && let Some(inner) = members.get("content").or(members.get("output"))
        {
            find(inner.get(), depth - 1, parts);
        }
    }
}

/// As in vLLM, a part's `uuid` is trusted, and otherwise the medium itself is hashed.
fn identifier(mut part: Value) -> String {
    if let Some(uuid) = part["uuid"].as_str() {
        return uuid.to_owned();
    }
    if let Some(members) = part.as_object_mut() {
        // Clients move this hint to the newest part on each turn.
        members.retain(|key, _| key != "cache_control");
    }
    format!("{:016x}", hash(&part.to_string()))
}

fn hash(text: &str) -> u64 {
    ContentHash::from_bits(0).keyed(text.as_bytes()).to_bits()
}

/// Appends the tokens of one medium to `prompt`.
pub(super) fn append(prompt: &mut Prompt, identifier: String, engine: EngineKind) {
    let tokens = prompt.tokens.len()..prompt.tokens.len() + MEDIUM_TOKENS;
    if engine == EngineKind::Sglang {
        prompt.tokens.resize(tokens.end, FIRST_SGLANG_ID + (hash(&identifier) >> 34) as u32);
    } else {
        prompt.tokens.resize(tokens.end, PLACEHOLDER_ID);
        prompt.media.push(MediaSpan { identifier, tokens });
    }
}
