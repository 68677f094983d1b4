//! Errors, in each engine's shape.

use http::StatusCode;
use serde_json::{Value, json};
use warmlane_core::EngineKind;
use warmlane_prompt::PromptError;

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) status: StatusCode,
    message: String,
    /// Whether a streamed request gets it as an event of a 200 reply.
    pub(super) in_stream: bool,
}

impl From<PromptError> for Failure {
    fn from(error: PromptError) -> Self {
        Self::bad_request(error.to_string())
    }
}

impl Failure {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), in_stream: false }
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub(super) fn in_stream(self, in_stream: bool) -> Self {
        Self { in_stream, ..self }
    }

    /// The body of a plain error reply.
    pub(super) fn body(&self, engine: EngineKind) -> Value {
        let detail = self.detail(engine);
        if engine == EngineKind::Sglang { detail } else { json!({ "error": detail }) }
    }

    /// The end of a stream that fails.
    pub(super) fn events(&self, engine: EngineKind) -> String {
        format!("data: {{\"error\": {}}}\n\ndata: [DONE]\n\n", self.detail(engine))
    }

    fn detail(&self, engine: EngineKind) -> Value {
        let (message, code) = (&self.message, self.status.as_u16());
        let (python, native) = match code {
            404 => ("NotFoundError", "not_found_error"),
            400..500 => ("BadRequestError", "invalid_request_error"),
            _ => ("InternalServerError", "server_error"),
        };
        match engine {
            EngineKind::Vllm => {
                json!({ "message": message, "type": python, "param": null, "code": code })
            }
            EngineKind::Sglang => json!({
                "object": "error", "message": message, "type": python, "param": null, "code": code,
            }),
            _ => json!({ "code": code, "message": message, "type": native }),
        }
    }
}
