//! An engine's own account of an error.

use std::net::Ipv4Addr;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde_json::Value;
use warmlane_host::{Cause, Failure, Fault};

use crate::transport::TransportError;

const MAX_MESSAGE_CHARS: usize = 2000;

/// An error reply, as the engine sent it.
#[doc(alias = "ErrorResponse")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The reply's status, or the one that an error event at the head of a stream names.
    pub status: StatusCode,
    /// The reply's headers.
    pub headers: Box<HeaderMap>,
    /// The reply's body.
    pub body: Bytes,
    /// The error's message, unless there is none or it holds what may be a worker's address.
    pub message: Option<String>,
}

impl Answer {
    pub(crate) fn new(status: StatusCode, headers: HeaderMap, body: Bytes, host: &str) -> Self {
        let message = error_field(&body, "message")
            .and_then(|message| Some(message.as_str()?.chars().take(MAX_MESSAGE_CHARS).collect()))
            .filter(|message: &String| !may_hold_address(message) && !message.contains(host));
        Self { status, headers: headers.into(), body, message }
    }

    /// The status that an error event stands for. Only chats and completions give it as a number.
    pub(crate) fn status_in(error: &[u8]) -> StatusCode {
        let code = error_field(error, "code");
        let number = code.as_ref().and_then(Value::as_u64).filter(|code| (400..600).contains(code));
        if let Some(status) = number.and_then(|code| StatusCode::from_u16(code as u16).ok()) {
            return status;
        }
        let names = [code, error_field(error, "type")];
        let named = names.iter().flatten().find_map(|name| status_named(name.as_str()?));
        // SGLang calls every failed response a `server_error`, even one whose prompt is too long.
        let message = error_field(error, "message");
        let message = message.as_ref().and_then(Value::as_str).unwrap_or_default();
        let is_too_long = message.contains("context length");
        named.unwrap_or(if is_too_long {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        })
    }

    pub(crate) fn into_failure(self) -> Failure<Self> {
        let cause = Self::cause_of(self.status, &self.body);
        // The engine's message may quote the prompt, so the log gets the status alone.
        Failure::caused_by(cause, format!("the engine answered {}", self.status)).with_answer(self)
    }

    pub(crate) fn cause_of(status: StatusCode, error: &[u8]) -> Cause {
        match status {
            StatusCode::TOO_MANY_REQUESTS => Cause::Busy,
            // vLLM and SGLang say this when their queue is full. A proxy in front of a dead engine
            // says it too, but not in an engine's words.
            StatusCode::SERVICE_UNAVAILABLE if error_field(error, "message").is_some() => {
                Cause::Busy
            }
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

/// The status of one of Anthropic's error types, or of one of the codes of a failed response.
fn status_named(name: &str) -> Option<StatusCode> {
    Some(match name {
        "invalid_request_error" | "invalid_prompt" | "context_length_exceeded" => {
            StatusCode::BAD_REQUEST
        }
        "authentication_error" => StatusCode::UNAUTHORIZED,
        "permission_error" => StatusCode::FORBIDDEN,
        "not_found_error" => StatusCode::NOT_FOUND,
        "request_too_large" => StatusCode::PAYLOAD_TOO_LARGE,
        "rate_limit_error" | "rate_limit_exceeded" => StatusCode::TOO_MANY_REQUESTS,
        "overloaded_error" => StatusCode::SERVICE_UNAVAILABLE,
        _ => return None,
    })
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
