//! Errors, in the shape that each engine gives them on each API.

use std::fmt::Display;

use http::StatusCode;
use serde_json::{Value, json};
use warmlane_core::EngineKind;
use warmlane_prompt::PromptError;

use super::api::Api;

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) status: StatusCode,
    pub(super) message: String,
    /// Whether a streamed request gets the error as an event of a 200 reply.
    pub(super) in_stream: bool,
    cause: Cause,
}

/// The causes to which an engine gives a `type` and a `param` of their own.
#[derive(Clone, Copy, Debug)]
enum Cause {
    MissingField(&'static str),
    InvalidParameter(&'static str),
    Other,
}

impl From<PromptError> for Failure {
    fn from(error: PromptError) -> Self {
        Self::bad_request(error.to_string())
    }
}

impl Failure {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), in_stream: false, cause: Cause::Other }
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn missing_field(name: &'static str) -> Self {
        let failure = Self::bad_request(format!("{name}: Field required"));
        Self { cause: Cause::MissingField(name), ..failure }
    }

    pub(super) fn invalid_parameter(
        status: StatusCode,
        name: &'static str,
        message: impl Into<String>,
    ) -> Self {
        Self { cause: Cause::InvalidParameter(name), ..Self::new(status, message) }
    }

    pub(super) fn wrong_handshake(why: &str) -> Self {
        Self::bad_request(format!("Wrong prefill/decode handshake: {why}."))
    }

    pub(super) fn failed_transfer(why: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("KV transfer failed: {why}"))
    }

    pub(super) fn in_stream(self) -> Self {
        Self { in_stream: true, ..self }
    }

    /// The body of an error reply.
    pub(super) fn body(&self, engine: EngineKind, api: Api) -> Value {
        match (engine, api, self.cause) {
            // vLLM validates a body before it reaches the route that speaks Anthropic's format.
            (EngineKind::Vllm, _, Cause::MissingField(_)) => {
                json!({ "error": self.openai(engine) })
            }
            (EngineKind::Vllm | EngineKind::Sglang, Api::Messages, _) => self.anthropic(),
            (EngineKind::Sglang, Api::Responses, _) => {
                json!({ "error": self.openai(EngineKind::Vllm) })
            }
            (EngineKind::Sglang, ..) => self.openai(engine),
            _ => json!({ "error": self.openai(engine) }),
        }
    }

    /// The error in Anthropic's format, which is the same as a body and as an event.
    pub(super) fn anthropic(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            400..500 => "invalid_request_error",
            _ => "api_error",
        };
        json!({ "type": "error", "error": { "type": kind, "message": self.message } })
    }

    /// The error object in the engine's variant of OpenAI's format.
    pub(super) fn openai(&self, engine: EngineKind) -> Value {
        let (message, code) = (&self.message, self.status.as_u16());
        let (python, native) = match code {
            404 => ("NotFoundError", "not_found_error"),
            400..500 => ("BadRequestError", "invalid_request_error"),
            _ => ("InternalServerError", "server_error"),
        };
        let (kind, param) = match self.cause {
            Cause::MissingField(name) => ("Bad Request", Some(format!("body.{name}"))),
            Cause::InvalidParameter(name) => ("invalid_request_error", Some(name.to_owned())),
            Cause::Other => (python, None),
        };
        match engine {
            EngineKind::Vllm => {
                json!({ "message": message, "type": kind, "param": param, "code": code })
            }
            EngineKind::Sglang => json!({
                "object": "error", "message": message, "type": kind, "param": param, "code": code,
            }),
            _ => json!({ "code": code, "message": message, "type": native }),
        }
    }
}
