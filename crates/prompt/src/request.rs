//! A request, borrowed from the client's bytes.

use std::fmt;

use minijinja::Value;

use crate::{PromptError, json};

/// Which API a request came through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RequestKind {
    /// `/v1/chat/completions`.
    Chat,
    /// `/v1/completions`.
    Completion,
    /// Responses, messages and embeddings, which are matched by their text.
    Other,
}

/// The top-level fields of a request's body.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    kind: RequestKind,
    fields: &'a [(&'a str, &'a str)],
}

impl<'a> Request<'a> {
    /// A request whose `fields` are keys with their raw JSON text. Of equal keys the last counts.
    pub const fn new(kind: RequestKind, fields: &'a [(&'a str, &'a str)]) -> Self {
        Self { kind, fields }
    }

    /// The API that it came through.
    pub const fn kind(&self) -> RequestKind {
        self.kind
    }

    /// A field's JSON text, unless it is absent or null.
    pub(crate) fn raw(&self, key: &str) -> Option<&'a str> {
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

    /// The size of all its values.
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
