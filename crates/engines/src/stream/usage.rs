//! Token counts, in each API's words: reading them, and correcting them after a remote prefill.

use serde::Deserialize;
use warmlane_host::Usage;

use crate::json::{Edits, Object};

/// The `usage` of any API's reply or event.
#[derive(Deserialize)]
pub(super) struct ReportedUsage {
    // Chats and completions.
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
    // Responses, where `input_tokens` is the whole prompt.
    input_tokens: Option<u32>,
    output_tokens: Option<u32>,
    input_tokens_details: Option<Details>,
    // Messages, where the prompt is the sum of `input_tokens` and these two.
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

impl ReportedUsage {
    pub(super) fn read(&self) -> Usage {
        let cached_apart = [self.cache_read_input_tokens, self.cache_creation_input_tokens];
        let whole =
            |input: u32| cached_apart.into_iter().flatten().fold(input, u32::saturating_add);
        let details = self.prompt_tokens_details.as_ref().or(self.input_tokens_details.as_ref());
        let mut usage = Usage::default();
        // A message that opens before the engine has counted its prompt gives a length of 0.
        usage.prompt_tokens =
            self.prompt_tokens.or(self.input_tokens.map(whole).filter(|&n| n > 0));
        usage.cached_tokens =
            details.and_then(|d| d.cached_tokens).or(self.cache_read_input_tokens);
        usage.output_tokens = self.completion_tokens.or(self.output_tokens);
        usage
    }
}

/// The edits that make a reply or an event report `cached` tokens, where it reports any.
pub(crate) fn credit(reply: &Object<&str>, cached: u32) -> Edits {
    let mut edits = Edits::default();
    if let Some(usage) = reply.object("usage").and_then(|usage| credited_usage(&usage, cached)) {
        edits = edits.set("usage", usage);
    }
    // The events of messages and responses hold their usage one level down.
    for key in ["message", "response"] {
        if let Some(inner) = reply.object(key)
            && let Some(usage) = inner.object("usage").and_then(|u| credited_usage(&u, cached))
        {
            edits = edits.set(key, inner.edited(&Edits::default().set("usage", usage)));
        }
    }
    edits
}

fn credited_usage(usage: &Object<&str>, cached: u32) -> Option<String> {
    for key in ["prompt_tokens_details", "input_tokens_details"] {
        if let Some(details) = usage.object(key) {
            let details =
                details.edited(&Edits::default().set("cached_tokens", cached.to_string()));
            return Some(usage.edited(&Edits::default().set(key, details)));
        }
    }
    // A message's counts must still add up to its prompt.
    const READ: &str = "cache_read_input_tokens";
    let shared = usage.read::<u32>(READ)?.saturating_add(usage.read("input_tokens")?);
    let cached = cached.min(shared);
    let edits = Edits::default().set(READ, cached.to_string());
    Some(usage.edited(&edits.set("input_tokens", (shared - cached).to_string())))
}
