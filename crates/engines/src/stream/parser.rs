//! Follows one streamed reply from its first event to its last.

use std::borrow::Cow;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};

use bytes::Bytes;
use serde_json::json;
use warmlane_host::{Cause, Fault, Progress, Usage};

use super::edits::{CacheFigure, ReplyEdits};
use super::event::{ABORTED, Payload};
use super::framer::{Framer, MAX_EVENT_BYTES, data_of, events};
use super::pattern::Pattern;
use super::usage::credit;
use crate::answer::{Answer, may_hold_address};
use crate::api::Api;
use crate::json::{Edits, Object};
use crate::resume::{Transcribed, Transcript};

/// What is said of an engine that was sent a stream's ids, and did not take them as its prompt.
pub(crate) const NOT_CONTINUED: &str = "the next worker did not go on from the stream's tokens";

/// A worker's failure that neither the client nor the guard has heard of.
#[derive(Debug)]
pub(crate) struct Interruption {
    pub(crate) fault: Fault,
    /// The error to end the stream with, unless it is continued.
    pub(crate) last_words: Bytes,
    pub(crate) transcript: Box<Transcript>,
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
    /// A bit for each choice that has begun, and for each that has finished. Choices beyond the 128th
    /// share bits with earlier ones.
    begun: u128,
    finished: u128,
    /// The stream has had an event with a `type`, and so owes a terminal one.
    is_typed: bool,
    /// The events with output so far. Messages and responses give no running count, and an engine
    /// sends about one token in each.
    deltas: u32,
    /// The last event that brought nothing but output, and whether it had a `type`.
    plain_event: Pattern,
    plain_event_is_typed: bool,
    /// An event has come that the engine's HTTP server would not have sent on its own.
    had_output: bool,
    /// The guard has been told how the stream ended.
    reported: bool,
    /// The stream was given up, and nothing more goes out.
    cut: bool,
    transcript: Option<Box<Transcript>>,
    /// Whether a failure becomes an `interruption`, instead of being reported.
    interrupts: bool,
    interruption: Option<Interruption>,
}

// A transcript holds a request's budget, whose type cannot show this. The parser changes that only
// through `&mut self`, and a public parser has no transcript.
impl UnwindSafe for StreamParser {}
impl RefUnwindSafe for StreamParser {}

impl StreamParser {
    /// A parser for a reply of `api`.
    pub fn new(api: Api, edits: ReplyEdits) -> Self {
        Self {
            api,
            edits,
            framer: Framer::default(),
            begun: 0,
            finished: 0,
            is_typed: false,
            deltas: 0,
            plain_event: Pattern::default(),
            plain_event_is_typed: false,
            had_output: false,
            reported: false,
            cut: false,
            transcript: None,
            interrupts: false,
            interruption: None,
        }
    }

    pub(crate) fn with_transcript(self, transcript: Option<Box<Transcript>>) -> Self {
        Self { transcript, ..self }
    }

    pub(crate) fn interrupt_on_failure(&mut self) {
        self.interrupts = true;
    }

    pub(crate) fn into_interruption(self) -> Option<Interruption> {
        self.interruption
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
        let mut relayed = Bytes::new();
        if is_event && !self.cut {
            // The last event lacks only its blank line.
            relayed = self.relay([&rest[..], b"\n\n"].concat().into(), progress);
        }
        let is_whole = if self.api.has_choices() {
            self.begun != 0 && self.begun == self.finished
        } else {
            !self.owes_terminal_event() && (is_event || rest.trim_ascii().is_empty())
        };
        if is_whole {
            self.complete(progress);
        }
        [relayed, self.abort("the stream ended early", progress)].concat().into()
    }

    /// The stream broke. Gives an error event that the API's clients raise, unless it was over.
    pub fn abort(&mut self, why: &str, progress: &mut impl Progress) -> Bytes {
        self.abort_with(Fault::new(Cause::Broken, why), progress)
    }

    pub(crate) fn abort_with(&mut self, fault: Fault, progress: &mut impl Progress) -> Bytes {
        self.cut = true;
        self.framer = Framer::default();
        if self.reported {
            return Bytes::new();
        }
        let event = error_event(self.api, &fault);
        self.fail(fault, event.into(), progress)
    }

    /// Ends the stream with `fault`, and gives what the client gets: as a rule, `last_words`.
    fn fail(&mut self, fault: Fault, last_words: Bytes, progress: &mut impl Progress) -> Bytes {
        self.reported = true;
        let is_workers = !matches!(fault.cause(), Cause::ClientError | Cause::Unsupported);
        match self.transcript.take().map(|transcript| (transcript.ending(), transcript)) {
            Some((Some(ending), _)) => {
                self.cut = true;
                progress.complete();
                ending.into()
            }
            Some((None, transcript)) if self.interrupts && is_workers => {
                self.cut = true;
                self.interruption = Some(Interruption { fault, last_words, transcript });
                Bytes::new()
            }
            _ => {
                progress.faulted(fault);
                last_words
            }
        }
    }

    /// Whether the stream was given up or has ended, so that reading on is of no use.
    pub fn is_cut(&self) -> bool {
        self.cut
    }

    /// Whether the engine has sent output since the last call.
    pub(crate) fn take_had_output(&mut self) -> bool {
        std::mem::take(&mut self.had_output)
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
        if self.reported {
            return unchanged;
        }
        if self.plain_event.fits(event) {
            self.had_output = true;
            self.report_output(self.plain_event_is_typed, progress);
            return unchanged;
        }
        let Some((data, place)) = data_of(event) else { return unchanged };
        if data.trim_ascii() == b"[DONE]" {
            if self.owes_terminal_event() {
                return Cow::Owned(self.abort("the stream ended early", progress).into());
            }
            self.complete(progress);
            return unchanged;
        }
        let Some(payload) = Payload::parse(&data) else {
            if let Some(transcript) = &mut self.transcript {
                transcript.give_up("an event could not be read");
            }
            return unchanged;
        };
        if payload.is_error() {
            return Cow::Owned(self.read_error(event, &payload, &data, progress).into());
        }
        if payload.is_aborted() {
            return Cow::Owned(self.abort(ABORTED, progress).into());
        }
        let transcribed = match self.transcript.as_mut().map(|transcript| transcript.read(&data)) {
            None | Some(Transcribed::AsItIs) => None,
            Some(Transcribed::Json(json)) => Some(json),
            Some(Transcribed::Nothing) => return Cow::Owned(Vec::new()),
            Some(Transcribed::Diverged) => {
                let fault = Fault::new(Cause::Unsupported, NOT_CONTINUED);
                return Cow::Owned(self.abort_with(fault, progress).into());
            }
        };
        // The guard hears of the stream that the client sees, in which all attempts are one.
        let data = transcribed.as_ref().map_or(&*data, String::as_bytes);
        let payload = transcribed.as_ref().and_then(|_| Payload::parse(data)).unwrap_or(payload);
        self.report(&payload, progress);
        if self.edits.drop_final_usage && payload.is_usage_alone() {
            return Cow::Owned(Vec::new());
        }
        let edited = self.edit(&payload, data);
        if edited.is_none()
            && self.transcript.is_none()
            && let Some(output) = payload.plain_output()
        {
            self.plain_event.learn(event, output);
            self.plain_event_is_typed = payload.is_typed();
        }
        match (edited.or(transcribed), place) {
            (None, _) => unchanged,
            (Some(json), Some(Range { start, end })) => {
                Cow::Owned([&event[..start], json.as_bytes(), &event[end..]].concat())
            }
            (Some(json), None) => {
                Cow::Owned(format!("data: {}\n\n", json.replace('\n', " ")).into())
            }
        }
    }

    fn read_error(
        &mut self,
        event: &[u8],
        payload: &Payload<'_>,
        data: &[u8],
        progress: &mut impl Progress,
    ) -> Bytes {
        let error = payload.error_body(data);
        let cause = Answer::cause_of(Answer::status_in(&error), &error);
        let fault = Fault::new(cause, "the engine sent an error in the stream");
        if may_hold_address(&String::from_utf8_lossy(&error)) {
            return self.abort_with(fault, progress);
        }
        let mut last_words = event.to_vec();
        if !payload.is_error_that_clients_raise() && !payload.is_failed_response() {
            self.cut = true;
            last_words.extend(error_event(self.api, &fault).bytes());
        }
        self.fail(fault, last_words.into(), progress)
    }

    /// Tells `progress` what one event shows.
    fn report(&mut self, payload: &Payload<'_>, progress: &mut impl Progress) {
        for choice in payload.choices() {
            let bit = 1 << (choice.index() % u128::BITS);
            self.begun |= bit;
            if choice.is_finished() {
                self.finished |= bit;
            }
        }
        self.is_typed |= payload.is_typed();
        self.had_output |= !payload.is_preamble();
        if payload.is_role_alone() {
            return;
        }
        let usage = payload.usage(self.edits);
        if payload.is_typed_output() || !payload.choices().is_empty() {
            self.report_output(payload.is_typed_output(), progress);
        }
        // Beside a choice, the engine counts that choice alone.
        if let ([choice], Some(total)) = (payload.choices(), usage.output_tokens) {
            progress.output(choice.index(), total);
        }
        if usage != Usage::default() {
            progress.usage(usage);
        }
        if payload.is_terminal() {
            self.complete(progress);
        }
    }

    fn report_output(&mut self, is_typed: bool, progress: &mut impl Progress) {
        progress.tokens_arrived();
        if is_typed {
            self.deltas = self.deltas.saturating_add(1);
            progress.output(0, self.deltas);
        }
    }

    fn owes_terminal_event(&self) -> bool {
        self.is_typed && matches!(self.api, Api::Messages | Api::Responses)
    }

    fn complete(&mut self, progress: &mut impl Progress) {
        if !std::mem::replace(&mut self.reported, true) {
            progress.complete();
        }
    }

    fn edit(&self, payload: &Payload<'_>, data: &[u8]) -> Option<String> {
        let wanted = ReplyEdits { cache_figure: CacheFigure::AsReported, ..self.edits };
        if wanted == ReplyEdits::default() || payload.is_typed_output() {
            return None;
        }
        let object = Object::parse(str::from_utf8(data).ok()?).ok()?;
        let mut edits = wanted.cached_tokens.map_or_else(Edits::default, |n| credit(&object, n));
        if wanted.drop_running_usage && !payload.is_usage_alone() {
            edits = edits.remove("usage");
        }
        if wanted.drop_running_timings && payload.is_mid_choice() {
            edits = edits.remove("timings");
        }
        object.is_changed_by(&edits).then(|| object.edited(&edits))
    }
}

/// The router's own error, as an event of `api`.
fn error_event(api: Api, fault: &Fault) -> String {
    const CODE: &str = "worker_failed";
    let message = format!("the worker failed while it was answering: {fault}");
    let error = |kind: &str| json!({"message": message, "type": kind, "code": CODE});
    let data = match api {
        Api::Chat | Api::Completions => {
            return format!("data: {}\n\n", json!({"error": error("server_error")}));
        }
        Api::Messages => json!({"type": "error", "error": error("api_error")}),
        // The API defines the flat fields, but OpenAI's clients raise only for `error`.
        _ => json!({
            "type": "error", "code": CODE, "message": message, "param": null,
            "error": error("server_error"),
        }),
    };
    format!("event: error\ndata: {data}\n\n")
}
