//! One worker, as an HTTP server.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use http::{Method, StatusCode, Uri};
use parking_lot::{Mutex, RwLock};
use warmlane_core::EngineKind;
use warmlane_fleet::{Address, Cause, Facts, Fault};
use warmlane_host::{Failure, Usage};

use crate::answer::Answer;
use crate::api::Api;
use crate::backend::EnginesConfig;
use crate::call::{Call, DP_RANK, Encoding, Purpose};
use crate::liveness::{Liveness, Owed};
use crate::reply::Reply;
use crate::stored::ResponseId;
use crate::stream::{CacheFigure, Payload, ReplyEdits};
use crate::tokenize::TokenizeLimit;
use crate::transport::{Dialer, Origin, Outgoing, Spliced, TransportError};

const JSON: &str = "application/json";
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// SGLang's health check generates a token, and so waits its turn behind real requests.
const SGLANG_PROBE_TIMEOUT: Duration = Duration::from_secs(25);
/// vLLM's metrics take some 60 kB for each rank.
const MAX_PROBE_REPLY_BYTES: usize = 64 << 20;
const SGLANG_BOOTSTRAP_PORT: u16 = 8998;

/// A worker's HTTP side: its pooled connections, and how to speak to it.
pub struct Endpoint {
    address: Address,
    pub(crate) origin: Arc<Origin>,
    authorization: Option<HeaderValue>,
    dialect: RwLock<Dialect>,
    /// What the last whole discovery found.
    pub(crate) discovered: Mutex<Option<Facts>>,
    pub(crate) liveness: Liveness,
    /// The worker refused the router's key when last asked.
    pub(crate) locked_out: AtomicBool,
    /// The engine reports cached tokens only on a hit.
    pub(crate) omits_misses: AtomicBool,
    pub(crate) tokenizing: TokenizeLimit,
}

/// What discovery found that sending depends on.
#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    pub(crate) engine: EngineKind,
    pub(crate) ranks: u32,
    /// Above 0 on one node of a larger vLLM deployment, whose requests count from its own first rank.
    first_rank: u32,
    pub(crate) bootstrap_port: u16,
}

impl Endpoint {
    pub(crate) fn new(address: Address, config: &EnginesConfig) -> Arc<Self> {
        let dialect = Dialect {
            engine: EngineKind::Generic,
            ranks: 1,
            first_rank: 0,
            bootstrap_port: SGLANG_BOOTSTRAP_PORT,
        };
        let origin = Origin::new(Dialer::new(address.tls(), address.host(), address.port()));
        Arc::new_cyclic(|this| Self {
            address,
            origin,
            authorization: config.authorization.clone(),
            dialect: RwLock::new(dialect),
            discovered: Mutex::default(),
            liveness: Liveness::new(this.clone(), config.stall_timeout),
            locked_out: false.into(),
            omits_misses: false.into(),
            tokenizing: TokenizeLimit::default(),
        })
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    pub(crate) fn dialect(&self) -> Dialect {
        *self.dialect.read()
    }

    /// Speaks to this worker as to `predecessor`, until discovery says otherwise.
    pub(crate) fn inherit_dialect(&self, predecessor: &Self) {
        *self.dialect.write() = predecessor.dialect();
    }

    pub(crate) fn adopt(&self, facts: &Facts) {
        self.liveness.adopt(facts);
        let numbers = || facts.ranks.iter().map(|rank| rank.dp_rank);
        let (first_rank, last_rank) = (numbers().min().unwrap_or(0), numbers().max().unwrap_or(0));
        *self.dialect.write() = Dialect {
            engine: facts.engine,
            ranks: (last_rank - first_rank).saturating_add(1),
            first_rank,
            bootstrap_port: facts.bootstrap_port.unwrap_or(SGLANG_BOOTSTRAP_PORT),
        };
    }

    /// Sends `call` with `body` to one rank.
    pub(crate) async fn forward(
        self: &Arc<Self>,
        call: &Call,
        body: Spliced,
        dp_rank: u32,
        purpose: Purpose,
        read_timeout: Duration,
    ) -> Result<Reply, Failure<Answer>> {
        let path = match (self.address.prefix(), &call.query) {
            ("", None) if call.api() != Api::Other => Ok(Uri::from_static(call.api().path())),
            (_, None) => self.uri(call.path()),
            (_, Some(query)) => self.uri(&format!("{}?{query}", call.path())),
        };
        let path =
            path.map_err(|error| Failure::caused_by(Cause::ClientError, error.to_string()))?;
        let headers = || self.completed(self.headers_for(call, dp_rank), purpose);
        let method = call.method.clone();
        let owed = Owed::by_rank(self, dp_rank, call);
        let stall = Some(owed.stall());
        let outgoing = Outgoing { method, path, headers: &headers, body, read_timeout, stall };
        let (head, exchange) = self.origin.send(outgoing).await?;
        let mut reply =
            Reply::begin(call, purpose, head, exchange, owed, self.address.host()).await?;
        reply.edits.cache_figure = self.cache_figure(call);
        Ok(reply)
    }

    /// The headers with which `call` goes to one rank, but for the workers' key.
    pub(crate) fn headers_for(&self, call: &Call, dp_rank: u32) -> HeaderMap {
        let mut headers = call.headers.clone();
        // The engine is told what the router took the body for, whatever the client called it.
        let declared = headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
        let content_type = match &call.encoding {
            Encoding::Form(form) => form.content_type(),
            Encoding::Json if !declared.is_some_and(|kind| kind.starts_with(JSON.as_bytes())) => {
                Some(HeaderValue::from_static(JSON))
            }
            Encoding::Json | Encoding::Empty => None,
        };
        if let Some(value) = content_type {
            headers.insert(CONTENT_TYPE, value);
        }
        headers.extend(self.rank_header(dp_rank));
        headers
    }

    fn rank_header(&self, dp_rank: u32) -> Option<(HeaderName, HeaderValue)> {
        let Dialect { ranks, first_rank, .. } = self.dialect();
        (ranks > 1).then(|| (DP_RANK, dp_rank.saturating_sub(first_rank).into()))
    }

    /// How to take the count of cached tokens in this worker's reply to `call`.
    pub(crate) fn cache_figure(&self, call: &Call) -> CacheFigure {
        if call.bypasses_cache() {
            CacheFigure::Meaningless
        } else if self.omits_misses.load(Ordering::Relaxed) {
            CacheFigure::AbsentOnAMiss
        } else {
            CacheFigure::AsReported
        }
    }

    /// Asks on the router's own account: a POST if there is a JSON `body`, or else a GET.
    pub(crate) async fn ask(
        &self,
        path: &str,
        body: Option<Bytes>,
    ) -> Result<(StatusCode, Bytes), TransportError> {
        let is_sglang = self.dialect().engine == EngineKind::Sglang;
        let read_timeout = if is_sglang { SGLANG_PROBE_TIMEOUT } else { PROBE_TIMEOUT };
        self.ask_within(path, body, None, read_timeout).await
    }

    /// Like [`ask`](Self::ask), for an answer that may be silent for `read_timeout`, and is one
    /// rank's to give if `dp_rank` is set.
    pub(crate) async fn ask_within(
        &self,
        path: &str,
        body: Option<Bytes>,
        dp_rank: Option<u32>,
        read_timeout: Duration,
    ) -> Result<(StatusCode, Bytes), TransportError> {
        let headers = || {
            let json = body.is_some().then(|| (CONTENT_TYPE, HeaderValue::from_static(JSON)));
            let rank = dp_rank.and_then(|dp_rank| self.rank_header(dp_rank));
            self.completed(json.into_iter().chain(rank).collect(), Purpose::Probe)
        };
        let outgoing = Outgoing {
            method: if body.is_some() { Method::POST } else { Method::GET },
            path: self.uri(path).map_err(|error| TransportError::Broken(error.to_string()))?,
            headers: &headers,
            body: body.clone().unwrap_or_default().into(),
            read_timeout,
            stall: None,
        };
        let whole_exchange = async {
            let (head, exchange) = self.origin.send(outgoing).await?;
            Ok((head.status, exchange.read_all(MAX_PROBE_REPLY_BYTES).await?))
        };
        let limit = read_timeout.saturating_mul(2);
        let timed = tokio::time::timeout(limit, whole_exchange).await;
        timed.unwrap_or(Err(TransportError::TimedOut(limit)))
    }

    /// The tokens that the stored response `id` comes to, prompt and output together, or `None` if
    /// this engine does not have it. A response that is still running gives 0.
    ///
    /// # Errors
    /// If the engine does not answer, or answers with an error of its own.
    pub async fn stored_tokens(&self, id: &ResponseId) -> Result<Option<u32>, Fault> {
        let path = format!("{}/{}", Api::Responses.path(), id.as_str());
        let (status, body) = self.ask(&path, None).await?;
        if status.is_server_error() {
            return Err(Fault::new(Cause::ServerError, format!("the engine answered {status}")));
        }
        let usage = Payload::parse(&body).map(|reply| reply.usage(ReplyEdits::default()));
        let Usage { prompt_tokens, output_tokens, .. } = usage.unwrap_or_default();
        let tokens = prompt_tokens.unwrap_or(0).saturating_add(output_tokens.unwrap_or(0));
        Ok(status.is_success().then_some(tokens))
    }

    fn uri(&self, path: &str) -> Result<Uri, http::uri::InvalidUri> {
        format!("{}{path}", self.address.prefix()).parse()
    }

    fn completed(&self, mut headers: HeaderMap, purpose: Purpose) -> HeaderMap {
        if let Some(authorization) = &self.authorization {
            headers.insert(AUTHORIZATION, authorization.clone());
        }
        if purpose == Purpose::Probe {
            headers.insert("x-warmlane-probe", HeaderValue::from_static("1"));
        }
        headers
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("address", &self.address).finish_non_exhaustive()
    }
}
