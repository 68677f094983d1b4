//! The routes whose requests and replies the router understands.

/// An inference route that is forwarded to workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    /// OpenAI's chat completions.
    Chat,
    /// OpenAI's text completions.
    Completions,
    /// OpenAI's responses.
    Responses,
    /// Anthropic's messages.
    Messages,
    /// OpenAI's embeddings.
    Embeddings,
    /// Any other route, whose path is in its [`Call`](crate::Call::to_route).
    Other,
}

impl Api {
    /// Every API that has a path of its own.
    pub const ALL: &[Self] =
        &[Self::Chat, Self::Completions, Self::Responses, Self::Messages, Self::Embeddings];

    /// The API's path. That of [`Other`](Self::Other) is `/`.
    pub const fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Embeddings => "/v1/embeddings",
            Self::Other => "/",
        }
    }

    /// Whether the API's replies are made of `choices`. Only these routes take usage options.
    pub const fn has_choices(self) -> bool {
        matches!(self, Self::Chat | Self::Completions)
    }

    /// Whether the API generates tokens, and so takes the prefill and decode handshakes.
    pub const fn generates(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::Responses | Self::Messages)
    }
}
