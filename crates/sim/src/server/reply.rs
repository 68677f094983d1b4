//! HTTP replies.

use std::io;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::HeaderValue;
use http::header::CONTENT_TYPE;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde_json::Value;
use warmlane_core::EngineKind;

use super::api::Api;
use super::failure::Failure;

const EVENT_STREAM: &str = "text/event-stream; charset=utf-8";

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// An error in the body breaks the connection.
pub(super) type Response = http::Response<Body>;

/// The error with which a reply breaks its connection on purpose.
pub(super) fn told_to_die() -> io::Error {
    io::Error::other("the simulated engine was told to die")
}

pub(super) fn text(body: impl Into<String>) -> Response {
    whole("text/plain; charset=utf-8", body.into())
}

pub(super) fn json(value: &Value) -> Response {
    whole("application/json", value.to_string())
}

pub(super) fn error(failure: &Failure, engine: EngineKind, api: Api) -> Response {
    let mut response = json(&failure.body(engine, api));
    *response.status_mut() = failure.status;
    response
}

/// A stream whose events are all known at once.
pub(super) fn events(events: String) -> Response {
    whole(EVENT_STREAM, events)
}

pub(super) fn stream(events: impl Stream<Item = io::Result<String>> + Send + 'static) -> Response {
    let frames = events.map_ok(|events| Frame::data(Bytes::from(events)));
    with_type(EVENT_STREAM, StreamBody::new(frames).boxed_unsync())
}

fn whole(content_type: &'static str, body: String) -> Response {
    with_type(content_type, Full::from(body).map_err(|never| match never {}).boxed_unsync())
}

fn with_type(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
