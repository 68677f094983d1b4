//! A worker's reply: first a look at how it begins, then the relay.

mod held;
mod reader;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use http::response::Parts;
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Instant, timeout_at};
use warmlane_host::{Cause, Failure, Fault, Progress};

use self::held::Held;
pub(crate) use self::held::Room;
pub use self::reader::ReplyReader;
use crate::answer::Answer;
use crate::api::Api;
use crate::call::{Call, Purpose, remove_hop_headers};
use crate::liveness::Owed;
use crate::resume::Transcript;
use crate::stream::{
    ABORTED, Framer, Interruption, MAX_EVENT_BYTES, Payload, ReplyEdits, StreamParser, data_of,
    events,
};
use crate::transport::{Exchange, TransportError};

/// How long an engine's keep-alives are held back. After that the request can no longer move, but a
/// load balancer in front of the router will not cut it as idle.
const MAX_KEEP_ALIVE_DELAY: Duration = Duration::from_secs(8);
const MAX_ERROR_BYTES: usize = 1 << 20;

/// A reply that has begun well.
pub struct Reply {
    api: Api,
    head: Parts,
    /// What has been read so far.
    first: Held,
    rest: Option<Rest>,
    pub(crate) is_stream: bool,
    pub(crate) edits: ReplyEdits,
    pub(crate) transcript: Option<Box<Transcript>>,
}

/// The part of a reply that the engine has yet to send.
struct Rest {
    exchange: Exchange,
    owed: Owed,
}

impl Reply {
    /// Reads as far as it takes to know that the engine took the request.
    pub(crate) async fn begin(
        call: &Call,
        purpose: Purpose,
        mut head: Parts,
        mut exchange: Exchange,
        mut owed: Owed,
        host: &str,
    ) -> Result<Self, Failure<Answer>> {
        remove_hop_headers(&mut head.headers, |name| matches!(name, "server" | "date"));
        remove_cors_headers(&mut head.headers);
        if !head.status.is_success() {
            let body = exchange.read_some(MAX_ERROR_BYTES).await.unwrap_or_default().0;
            return Err(Answer::new(head.status, head.headers, body, host).into_failure());
        }
        let is_stream = is_event_stream(&head.headers);
        let first = if is_stream {
            let mut room = Room::default();
            let (first, error) = first_event(&mut exchange, call, &mut room).await?;
            if let Some(error) = error {
                head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                let status = Answer::status_in(&error);
                return Err(Answer::new(status, head.headers, error, host).into_failure());
            }
            Held::start_of_stream(first, room)
        } else {
            Held::read(&mut exchange, call, purpose).await?
        };
        if first.is_aborted() {
            return Err(Failure::caused_by(Cause::Broken, ABORTED));
        }
        // The other routes may be answered by the engine's HTTP server alone.
        if !is_stream && call.api() != Api::Other && !call.is_background() {
            owed.output_came();
        }
        let rest = first.whole().is_none().then_some(Rest { exchange, owed });
        let api = if call.retrieves_response() { Api::Responses } else { call.api() };
        Ok(Self {
            api,
            head,
            first,
            rest,
            is_stream,
            edits: ReplyEdits::default(),
            transcript: None,
        })
    }

    /// The reply's status.
    pub fn status(&self) -> StatusCode {
        self.head.status
    }

    /// The body, if it is not a stream and is held whole.
    pub(crate) fn whole_body(&self) -> Option<&Bytes> {
        self.first.whole()
    }

    /// The response for the client. Its body reports to `progress`, and owns it.
    pub fn relay<P: Progress>(self, mut progress: P) -> Response<ReplyBody<P>> {
        let Self { api, head, first, rest, is_stream, edits, transcript } = self;
        if rest.is_some() && !is_stream {
            // The prompt has been computed, however long the client takes over the rest.
            progress.tokens_arrived();
        }
        let first = first.release(edits, &mut progress);
        let parser = is_stream.then(|| StreamParser::new(api, edits).with_transcript(transcript));
        let mut response = Response::new(ReplyBody { first: Some(first), rest, parser, progress });
        *response.status_mut() = head.status;
        *response.headers_mut() = head.headers;
        response
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("status", &self.head.status).finish_non_exhaustive()
    }
}

/// Which pages may read a reply is the router's to say. Engines allow all by default.
fn remove_cors_headers(headers: &mut HeaderMap) {
    if headers.contains_key(ACCESS_CONTROL_ALLOW_ORIGIN) {
        let is_cors = |name: &&HeaderName| name.as_str().starts_with("access-control-");
        for name in headers.keys().filter(is_cors).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
    }
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// Reads up to the first event which shows how the engine took `call`. Gives all that was read, and
/// the error that the event holds, if it is one.
///
/// Streams of messages and responses open before the engine has accepted the request, so their
/// opening events are held back, and a failure after them can still move to another worker. A
/// background response is the exception: its client needs the id at once, and it is stored already.
/// Keep-alives are held too, but only for a while. A response's opening events repeat its instructions
/// and tools, so they are held only while the budget has `room`.
async fn first_event(
    exchange: &mut Exchange,
    call: &Call,
    room: &mut Room,
) -> Result<(Bytes, Option<Bytes>), Failure<Answer>> {
    let holds_preamble = call.api().generates() && !call.is_background();
    let (mut framer, mut earlier) = (Framer::default(), BytesMut::new());
    let mut relay_by = None;
    while earlier.len() <= MAX_EVENT_BYTES {
        let piece = match relay_by {
            None => exchange.data().await?,
            Some(time) => match timeout_at(time, exchange.data()).await {
                Ok(piece) => piece?,
                Err(_) => return Ok((earlier.freeze(), None)),
            },
        };
        let whole = match &piece {
            Some(piece) => framer.push(piece.clone()),
            None => [&framer.take_rest()[..], b"\n\n"].concat().into(),
        };
        let mut has_begun = false;
        let mut keep_alive =
            || _ = relay_by.get_or_insert_with(|| Instant::now() + MAX_KEEP_ALIVE_DELAY);
        for event in events(&whole) {
            let Some((data, _)) = data_of(&whole[event]) else {
                keep_alive();
                continue;
            };
            match Payload::parse(&data) {
                Some(payload) if payload.is_ping() => keep_alive(),
                Some(payload) if payload.is_aborted() => {
                    return Err(Failure::caused_by(Cause::Broken, ABORTED));
                }
                // That a stored response has failed is news for its reader, and no failure to read it.
                Some(payload) if payload.is_failed_response() && call.retrieves_response() => {
                    has_begun = true;
                    break;
                }
                Some(payload) if payload.is_error() => {
                    return Ok((Bytes::new(), Some(payload.error_body(&data).into())));
                }
                Some(payload) if holds_preamble && payload.is_preamble() => {}
                _ => {
                    has_begun = true;
                    break;
                }
            }
        }
        match piece {
            Some(piece) if has_begun && earlier.is_empty() => return Ok((piece, None)),
            Some(piece) => earlier.extend_from_slice(&piece),
            None => {
                return Err(Failure::caused_by(Cause::Broken, "the stream ended with no event"));
            }
        }
        if has_begun || !room.grow_to(earlier.capacity(), &call.reply_budget) {
            return Ok((earlier.freeze(), None));
        }
    }
    Err(TransportError::TooLarge(MAX_EVENT_BYTES).into())
}

/// The body of a relayed reply. Dropping it closes the connection to the worker.
pub struct ReplyBody<P> {
    first: Option<Bytes>,
    rest: Option<Rest>,
    parser: Option<StreamParser>,
    progress: P,
}

impl<P: Progress> ReplyBody<P> {
    /// Has a stream with a transcript end without an error if its worker fails. The failure is then
    /// left to whoever takes it [from the body](Self::into_interruption).
    pub(crate) fn interrupt_on_failure(&mut self) {
        if let Some(parser) = &mut self.parser {
            parser.interrupt_on_failure();
        }
    }

    pub(crate) fn into_interruption(self) -> Option<(P, Interruption)> {
        Some((self.progress, self.parser?.into_interruption()?))
    }

    /// Turns what the worker did next into what the client gets.
    fn pass(
        &mut self,
        read: Result<Option<Bytes>, TransportError>,
    ) -> Result<Bytes, TransportError> {
        let progress = &mut self.progress;
        let Some(parser) = &mut self.parser else {
            match &read {
                Ok(Some(piece)) => return Ok(piece.clone()),
                Ok(None) => progress.complete(),
                Err(error) => progress.faulted(Fault::new(error.cause(), error.to_string())),
            }
            self.rest = None;
            return read.map(Option::unwrap_or_default);
        };
        let relayed = match read {
            Ok(Some(piece)) => parser.push(piece, progress),
            Ok(None) => parser.finish(progress),
            Err(error) => parser.abort_with(error.into(), progress),
        };
        if parser.take_had_output()
            && let Some(rest) = &mut self.rest
        {
            rest.owed.output_came();
        }
        if parser.is_cut() {
            self.rest = None;
        }
        Ok(relayed)
    }
}

impl<P: Progress + Unpin> Body for ReplyBody<P> {
    type Data = Bytes;
    type Error = TransportError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, TransportError>>> {
        let this = self.get_mut();
        loop {
            let read = match (this.first.take(), &mut this.rest) {
                (Some(first), _) => Ok(Some(first)),
                (None, Some(rest)) => ready!(rest.exchange.poll_data(cx)),
                (None, None) => return Poll::Ready(None),
            };
            let relayed = this.pass(read)?;
            if !relayed.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(relayed))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.first, &self.rest) {
            (first, None) => SizeHint::with_exact(first.as_ref().map_or(0, Bytes::len) as u64),
            _ => SizeHint::default(),
        }
    }
}

impl<P> fmt::Debug for ReplyBody<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplyBody").field("parser", &self.parser).finish_non_exhaustive()
    }
}
