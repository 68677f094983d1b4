//! Reads a stream of server-sent events as it is relayed.

mod event;
mod framer;

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use warmlane_host::Progress;

pub(crate) use self::event::{Payload, data_of};
pub(crate) use self::framer::{Framer, MAX_EVENT_BYTES, events};
use crate::answer::may_hold_address;
use crate::{Api, Edits, Object};

/// What to change in a reply on its way to the client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplyEdits {
    /// Drop the last event of a stream, which holds only usage.
    pub drop_final_usage: bool,
    /// Take `usage` out of the events that have choices.
    pub drop_running_usage: bool,
    /// Take llama.cpp's `timings` out of all events but a choice's last.
    pub drop_running_timings: bool,
    /// Report this many cached tokens in place of the engine's figure.
    pub cached_tokens: Option<u32>,
    pub(crate) cache_figure: CacheFigure,
}

/// How to take a reply's count of cached tokens. It changes no byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CacheFigure {
    #[default]
    AsReported,
    AbsentOnAMiss,
    /// The request made the engine pass over its cache, so the count says nothing of that.
    Meaningless,
}

/// Turns the pieces of a streamed reply into whole events for the client and counts for the guard.
///
/// However the stream is cut into pieces, the bytes out and the counts are the same. Only whole
/// events go out, so a stream that breaks can always end with an error event of its own.
#[derive(Debug)]
pub struct StreamParser {
    api: Api,
    edits: ReplyEdits,
    framer: Framer,
    /// A choice has finished, so the stream is whole even if its `[DONE]` never comes.
    finishing: bool,
    /// The guard has been told how the stream ended.
    reported: bool,
    /// The stream was given up, and nothing more goes out.
    cut: bool,
}

impl StreamParser {
    /// A parser for a reply of `api`.
    pub fn new(api: Api, edits: ReplyEdits) -> Self {
        Self {
            api,
            edits,
            framer: Framer::default(),
            finishing: false,
            reported: false,
            cut: false,
        }
    }

    /// Takes the next piece, and gives the bytes to relay now, which may be none.
    pub fn push(&mut self, piece: Bytes, progress: &mut impl Progress) -> Bytes {
        if self.cut {
            return Bytes::new();
        }
        let whole = self.framer.push(piece);
        let relayed = self.relay(whole, progress);
        if self.framer.held() <= MAX_EVENT_BYTES {
            return relayed;
        }
        let why = format!("an event is larger than {MAX_EVENT_BYTES} bytes");
        [relayed, self.abort(&why, progress)].concat().into()
    }

    /// The engine has ended its reply. Gives the last bytes to relay.
    pub fn finish(&mut self, progress: &mut impl Progress) -> Bytes {
        let rest = self.framer.take_rest();
        let is_event = data_of(&rest).is_some_and(|(data, _)| Payload::is_whole(&data));
        let relayed = match is_event && !self.cut {
            // A last event without its blank line.
            true => self.relay([&rest[..], b"\n\n"].concat().into(), progress),
            false => Bytes::new(),
        };
        let ends_unmarked = !self.api.has_choices() && (is_event || rest.trim_ascii().is_empty());
        if !self.reported && (self.finishing || ends_unmarked) {
            self.reported = true;
            progress.complete();
        }
        [relayed, self.abort("the stream ended early", progress)].concat().into()
    }

    /// The stream broke. Gives an error event that OpenAI's clients raise, unless it was over.
    pub fn abort(&mut self, why: &str, progress: &mut impl Progress) -> Bytes {
        self.cut = true;
        self.framer = Framer::default();
        if std::mem::replace(&mut self.reported, true) {
            return Bytes::new();
        }
        progress.fail(why);
        let error = serde_json::json!({
            "message": format!("the worker failed while it was answering: {why}"),
            "type": "server_error",
            "code": "worker_failed",
        });
        match self.api.has_choices() {
            true => format!("data: {{\"error\":{error}}}\n\n").into(),
            false => {
                format!("event: error\ndata: {{\"type\":\"error\",\"error\":{error}}}\n\n").into()
            }
        }
    }

    /// Whether the stream was given up or has ended, so that reading on is of no use.
    pub fn is_cut(&self) -> bool {
        self.cut
    }

    /// Reads whole events. They go out in the buffer that they came in, unless one has to change.
    fn relay(&mut self, whole: Bytes, progress: &mut impl Progress) -> Bytes {
        let mut changed: Option<Vec<u8>> = None;
        for Range { start, end } in events(&whole) {
            let event = &whole[start..end];
            match (self.read(event, progress), &mut changed) {
                (Cow::Borrowed(_), None) => {}
                (edited, None) => changed = Some([&whole[..start], &edited].concat()),
                (edited, Some(out)) => out.extend_from_slice(&edited),
            }
        }
        changed.map_or(whole, Bytes::from)
    }

    fn read<'a>(&mut self, event: &'a [u8], progress: &mut impl Progress) -> Cow<'a, [u8]> {
        let unchanged = Cow::Borrowed(event);
        if self.cut {
            return Cow::Owned(Vec::new());
        }
        let Some((data, place)) = data_of(event).filter(|_| !self.reported) else {
            return unchanged;
        };
        if data.trim_ascii() == b"[DONE]" {
            self.reported = true;
            progress.complete();
            return unchanged;
        }
        let Some(payload) = Payload::parse(&data) else { return unchanged };
        if payload.is_error() {
            const WHY: &str = "the engine sent an error in the stream";
            if may_hold_address(&String::from_utf8_lossy(&data)) {
                return Cow::Owned(self.abort(WHY, progress).into());
            }
            if !payload.is_error_that_clients_raise() {
                return Cow::Owned([event, &self.abort(WHY, progress)].concat());
            }
            self.reported = true;
            progress.fail(WHY);
            return unchanged;
        }
        payload.report(self.edits, progress);
        self.finishing |= payload.finishes_a_choice();
        if let Some(went_well) = payload.ends_a_typed_stream() {
            self.reported = true;
            if went_well { progress.complete() } else { progress.fail("the response failed") }
        }
        if self.edits.drop_final_usage && payload.is_usage_alone() {
            return Cow::Owned(Vec::new());
        }
        match (self.edit(&payload, &data), place) {
            (None, _) => unchanged,
            (Some(json), Some(Range { start, end })) => {
                Cow::Owned([&event[..start], json.as_bytes(), &event[end..]].concat())
            }
            (Some(json), None) => {
                Cow::Owned(format!("data: {}\n\n", json.replace('\n', " ")).into())
            }
        }
    }

    fn edit(&self, payload: &Payload<'_>, data: &[u8]) -> Option<String> {
        if (ReplyEdits { cache_figure: CacheFigure::AsReported, ..self.edits })
            == ReplyEdits::default()
        {
            return None;
        }
        let object = Object::parse(str::from_utf8(data).ok()?).ok()?;
        let mut edits = credit(&object, self.edits.cached_tokens);
        if self.edits.drop_running_usage && !payload.is_usage_alone() {
            edits = edits.remove("usage");
        }
        if self.edits.drop_running_timings && payload.is_mid_choice() {
            edits = edits.remove("timings");
        }
        object.is_changed_by(&edits).then(|| object.edited(&edits))
    }
}

/// The edit that makes a reply report `cached_tokens`, where it reports any.
pub(crate) fn credit(reply: &Object<&str>, cached_tokens: Option<u32>) -> Edits {
    const DETAILS: &str = "prompt_tokens_details";
    let credited_usage = cached_tokens.and_then(|cached| {
        let usage = reply.object("usage")?;
        let details = usage.object(DETAILS)?;
        let details = details.edited(&Edits::default().set("cached_tokens", cached.to_string()));
        Some(usage.edited(&Edits::default().set(DETAILS, details)))
    });
    credited_usage.into_iter().fold(Edits::default(), |edits, usage| edits.set("usage", usage))
}
