//! Matching prompts by their text, for when the engine's tokens cannot be known.

use minijinja::Value;
use minijinja::value::ValueKind;
use warmlane_core::{ContentHash, Fidelity, Layout, Namespace, View};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::completion::{Completion, Single};
use crate::draft::{BYTES_PER_TOKEN, saturate};
use crate::input::after_billing_line;
use crate::media::TOKENS_PER_MEDIUM;
use crate::viewer::view_of_ids;
use crate::{PromptError, Request, RequestKind, Tokenize, json};

/// The fields that make a prompt, in the order in which templates usually render them.
const FIELDS: [&str; 6] = ["tools", "instructions", "system", "messages", "input", "prompt"];

/// Keeps the hash of some text from being that of tokens with the same bytes.
const TEXT_SEED: u64 = u64::from_le_bytes(*b"textonly");

/// A [`Tokenize`] without a tokenizer, which never fails.
///
/// Token-id prompts are exact. Any other is hashed as text, at four bytes a token, so that two
/// conversations share hashes as far as they share messages, however their JSON is spelled. Claude
/// Code's billing line, which changes on every request, is left out.
#[derive(Clone, Copy, Debug, Default)]
pub struct TextPrefix;

impl TextPrefix {
    /// The view of `request`.
    pub fn estimate(request: &Request<'_>, layout: Layout, namespace: Namespace) -> View {
        if let Some(ids) = request.input_ids(layout.engine()) {
            return View::of_tokens(layout, &ids, namespace);
        }
        let mut transcript = Transcript::default();
        let plain = match request.kind() {
            RequestKind::Completion => request.raw("prompt"),
            RequestKind::Other if request.raw("instructions").is_none() => {
                request.raw("input").filter(|input| input.starts_with('['))
            }
            _ => None,
        };
        match Completion::parse(plain) {
            Ok(Completion { first: Single::Ids(ids), other_tokens }) => {
                return view_of_ids(&ids, other_tokens, layout, namespace);
            }
            Ok(Completion { first: Single::Text(text), other_tokens }) => {
                transcript = Transcript { text: text.into_bytes(), other_tokens };
            }
            Err(_) => {
                for raw in FIELDS.iter().filter_map(|key| request.raw(key)) {
                    transcript.add_field(raw);
                }
            }
        }
        transcript.view(layout, namespace)
    }
}

impl Tokenize for TextPrefix {
    fn view(
        &self,
        request: &Request<'_>,
        layout: Layout,
        namespace: Namespace,
    ) -> Result<View, PromptError> {
        Ok(Self::estimate(request, layout, namespace))
    }
}

/// What a request says, without the JSON around it.
#[derive(Default)]
struct Transcript {
    text: Vec<u8>,
    other_tokens: usize,
}

impl Transcript {
    fn add_field(&mut self, raw: &str) {
        self.text.reserve(raw.len());
        match json::parse(raw) {
            Ok(value) => self.add(&value),
            Err(_) => self.add_line(raw),
        }
    }

    fn add_line(&mut self, line: &str) {
        self.text.extend_from_slice(line.as_bytes());
        self.text.push(b'\n');
    }

    fn add(&mut self, value: &Value) {
        match value.kind() {
            ValueKind::String => {
                let text = value.as_str().unwrap_or_default();
                match after_billing_line(text) {
                    Some("") => {}
                    rest => self.add_line(rest.unwrap_or(text)),
                }
            }
            ValueKind::Seq => json::items(value).for_each(|item| self.add(&item)),
            ValueKind::Map if is_medium(value) => {
                self.add_line(&format!("{:x}", digest(value, 0)));
                self.other_tokens += TOKENS_PER_MEDIUM;
            }
            ValueKind::Map => self.add_members(value),
            _ => self.add_line(&value.to_string()),
        }
    }

    fn add_members(&mut self, object: &Value) {
        let mut members: Vec<_> =
            json::members(object).filter(|(_, value)| !value.is_none()).collect();
        // The role leads, as it does in a template.
        let rank = |key: &Value| key.as_str() != Some("role");
        members.sort_by(|(a, _), (b, _)| (rank(a), a.as_str()).cmp(&(rank(b), b.as_str())));
        for (key, value) in members {
            match key.as_str().unwrap_or_default() {
                // Clients move cache marks from turn to turn, and wrap text in a part to carry one.
                "cache_control" | "type" => {}
                "role" | "content" | "text" => self.add(&value),
                key => {
                    self.add_line(key);
                    self.add(&value);
                }
            }
        }
    }

    fn view(&self, layout: Layout, namespace: Namespace) -> View {
        let block_bytes = (layout.block_size().get() as usize).saturating_mul(BYTES_PER_TOKEN);
        let mut parent = namespace.root();
        let hashes = self.text.chunks_exact(block_bytes).map(|block| {
            parent = parent.child(ContentHash::from_bits(xxh3_64_with_seed(block, TEXT_SEED)));
            parent
        });
        let tokens = self.text.len().div_ceil(BYTES_PER_TOKEN) + self.other_tokens;
        View::new(layout, saturate(tokens), hashes.collect::<std::sync::Arc<_>>(), Fidelity::Text)
    }
}

/// A hash of what `value` says, however its JSON is spelled.
pub(crate) fn digest(value: &Value, seed: u64) -> u64 {
    let mut transcript = Transcript::default();
    match value.kind() {
        ValueKind::Map => transcript.add_members(value),
        _ => transcript.add(value),
    }
    xxh3_64_with_seed(&transcript.text, seed)
}

fn is_medium(part: &Value) -> bool {
    let kind = json::member(part, "type");
    kind.as_ref().and_then(Value::as_str).is_some_and(|kind| {
        ["image", "audio", "video", "file", "document"].iter().any(|medium| kind.contains(medium))
    })
}
