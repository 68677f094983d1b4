//! An engine's own account of an error.

use std::net::Ipv4Addr;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde_json::Value;
use warmlane_host::{Cause, Failure, Fault};

use crate::TransportError;

const MAX_MESSAGE_CHARS: usize = 2000;

/// An error reply, as the engine sent it.
#[doc(alias = "ErrorResponse")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// Its status, or the one that an error event at the head of a stream names.
    pub status: StatusCode,
    /// Its headers.
    pub headers: Box<HeaderMap>,
    /// Its body.
    pub body: Bytes,
    /// Its message, unless it has none or the message holds what may be a worker's address.
    pub message: Option<String>,
}

impl Answer {
    pub(crate) fn new(status: StatusCode, headers: HeaderMap, body: Bytes, host: &str) -> Self {
        let message = error_field(&body, "message")
            .and_then(|message| Some(message.as_str()?.chars().take(MAX_MESSAGE_CHARS).collect()))
            .filter(|message: &String| !may_hold_address(message) && !message.contains(host));
        Self { status, headers: headers.into(), body, message }
    }

    /// The status that an error event stands for.
    pub(crate) fn status_in(event_data: &[u8]) -> StatusCode {
        let code = error_field(event_data, "code").and_then(|code| code.as_u64());
        let code =
            code.and_then(|code| u16::try_from(code).ok()).filter(|c| (400..600).contains(c));
        code.and_then(|code| code.try_into().ok()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub(crate) fn into_failure(self) -> Failure<Self> {
        let cause = Self::cause_of(self.status);
        // The engine's message may quote the prompt, so the log gets the status alone.
        Failure::caused_by(cause, format!("the engine answered {}", self.status)).with_answer(self)
    }

    pub(crate) fn cause_of(status: StatusCode) -> Cause {
        match status {
            StatusCode::TOO_MANY_REQUESTS => Cause::Busy,
            StatusCode::NOT_IMPLEMENTED => Cause::ClientError,
            status if status.is_client_error() => Cause::ClientError,
            _ => Cause::ServerError,
        }
    }
}

impl From<TransportError> for Failure<Answer> {
    fn from(error: TransportError) -> Self {
        Fault::from(error).into()
    }
}

/// vLLM and llama.cpp nest an error's fields under `error`; SGLang leaves them flat.
fn error_field(body: &[u8], name: &str) -> Option<Value> {
    let mut reply: Value = serde_json::from_slice(body).ok()?;
    match reply.get_mut("error") {
        Some(Value::Object(error)) => error.remove(name),
        Some(text @ Value::String(_)) if name == "message" => Some(text.take()),
        _ => reply.get_mut(name).map(Value::take),
    }
}

pub(crate) fn may_hold_address(message: &str) -> bool {
    let mut numbers = message.split(|c: char| !c.is_ascii_digit() && c != '.');
    message.contains("://")
        || numbers.any(|number| number.trim_matches('.').parse::<Ipv4Addr>().is_ok())
}
