//! The routes that run the model.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Api {
    Chat,
    Completion,
    Responses,
    Messages,
    Embeddings,
    Rerank,
    Score,
}

impl Api {
    pub(super) fn at(path: &str) -> Option<Self> {
        Some(match path {
            "/v1/chat/completions" => Self::Chat,
            "/v1/completions" => Self::Completion,
            "/v1/responses" => Self::Responses,
            "/v1/messages" => Self::Messages,
            "/v1/embeddings" => Self::Embeddings,
            "/rerank" | "/v1/rerank" | "/v2/rerank" => Self::Rerank,
            "/score" | "/v1/score" => Self::Score,
            _ => return None,
        })
    }

    /// The API in whose shape `path` gives its errors.
    pub(super) fn of_errors_at(path: &str) -> Self {
        if path.starts_with("/v1/messages") {
            Self::Messages
        } else if path.starts_with("/v1/responses") {
            Self::Responses
        } else {
            Self::Chat
        }
    }

    /// Whether the reply is text, which can be streamed.
    pub(super) fn generates(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Rerank | Self::Score)
    }
}
