//! A client's request, held as it came.

use std::any::Any;
use std::fmt;

use bytes::Bytes;
use bytestring::ByteString;
use http::header::{self, HeaderMap, HeaderName};
use serde::de::IgnoredAny;

use crate::{JsonError, Object};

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
}

impl Api {
    /// Every forwarded route.
    pub const ALL: &[Self] =
        &[Self::Chat, Self::Completions, Self::Responses, Self::Messages, Self::Embeddings];

    /// Its path.
    pub const fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Embeddings => "/v1/embeddings",
        }
    }

    /// Whether its replies are made of `choices`. Only these routes take usage options and the
    /// prefill and decode handshakes.
    pub const fn has_choices(self) -> bool {
        matches!(self, Self::Chat | Self::Completions)
    }
}

/// A request to forward.
pub struct Call {
    api: Api,
    pub(crate) query: Option<String>,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Object<ByteString>,
    streamed: bool,
    _kept: Option<Box<dyn Any + Send + Sync>>,
}

impl Call {
    /// A request to `api`. Of `headers`, those that concern only the client's own connection or
    /// the router are left out.
    pub fn new(api: Api, mut headers: HeaderMap, body: Bytes) -> Result<Self, JsonError> {
        let body = Object::parse(ByteString::try_from(body).map_err(|_| JsonError::Encoding)?)?;
        remove_hop_headers(&mut headers);
        let ours = |name: &&HeaderName| name.as_str().starts_with("x-warmlane-");
        for name in headers.keys().filter(ours).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        // Replies are read on their way through, so they must not come compressed.
        for name in [header::HOST, header::EXPECT, header::ACCEPT_ENCODING, DP_RANK] {
            headers.remove(name);
        }
        let streamed = body.get("stream").is_some_and(is_truthy);
        Ok(Self { api, query: None, headers, body, streamed, _kept: None })
    }

    /// Forwards the URL's query too.
    #[must_use]
    pub fn with_query(mut self, query: Option<&str>) -> Self {
        self.query = query.map(str::to_owned);
        self
    }

    /// Keeps `claim` for as long as the body is held, such as a share of a memory budget.
    #[must_use]
    pub fn holding(mut self, claim: impl Any + Send + Sync) -> Self {
        self._kept = Some(Box::new(claim));
        self
    }

    /// Its route.
    pub fn api(&self) -> Api {
        self.api
    }

    /// Its body.
    pub fn body(&self) -> &Object<impl AsRef<str> + use<>> {
        &self.body
    }

    /// Whether it asks for a stream.
    pub fn streamed(&self) -> bool {
        self.streamed
    }

    /// Whether it makes one sequence, rather than several choices or a batch of prompts.
    pub fn is_one_sequence(&self) -> bool {
        let is_list = |json: &&str| {
            json.strip_prefix('[')
                .is_some_and(|rest| rest.trim_ascii_start().starts_with(['"', '[']))
        };
        let batch =
            self.body.get("prompt").filter(is_list).map(serde_json::from_str::<Vec<IgnoredAny>>);
        self.body.read("n").unwrap_or(1) <= 1
            && batch.and_then(Result::ok).is_none_or(|all| all.len() <= 1)
    }

    /// Whether the engine will pass over blocks that the index shows: it must compute every token
    /// to give its log-probability, and SGLang's events do not show its `extra_key`.
    pub(crate) fn bypasses_cache(&self) -> bool {
        let is_set = |key| self.body.get(key).is_some_and(|json| !matches!(json, "null" | "false"));
        is_set("prompt_logprobs") || is_set("extra_key") || is_set("echo") && is_set("logprobs")
    }
}

/// Shows neither the prompt nor the headers, which may hold a key.
impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("api", &self.api).finish_non_exhaustive()
    }
}

pub(crate) const DP_RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");

/// The Python engines also take these spellings for `true`.
pub(crate) fn is_truthy(json: &str) -> bool {
    matches!(json, "true" | "1" | "\"true\"" | "\"True\"")
}

/// Removes the headers that describe one connection, and so end at a proxy.
pub(crate) fn remove_hop_headers(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed = listed.flat_map(|names| names.split(',')).map(str::trim);
    let named: Vec<HeaderName> = listed.filter_map(|name| name.parse().ok()).collect();
    let always = [
        header::CONNECTION,
        header::CONTENT_LENGTH,
        header::PROXY_AUTHENTICATE,
        header::PROXY_AUTHORIZATION,
        header::TE,
        header::TRAILER,
        header::TRANSFER_ENCODING,
        header::UPGRADE,
        const { HeaderName::from_static("keep-alive") },
    ];
    for name in always.into_iter().chain(named) {
        headers.remove(name);
    }
}
