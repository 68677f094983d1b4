//! A request, borrowed from the client's bytes.

use std::fmt;

use minijinja::Value;
use warmlane_core::EngineKind;

use crate::{EngineSettings, PromptError, json};

/// Every field that is read to make a prompt. Others may change while the prompt stays the same.
pub(crate) const PROMPT_FIELDS: &[&str] = &[
    "add_generation_prompt",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "input",
    "input_ids",
    "instructions",
    "max_dynamic_patch",
    "media_io_kwargs",
    "messages",
    "min_dynamic_patch",
    "mm_processor_kwargs",
    "model",
    "output_config",
    "prompt",
    "reasoning",
    "reasoning_effort",
    "session_id",
    "system",
    "thinking",
    "tool_choice",
    "tools",
    "truncate_prompt_tokens",
    "truncation_side",
];

/// Which API a request came through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RequestKind {
    /// `/v1/chat/completions`.
    Chat,
    /// `/v1/completions`.
    Completion,
    /// Embeddings and any other route, which are matched by their text.
    Other,
    /// `/v1/messages`. A `system` block that opens with `x-anthropic-billing-header` is left out
    /// for every engine, so whoever forwards the request to SGLang must remove that block.
    Messages,
    /// `/v1/responses`. The history behind a `previous_response_id` is not part of the prompt here.
    /// As with messages, a billing line that opens `instructions` must be removed for SGLang.
    Responses,
}

/// The top-level fields of a request's body.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    kind: RequestKind,
    fields: &'a [(&'a str, &'a str)],
    settings: &'a EngineSettings,
    context_length: u32,
}

impl<'a> Request<'a> {
    /// A request whose `fields` are keys with their raw JSON text. Of equal keys the last counts.
    pub const fn new(kind: RequestKind, fields: &'a [(&'a str, &'a str)]) -> Self {
        Self { kind, fields, settings: EngineSettings::DEFAULT, context_length: u32::MAX }
    }

    /// The same request, as an engine with `settings` will render it.
    #[must_use]
    pub const fn with_settings(mut self, settings: &'a EngineSettings) -> Self {
        self.settings = settings;
        self
    }

    /// The same request, for a model whose context holds `tokens`. A [`Tokenizer`](crate::Tokenizer)
    /// stops once it knows that the prompt is longer, and gives a view of that length without hashes.
    #[must_use]
    pub const fn with_context_length(mut self, tokens: u32) -> Self {
        self.context_length = tokens;
        self
    }

    /// Does `work` on the same request, but with the JSON text of other `messages`.
    pub(crate) fn with_messages<T>(
        &self,
        messages: &str,
        work: impl FnOnce(&Request<'_>) -> T,
    ) -> T {
        let others = self.fields.iter().copied().filter(|(key, _)| *key != "messages");
        let fields = Vec::from_iter(others.chain([("messages", messages)]));
        work(&Request { fields: &fields, ..*self })
    }

    pub(crate) const fn context_length(&self) -> usize {
        self.context_length as usize
    }

    pub(crate) const fn settings(&self) -> &'a EngineSettings {
        self.settings
    }

    /// The token ids that SGLang takes in place of a chat's messages.
    pub(crate) fn input_ids(&self, engine: EngineKind) -> Option<Vec<u32>> {
        if (self.kind, engine) != (RequestKind::Chat, EngineKind::Sglang) {
            return None;
        }
        serde_json::from_str(self.raw("input_ids")?).ok()
    }

    /// The API that the request came through.
    pub const fn kind(&self) -> RequestKind {
        self.kind
    }

    /// A field's JSON text, unless it is absent or null.
    pub(crate) fn raw(&self, key: &str) -> Option<&'a str> {
        debug_assert!(PROMPT_FIELDS.contains(&key), "`{key}` is missing from PROMPT_FIELDS");
        let (_, raw) = self.fields.iter().rfind(|(name, _)| *name == key)?;
        Some(raw.trim_ascii()).filter(|raw| *raw != "null")
    }

    pub(crate) fn value(&self, key: &'static str) -> Result<Option<Value>, PromptError> {
        let parse = |raw| json::parse(raw).map_err(|problem| PromptError::invalid(key, problem));
        self.raw(key).map(parse).transpose()
    }

    /// A boolean field, in the spellings that the engines' validation accepts.
    pub(crate) fn flag(&self, key: &str) -> Option<bool> {
        let raw = self.raw(key)?.trim_matches('"');
        let among = |words: [&str; 6]| words.iter().any(|word| raw.eq_ignore_ascii_case(word));
        if among(["true", "1", "yes", "on", "t", "y"]) {
            Some(true)
        } else {
            among(["false", "0", "no", "off", "f", "n"]).then_some(false)
        }
    }

    /// The size of all the request's values.
    pub(crate) fn bytes(&self) -> usize {
        self.fields.iter().map(|(_, raw)| raw.len()).sum()
    }
}

/// Leaves the fields out, so that no prompt reaches a log.
impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("kind", &self.kind).finish_non_exhaustive()
    }
}
