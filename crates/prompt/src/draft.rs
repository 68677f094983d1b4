//! A prompt after rendering and before encoding.

use warmlane_core::EngineKind;

use crate::media::Tail;
use crate::{Request, RequestKind};

/// The usual size of a token of English, for the lengths that cannot be counted.
pub(crate) const BYTES_PER_TOKEN: usize = 4;

/// The text that an engine encodes, and what it does to the tokens afterwards.
#[derive(Default)]
pub(crate) struct Draft {
    pub(crate) text: String,
    /// Whether the tokenizer's own marks, such as a start token, go around the text.
    pub(crate) special_tokens: bool,
    /// Text that is encoded apart, and follows.
    pub(crate) continuation: Option<String>,
    /// What follows from the first medium on. The text's last token may then differ from the
    /// engine's.
    pub(crate) tail: Option<Tail>,
    /// An estimate of the tokens that follow but are not known.
    pub(crate) unknown_tokens: usize,
    /// How many messages a chat has.
    pub(crate) messages: usize,
    /// Whether one of them has changed how the engine treats the others, so none can be left out.
    pub(crate) needs_whole_chat: bool,
}

/// vLLM's `truncate_prompt_tokens`.
#[derive(Clone, Copy)]
pub(crate) struct Truncation {
    keep: usize,
    keep_start: bool,
}

impl Truncation {
    /// What `request` asks for. A length of -1 means the model's own, which few prompts reach.
    pub(crate) fn of(request: &Request<'_>, engine: EngineKind) -> Option<Self> {
        let has_field = matches!(request.kind(), RequestKind::Chat | RequestKind::Completion);
        if !has_field || !follows_vllm(engine) {
            return None;
        }
        let keep = request.raw("truncate_prompt_tokens")?.parse().ok()?;
        Some(Self { keep, keep_start: request.raw("truncation_side") == Some(r#""right""#) })
    }

    pub(crate) fn apply(self, ids: &mut Vec<u32>) {
        if self.keep_start {
            ids.truncate(self.keep);
        } else {
            ids.drain(..ids.len().saturating_sub(self.keep));
        }
    }
}

/// Servers of no known kind are taken for vLLM, whose rules are those of `transformers`.
pub(crate) fn follows_vllm(engine: EngineKind) -> bool {
    !matches!(engine, EngineKind::Sglang | EngineKind::LlamaCpp)
}

pub(crate) fn saturate(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
