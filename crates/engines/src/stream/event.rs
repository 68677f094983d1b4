//! What one event, or one whole reply, says about its request's progress.

use std::borrow::Cow;
use std::ops::Range;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use warmlane_host::{Progress, Usage};

use super::{CacheFigure, ReplyEdits};

/// Where an event's data lies, if it is on one line.
type Place = Option<Range<usize>>;

/// An event's data.
pub(crate) fn data_of(event: &[u8]) -> Option<(Cow<'_, [u8]>, Place)> {
    let mut line_start = 0;
    let line_ends = memchr::memchr_iter(b'\n', event).chain([event.len()]);
    let mut places = line_ends.filter_map(|end| {
        let line = &event[std::mem::replace(&mut line_start, end + 1)..end];
        let value = line.strip_prefix(b"data:")?;
        let value = value.strip_prefix(b" ").unwrap_or(value);
        Some(end - value.len()..end - usize::from(value.ends_with(b"\r")))
    });
    let first = places.next()?;
    let mut data = Cow::Borrowed(&event[first.clone()]);
    let mut place = Some(first);
    for more in places {
        data.to_mut().push(b'\n');
        data.to_mut().extend_from_slice(&event[more]);
        place = None;
    }
    Some((data, place))
}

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
    /// `"error"` in SGLang's flat errors.
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    /// The kind of an event of the responses and messages routes.
    #[serde(borrow, rename = "type")]
    kind: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    index: Option<u32>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<IgnoredAny>,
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
struct ReportedUsage {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct Timings {
    cache_n: Option<i64>,
    predicted_n: Option<i64>,
}

impl Choice<'_> {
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
        let says_error =
            |json: Option<&RawValue>| json.is_some_and(|json| json.get() == "\"error\"");
        self.is_error_that_clients_raise() || says_error(self.object) || says_error(self.kind)
    }

    pub(crate) fn is_error_that_clients_raise(&self) -> bool {
        self.error.is_some_and(|json| !matches!(json.get(), "false" | "\"\"" | "{}"))
    }

    pub(crate) fn is_usage_alone(&self) -> bool {
        self.usage.is_some() && self.choices.as_ref().is_some_and(Vec::is_empty)
    }

    pub(crate) fn finishes_a_choice(&self) -> bool {
        self.choices().iter().any(|choice| choice.finish_reason.is_some())
    }

    pub(crate) fn is_mid_choice(&self) -> bool {
        !self.choices().is_empty() && !self.finishes_a_choice()
    }

    /// Whether a stream of responses or messages went well, if this is its last event.
    pub(crate) fn ends_a_typed_stream(&self) -> Option<bool> {
        match self.kind() {
            "message_stop" | "response.completed" | "response.incomplete" => Some(true),
            "response.failed" => Some(false),
            _ => None,
        }
    }

    /// The counts for the whole request.
    pub(crate) fn usage(&self, edits: ReplyEdits) -> Usage {
        let (reported, timings) = (self.usage.as_ref(), self.timings.as_ref());
        let details = reported.and_then(|usage| usage.prompt_tokens_details.as_ref());
        let mut usage = Usage::default();
        usage.prompt_tokens = reported.and_then(|usage| usage.prompt_tokens);
        usage.cached_tokens = details
            .and_then(|details| details.cached_tokens)
            .or_else(|| timings?.cache_n?.try_into().ok());
        usage.cached_tokens = edits.cached_tokens.or(match edits.cache_figure {
            CacheFigure::AsReported => usage.cached_tokens,
            // Only usage in the shape of a completion's, which has `prompt_tokens`, would say.
            CacheFigure::AbsentOnAMiss => usage.cached_tokens.or(usage.prompt_tokens.map(|_| 0)),
            CacheFigure::Meaningless => None,
        });
        usage.output_tokens = reported
            .and_then(|usage| usage.completion_tokens)
            .or_else(|| timings?.predicted_n?.try_into().ok());
        usage
    }

    /// Tells `progress` what this event of a stream shows.
    pub(crate) fn report(&self, edits: ReplyEdits, progress: &mut impl Progress) {
        let choices = self.choices();
        // A role chunk holds no token, and llama.cpp fills it with the last request's counts.
        if !choices.is_empty() && choices.iter().all(Choice::is_role_alone) {
            return;
        }
        if !choices.is_empty() || self.kind().ends_with("delta") {
            progress.tokens_arrived();
        }
        let usage = self.usage(edits);
        // Beside a choice, the engine counts that choice alone.
        if let ([choice], Some(total)) = (choices, usage.output_tokens) {
            progress.output(choice.index.unwrap_or(0), total);
        }
        if usage != Usage::default() {
            progress.usage(usage);
        }
    }

    fn choices(&self) -> &[Choice<'a>] {
        self.choices.as_deref().unwrap_or_default()
    }

    fn kind(&self) -> &str {
        self.kind.map_or("", |json| json.get().trim_matches('"'))
    }
}
