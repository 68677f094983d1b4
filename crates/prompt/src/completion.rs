//! The `prompt` of a completion: text, token ids, or a batch of either.

use std::fmt;

use serde::Deserializer;
use serde::de::{self, SeqAccess, Visitor};
use serde_json::value::RawValue;
use warmlane_core::EngineKind;

use crate::draft::{BYTES_PER_TOKEN, follows_vllm};
use crate::{PromptError, Request};

const MALFORMED: PromptError =
    PromptError::invalid("prompt", "must be text, token ids, or a batch of either");

/// One prompt.
pub(crate) enum Single {
    Text(String),
    Ids(Vec<u32>),
}

/// A batch goes to one worker, so its first prompt stands for it and the others add only length.
pub(crate) struct Completion {
    pub(crate) first: Single,
    /// The length of the other prompts: counted for ids, estimated for text.
    pub(crate) other_tokens: usize,
}

impl Completion {
    pub(crate) fn parse(raw: Option<&str>) -> Result<Self, PromptError> {
        let raw = raw.ok_or(PromptError::invalid("prompt", "is missing"))?;
        let inside = raw.strip_prefix('[').map(str::trim_ascii_start);
        let parsed = if inside.is_some_and(|inside| inside.starts_with(['"', '['])) {
            serde_json::Deserializer::from_str(raw).deserialize_seq(Batch)
        } else {
            single(raw).map(|first| Self { first, other_tokens: 0 })
        };
        parsed.map_err(|_| MALFORMED)
    }
}

/// Whether the tokenizer's own marks go around a text prompt. Only vLLM lets a request say no.
pub(crate) fn adds_special_tokens(request: &Request<'_>, engine: EngineKind) -> bool {
    !follows_vllm(engine) || request.flag("add_special_tokens").unwrap_or(true)
}

fn single(raw: &str) -> serde_json::Result<Single> {
    if raw.starts_with('"') {
        serde_json::from_str(raw).map(Single::Text)
    } else {
        serde_json::from_str(raw).map(Single::Ids)
    }
}

struct Batch;

impl<'de> Visitor<'de> for Batch {
    type Value = Completion;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a batch of prompts")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut prompts: A) -> Result<Completion, A::Error> {
        let mut next = || match prompts.next_element::<&RawValue>()? {
            Some(raw) => single(raw.get()).map(Some).map_err(de::Error::custom),
            None => Ok::<_, A::Error>(None),
        };
        let first = next()?.ok_or_else(|| de::Error::custom("an empty batch"))?;
        let mut other_tokens = 0;
        while let Some(prompt) = next()? {
            other_tokens += match prompt {
                Single::Text(text) => text.len().div_ceil(BYTES_PER_TOKEN),
                Single::Ids(ids) => ids.len(),
            };
        }
        Ok(Completion { first, other_tokens })
    }
}
