//! A client's request, held as it came.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use bytestring::ByteString;
use http::Method;
use http::header::{self, HeaderMap, HeaderName};
use serde::de::IgnoredAny;

use crate::api::Api;
use crate::form::Form;
use crate::json::{JsonError, Object};
use crate::resume::Said;
use crate::tenancy::Tenancy;

/// The router's own headers, and those with which SGLang lets a caller set transfer fields.
const RESERVED_PREFIXES: [&str; 2] = ["x-warmlane-", "x-override-"];

/// With these, llm-d's sidecar on a decode worker is told which other hosts to contact.
const SIDECAR_HEADERS: [&str; 4] = [
    "x-prefiller-host-port",
    "x-encoder-hosts-ports",
    "x-data-parallel-host-port",
    "x-kv-cache-source-host-port",
];

/// A request to forward.
#[doc(alias = "Request")]
pub struct Call {
    api: Api,
    pub(crate) method: Method,
    /// The path of an [`Api::Other`].
    path: Option<Box<str>>,
    pub(crate) query: Option<String>,
    pub(crate) headers: HeaderMap,
    /// The JSON body. For any other kind of body, this holds the model that it names, if any.
    pub(crate) body: Object<ByteString>,
    pub(crate) encoding: Encoding,
    /// The name to send in place of the client's `model`.
    pub(crate) model: Option<Box<str>>,
    pub(crate) tenancy: Option<Arc<Tenancy>>,
    /// What the request's stream had said when it broke, if this is its continuation.
    pub(crate) said: Option<Arc<Said>>,
    body_len: usize,
    streamed: bool,
    _kept: Option<Claim>,
    pub(crate) reply_budget: ReplyBudget,
}

/// A share of a memory budget, which is given back on drop.
pub(crate) type Claim = Box<dyn Any + Send + Sync>;

/// The memory budget that a reply is held in, if there is one.
#[derive(Clone, Default)]
pub(crate) struct ReplyBudget(Option<Arc<dyn Fn(usize) -> Option<Claim> + Send + Sync>>);

impl ReplyBudget {
    /// Claims `bytes` more for the reply. Without a budget there is always room.
    pub(crate) fn reserve(&self, bytes: usize) -> Option<Claim> {
        match &self.0 {
            Some(reserve) => reserve(bytes),
            None => Some(Box::new(())),
        }
    }
}

/// Why a request is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The reply goes to the client.
    Relay,
    /// The request is the client's, and the router reads the reply for its ticket.
    Prefill,
    /// The router asks on its own account.
    Probe,
}

/// What kind of body a request came with.
pub(crate) enum Encoding {
    Json,
    Form(Form),
    Empty,
}

impl Call {
    /// A request to `api`. Of `headers`, those that concern only the client's own connection or
    /// the router are left out, and so are those that would stand in for transfer fields.
    ///
    /// # Errors
    /// If `body` is not a JSON object within the router's bounds.
    pub fn new(api: Api, mut headers: HeaderMap, body: Bytes) -> Result<Self, JsonError> {
        let body = Object::parse(ByteString::try_from(body).map_err(|_| JsonError::Encoding)?)?;
        remove_hop_headers(&mut headers, |name| {
            RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                || SIDECAR_HEADERS.contains(&name)
                // Replies are read on their way through, so they must not come compressed.
                || matches!(name, "host" | "expect" | "accept-encoding")
                || name == DP_RANK
        });
        Ok(Self {
            api,
            method: Method::POST,
            path: None,
            query: None,
            headers,
            body_len: body.text().len(),
            streamed: body.get("stream").is_some_and(is_truthy),
            body,
            encoding: Encoding::Json,
            model: None,
            tenancy: None,
            said: None,
            _kept: None,
            reply_budget: ReplyBudget::default(),
        })
    }

    /// A request to any other `path` of an engine. Its body may also be a multipart form, or empty.
    /// The caller must have checked that clients may reach that path.
    ///
    /// # Errors
    /// If `body` is none of these. A body that the router cannot read could hide transfer fields.
    pub fn to_route(
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Self, JsonError> {
        let body_len = body.len();
        let (encoding, json) = match Form::boundary(&headers) {
            _ if body.is_empty() => (Encoding::Empty, Bytes::from_static(b"{}")),
            Some(boundary) => {
                let form = Form::parse(boundary, body)?;
                let json = serde_json::json!({"model": form.model()}).to_string();
                (Encoding::Form(form), json.into())
            }
            None => (Encoding::Json, body),
        };
        let call = Self::new(Api::Other, headers, json)?;
        Ok(Self { method, path: Some(path.into()), encoding, body_len, ..call })
    }

    /// The same JSON request, without this one's claim on a budget.
    pub(crate) fn duplicate(&self) -> Self {
        Self {
            method: self.method.clone(),
            path: self.path.clone(),
            query: self.query.clone(),
            headers: self.headers.clone(),
            body: self.body.clone(),
            encoding: Encoding::Json,
            model: self.model.clone(),
            tenancy: self.tenancy.clone(),
            said: None,
            _kept: None,
            reply_budget: self.reply_budget.clone(),
            ..*self
        }
    }

    /// Sends `model` in place of the name that the client gave.
    #[must_use]
    pub fn with_model(mut self, model: &str) -> Self {
        self.model = Some(model.into());
        self
    }

    /// Forwards the URL's query too.
    #[must_use]
    pub fn with_query(mut self, query: Option<&str>) -> Self {
        self.query = query.map(str::to_owned);
        self
    }

    /// Keeps `claim` for as long as the body is held, such as a share of a memory budget.
    #[doc(alias = "with_guard")]
    #[must_use]
    pub fn holding(mut self, claim: impl Any + Send + Sync) -> Self {
        self._kept = Some(Box::new(claim));
        self
    }

    /// Counts a large reply that is not a stream in a memory budget. `reserve` is asked for so many
    /// more bytes before they are held, and what it gives is dropped with the last of those bytes. If
    /// it gives nothing, the rest of the reply is relayed as the client takes it.
    #[must_use]
    pub fn with_reply_budget<C: Any + Send + Sync>(
        mut self,
        reserve: impl Fn(usize) -> Option<C> + Send + Sync + 'static,
    ) -> Self {
        let claim = move |bytes| Some(Box::new(reserve(bytes)?) as Claim);
        self.reply_budget = ReplyBudget(Some(Arc::new(claim)));
        self
    }

    /// The API that was called.
    pub fn api(&self) -> Api {
        self.api
    }

    /// The path that was called.
    pub fn path(&self) -> &str {
        self.path.as_deref().unwrap_or(self.api.path())
    }

    /// The JSON body, as the client sent it. Of a form, this holds only `model`.
    pub fn body(&self) -> &Object<impl AsRef<str> + use<>> {
        &self.body
    }

    /// The size of the body as it came, in bytes.
    pub fn body_len(&self) -> usize {
        self.body_len
    }

    /// Whether the client asks for a stream.
    pub fn streamed(&self) -> bool {
        self.streamed
    }

    /// The most tokens that the client asks for, if it says.
    pub fn max_output_tokens(&self) -> Option<u64> {
        let keys = ["max_completion_tokens", "max_output_tokens", "max_tokens"];
        keys.iter().find_map(|key| self.body.read(key))
    }

    /// Whether the request makes one sequence, rather than several choices or a batch of prompts.
    pub fn is_one_sequence(&self) -> bool {
        self.body.read("n").unwrap_or(1) <= 1 && self.is_one_prompt()
    }

    /// Whether the request has one prompt, rather than a batch of them.
    pub fn is_one_prompt(&self) -> bool {
        let is_list = |json: &&str| {
            json.strip_prefix('[')
                .is_some_and(|rest| rest.trim_ascii_start().starts_with(['"', '[']))
        };
        let batch =
            self.body.get("prompt").filter(is_list).map(serde_json::from_str::<Vec<IgnoredAny>>);
        batch.and_then(Result::ok).is_none_or(|all| all.len() <= 1)
    }

    /// Whether the request is for a response that the engine goes on with after it has answered.
    pub fn is_background(&self) -> bool {
        self.api == Api::Responses && self.body.get("background").is_some_and(is_truthy)
    }

    /// Whether the request reads a response that the engine has stored.
    pub(crate) fn retrieves_response(&self) -> bool {
        let rest = self.path().strip_prefix(Api::Responses.path());
        self.method == Method::GET && rest.is_some_and(|rest| rest.starts_with('/'))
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
    let word = json.trim_matches('"');
    ["true", "1", "yes", "on", "t", "y"].iter().any(|one| word.eq_ignore_ascii_case(one))
}

/// Removes the headers that describe one connection, and so end at a proxy, and those whose names
/// `also` picks.
pub(crate) fn remove_hop_headers(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed = listed.flat_map(|names| names.split(',')).map(str::trim);
    let mut unwanted: Vec<HeaderName> = listed.filter_map(|name| name.parse().ok()).collect();
    let ends_here = |name: &str| {
        matches!(
            name,
            "connection"
                | "content-length"
                | "keep-alive"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    unwanted.extend(
        headers.keys().filter(|name| ends_here(name.as_str()) || also(name.as_str())).cloned(),
    );
    for name in unwanted {
        headers.remove(name);
    }
}
