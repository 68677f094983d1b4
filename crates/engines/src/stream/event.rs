//! What one event, or one whole reply, says about its request's progress.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use warmlane_host::Usage;

use super::edits::{CacheFigure, ReplyEdits};
use super::usage::ReportedUsage;

const FAILED: &str = "response.failed";
const ABORT: &str = r#""abort""#;
/// What is said of a reply that its engine gave up on.
pub(crate) const ABORTED: &str = "the engine aborted the request";

/// The few fields that matter, of any engine's event or reply.
#[derive(Deserialize)]
pub(crate) struct Payload<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<ReportedUsage>,
    /// llama.cpp's counts.
    timings: Option<Timings>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
    /// This is `"error"` in SGLang's flat errors.
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    /// The kind of an event of the responses and messages routes.
    #[serde(borrow, rename = "type")]
    kind: Option<&'a RawValue>,
    /// The message that `message_start` opens, or the text of a flat error.
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    /// The response that one of its lifecycle events is about.
    #[serde(borrow)]
    response: Option<&'a RawValue>,
    /// The output in an event of the responses and messages routes.
    #[serde(borrow)]
    delta: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Choice<'a> {
    index: Option<u32>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    #[serde(borrow)]
    finish_reason: Option<&'a RawValue>,
    /// A completion's output.
    #[serde(borrow)]
    text: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Delta<'a> {
    role: Option<IgnoredAny>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    reasoning: Option<&'a RawValue>,
    #[serde(borrow)]
    reasoning_content: Option<&'a RawValue>,
    #[serde(borrow)]
    tool_calls: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Timings {
    cache_n: Option<i64>,
    predicted_n: Option<i64>,
}

/// The message or response inside an event.
#[derive(Deserialize)]
struct Inner<'a> {
    usage: Option<ReportedUsage>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

impl Choice<'_> {
    pub(super) fn index(&self) -> u32 {
        self.index.unwrap_or(0)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.finish_reason.is_some()
    }

    /// Empty content without a role is output: the end-of-text token, or part of a character.
    fn is_role_alone(&self) -> bool {
        let is_empty =
            |json: Option<&RawValue>| json.is_none_or(|j| matches!(j.get(), "\"\"" | "[]"));
        self.finish_reason.is_none()
            && self.delta.as_ref().is_some_and(|delta| {
                let parts =
                    [delta.content, delta.reasoning, delta.reasoning_content, delta.tool_calls];
                delta.role.is_some() && parts.into_iter().all(is_empty)
            })
    }
}

impl<'a> Payload<'a> {
    pub(crate) fn parse(data: &'a [u8]) -> Option<Self> {
        serde_json::from_str(str::from_utf8(data).ok()?).ok()
    }

    /// Whether `data` is all there, rather than cut short.
    pub(crate) fn is_whole(data: &[u8]) -> bool {
        data.trim_ascii() == b"[DONE]" || serde_json::from_slice::<IgnoredAny>(data).is_ok()
    }

    pub(crate) fn is_error(&self) -> bool {
        let says_error = self.object.is_some_and(|json| json.get() == "\"error\"");
        self.is_error_that_clients_raise() || says_error || matches!(self.kind(), "error" | FAILED)
    }

    pub(super) fn is_error_that_clients_raise(&self) -> bool {
        self.error.is_some_and(|json| !matches!(json.get(), "false" | "\"\"" | "{}"))
    }

    /// Whether this is the event with which a stream of responses ends badly.
    pub(crate) fn is_failed_response(&self) -> bool {
        self.kind() == FAILED
    }

    /// The error that this event, whose text is `data`, stands for, as the body of an error reply.
    pub(crate) fn error_body(&self, data: &[u8]) -> Vec<u8> {
        match self.inner().and_then(|inner| inner.error) {
            Some(error) => format!(r#"{{"error":{}}}"#, error.get()).into(),
            None => data.to_vec(),
        }
    }

    /// Whether the engine says that it has given up on a choice, as it does when it is paused.
    pub(crate) fn is_aborted(&self) -> bool {
        let says_abort = |reason: &RawValue| reason.get() == ABORT;
        self.choices().iter().any(|choice| choice.finish_reason.is_some_and(says_abort))
    }

    /// Whether the whole reply `body` was aborted. Few are, so most are not parsed for this.
    pub(crate) fn is_aborted_reply(body: &'a [u8]) -> bool {
        memchr::memmem::find(body, ABORT.as_bytes()).is_some()
            && Self::parse(body).is_some_and(|reply| reply.is_aborted())
    }

    pub(crate) fn is_ping(&self) -> bool {
        self.kind() == "ping"
    }

    /// Whether engines send this event before they know that they can serve the request.
    pub(crate) fn is_preamble(&self) -> bool {
        matches!(
            self.kind(),
            "message_start"
                | "ping"
                | "response.created"
                | "response.queued"
                | "response.in_progress"
        )
    }

    /// Whether this is an event of a stream of messages or responses.
    pub(super) fn is_typed(&self) -> bool {
        self.kind.is_some()
    }

    /// Whether this is the last event of a stream of messages or responses that went well.
    pub(super) fn is_terminal(&self) -> bool {
        matches!(self.kind(), "message_stop" | "response.completed" | "response.incomplete")
    }

    /// Whether this event of a stream of messages or responses carries output. `message_delta` does
    /// not: it has only the stop reason and the counts.
    pub(super) fn is_typed_output(&self) -> bool {
        self.kind().ends_with("delta") && self.kind() != "message_delta"
    }

    pub(super) fn is_usage_alone(&self) -> bool {
        self.usage.is_some() && self.choices.as_ref().is_some_and(Vec::is_empty)
    }

    /// A role chunk holds no token, and llama.cpp fills it with the last request's counts.
    pub(super) fn is_role_alone(&self) -> bool {
        !self.choices().is_empty() && self.choices().iter().all(Choice::is_role_alone)
    }

    pub(super) fn is_mid_choice(&self) -> bool {
        !self.choices().is_empty() && !self.choices().iter().any(Choice::is_finished)
    }

    /// The JSON of the output, if that is all that the event brings: it has no counts, and begins or
    /// ends nothing. With any other value in that place, it would be such an event too.
    pub(super) fn plain_output(&self) -> Option<&'a str> {
        let output = match self.choices() {
            _ if self.usage.is_some() || self.timings.is_some() => None,
            [] => self.delta.filter(|_| self.is_typed_output()),
            [Choice { finish_reason: None, delta, text, .. }] if !self.is_typed() => match delta {
                None => *text,
                Some(Delta { role: Some(_), .. }) => None,
                Some(it) => it.tool_calls.or(it.reasoning).or(it.reasoning_content).or(it.content),
            },
            _ => None,
        };
        output.map(RawValue::get)
    }

    /// The counts for the whole request.
    pub(crate) fn usage(&self, edits: ReplyEdits) -> Usage {
        // A response's first events repeat its instructions and tools, and have no counts to read.
        let has_counts = self.kind() == "message_start" || self.is_terminal();
        let inner = if has_counts { self.inner().and_then(|inner| inner.usage) } else { None };
        let reported = self.usage.as_ref().or(inner.as_ref());
        let mut usage = reported.map(ReportedUsage::read).unwrap_or_default();
        if let Some(Timings { cache_n, predicted_n }) = self.timings {
            let count = |n: Option<i64>| u32::try_from(n?).ok();
            usage.cached_tokens = usage.cached_tokens.or(count(cache_n));
            usage.output_tokens = usage.output_tokens.or(count(predicted_n));
        }
        usage.cached_tokens = edits.cached_tokens.or(match edits.cache_figure {
            CacheFigure::AsReported => usage.cached_tokens,
            // Only usage that gives the prompt's length would have said how much of it was cached.
            CacheFigure::AbsentOnAMiss => usage.cached_tokens.or(usage.prompt_tokens.map(|_| 0)),
            CacheFigure::Meaningless => None,
        });
        usage
    }

    pub(super) fn choices(&self) -> &[Choice<'a>] {
        self.choices.as_deref().unwrap_or_default()
    }

    fn inner(&self) -> Option<Inner<'a>> {
        serde_json::from_str(self.response.or(self.message)?.get()).ok()
    }

    fn kind(&self) -> &str {
        self.kind.map_or("", |json| json.get().trim_matches('"'))
    }
}
