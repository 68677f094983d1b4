//! A worker's reply: first a look at how it begins, then the relay.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_TYPE, DATE, HeaderValue, SERVER};
use http::response::Parts;
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use warmlane_host::{Failure, FailureKind, Progress};

use crate::call::remove_hop_headers;
use crate::stream::{Framer, MAX_EVENT_BYTES, Payload, credit, data_of, events};
use crate::transport::Exchange;
use crate::{Answer, Api, Object, ReplyEdits, StreamParser, TransportError};

/// A reply that is not a stream is held whole up to this size, so that its usage can be read and a
/// break in it can be retried. The rest of a larger one is relayed unread.
const MAX_HELD_BYTES: usize = 8 << 20;
const MAX_ERROR_BYTES: usize = 1 << 20;

/// A reply that has begun well.
pub struct Reply {
    api: Api,
    head: Parts,
    /// What has been read so far.
    first: Bytes,
    rest: Option<Exchange>,
    is_stream: bool,
    pub(crate) edits: ReplyEdits,
}

impl Reply {
    /// Reads as far as it takes to know that the engine took the request.
    pub(crate) async fn begin(
        api: Api,
        mut head: Parts,
        mut exchange: Exchange,
        host: &str,
    ) -> Result<Self, Failure<Answer>> {
        remove_hop_headers(&mut head.headers);
        head.headers.remove(SERVER);
        head.headers.remove(DATE);
        if !head.status.is_success() {
            let body = exchange.read_some(MAX_ERROR_BYTES).await.unwrap_or_default().0;
            return Err(Answer::new(head.status, head.headers, body, host).into_failure());
        }
        let content_type = head.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
        let is_stream = content_type.is_some_and(|kind| kind.starts_with(b"text/event-stream"));
        let (first, ended) = if is_stream {
            let (first, error) = first_event(&mut exchange).await?;
            if let Some(error) = error {
                head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                let status = Answer::status_in(&error);
                return Err(Answer::new(status, head.headers, error, host).into_failure());
            }
            (first, false)
        } else {
            exchange.read_some(MAX_HELD_BYTES).await?
        };
        let rest = (!ended).then_some(exchange);
        Ok(Self { api, head, first, rest, is_stream, edits: ReplyEdits::default() })
    }

    /// Its status.
    pub fn status(&self) -> StatusCode {
        self.head.status
    }

    /// Its body, if it is not a stream and is held whole.
    pub(crate) fn whole_body(&self) -> Option<&Bytes> {
        self.rest.is_none().then_some(&self.first)
    }

    /// The response for the client. Its body reports to `progress`, and owns it.
    pub fn relay<P: Progress>(self, mut progress: P) -> Response<ReplyBody<P>> {
        let Self { api, head, mut first, rest, is_stream, edits } = self;
        if rest.is_none() {
            first = report_whole(first, edits, &mut progress);
        }
        let parser = is_stream.then(|| StreamParser::new(api, edits));
        let mut response = Response::new(ReplyBody { first: Some(first), rest, parser, progress });
        (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
        response
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("status", &self.head.status).finish_non_exhaustive()
    }
}

/// Reads up to the first event with data. Gives all that was read, and that data if it is an error.
async fn first_event(exchange: &mut Exchange) -> Result<(Bytes, Option<Bytes>), Failure<Answer>> {
    let (mut framer, mut earlier) = (Framer::default(), BytesMut::new());
    while earlier.len() <= MAX_EVENT_BYTES {
        let piece = exchange.data().await?;
        let whole = match &piece {
            Some(piece) => framer.push(piece.clone()),
            None => [&framer.take_rest()[..], b"\n\n"].concat().into(),
        };
        let data = events(&whole).find_map(|event| Some(data_of(&whole[event])?.0));
        match (data, piece) {
            (Some(data), _) if Payload::parse(&data).is_some_and(|first| first.is_error()) => {
                return Ok((Bytes::new(), Some(data.into_owned().into())));
            }
            (Some(_), Some(piece)) if earlier.is_empty() => return Ok((piece, None)),
            (Some(_), Some(piece)) => return Ok(([&earlier[..], &piece].concat().into(), None)),
            (None, Some(piece)) => earlier.extend_from_slice(&piece),
            (_, None) => {
                return Err(Failure::new(FailureKind::Faulted, "the stream ended with no event"));
            }
        }
    }
    Err(TransportError::TooLarge(MAX_EVENT_BYTES).into())
}

/// Reports a whole reply's usage and its end, and gives the body to send.
fn report_whole(body: Bytes, edits: ReplyEdits, progress: &mut impl Progress) -> Bytes {
    let credited = edits.cached_tokens.and_then(|_| {
        let reply = Object::parse(str::from_utf8(&body).ok()?).ok()?;
        Some(Bytes::from(reply.edited(&credit(&reply, edits.cached_tokens))))
    });
    let body = credited.unwrap_or(body);
    if let Some(payload) = Payload::parse(&body) {
        progress.usage(payload.usage(edits));
    }
    progress.complete();
    body
}

/// The body of a relayed reply. Dropping it closes the connection to the worker.
pub struct ReplyBody<P> {
    first: Option<Bytes>,
    rest: Option<Exchange>,
    parser: Option<StreamParser>,
    progress: P,
}

impl<P: Progress> ReplyBody<P> {
    /// Turns what the worker did next into what the client gets.
    fn pass(
        &mut self,
        read: Result<Option<Bytes>, TransportError>,
    ) -> Result<Bytes, TransportError> {
        let progress = &mut self.progress;
        let Some(parser) = &mut self.parser else {
            match &read {
                Ok(Some(_)) => {}
                Ok(None) => progress.complete(),
                Err(error) => progress.fail(&error.to_string()),
            }
            self.rest.take_if(|_| !matches!(read, Ok(Some(_))));
            return read.map(Option::unwrap_or_default);
        };
        let relayed = match read {
            Ok(Some(piece)) => parser.push(piece, progress),
            Ok(None) => parser.finish(progress),
            Err(error) => parser.abort(&error.to_string(), progress),
        };
        self.rest.take_if(|_| parser.is_cut());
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
                (None, Some(exchange)) => ready!(exchange.poll_data(cx)),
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
