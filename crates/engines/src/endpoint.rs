//! One worker, as an HTTP server.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use http::{Method, StatusCode, Uri};
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use tokio::time::Instant;
use warmlane_core::EngineKind;
use warmlane_fleet::{Address, Cause, Facts, Fault, Signal};
use warmlane_host::{Failure, Usage};

use crate::DiscoveryError;
use crate::answer::Answer;
use crate::api::Api;
use crate::call::{Call, DP_RANK, Encoding, Purpose};
use crate::reply::Reply;
use crate::stored::ResponseId;
use crate::stream::{CacheFigure, Payload, ReplyEdits};
use crate::tokenize::TokenizeLimit;
use crate::transport::{Dialer, HUNG_AFTER, Origin, Outgoing, TransportError};

const JSON: &str = "application/json";
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// SGLang's health check generates a token, and so waits its turn behind real requests.
const SGLANG_PROBE_TIMEOUT: Duration = Duration::from_secs(25);
/// vLLM's metrics take some 60 kB for each rank.
const MAX_PROBE_REPLY_BYTES: usize = 64 << 20;
const PROBES_UNTIL_HUNG: u64 = 3;
const SGLANG_BOOTSTRAP_PORT: u16 = 8998;

/// A worker's HTTP side: its pooled connections, and how to speak to it.
pub struct Endpoint {
    address: Address,
    origin: Arc<Origin>,
    authorization: Option<HeaderValue>,
    dialect: RwLock<Dialect>,
    /// When the worker's probes began to fail, and how many have.
    failing: Mutex<Option<(Instant, u64)>>,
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
    pub(crate) fn new(address: Address, authorization: Option<HeaderValue>) -> Self {
        let dialect = Dialect {
            engine: EngineKind::Generic,
            ranks: 1,
            first_rank: 0,
            bootstrap_port: SGLANG_BOOTSTRAP_PORT,
        };
        let origin = Origin::new(Dialer::new(address.tls(), address.host(), address.port()));
        Self {
            address,
            origin,
            authorization,
            dialect: RwLock::new(dialect),
            failing: Mutex::default(),
            locked_out: false.into(),
            omits_misses: false.into(),
            tokenizing: TokenizeLimit::default(),
        }
    }

    /// Asks whether the worker is alive, and closes connections that have been idle too long.
    ///
    /// A worker that has hung, whose machine has vanished, or that has stopped its engine and only its
    /// listener, never closes its connections. Once its probes have failed for a while, the requests on
    /// which it has been silent as long are failed.
    ///
    /// # Errors
    /// If the worker does not answer, answers with a server error, or refuses the router's key.
    pub async fn check_health(&self) -> Result<(), Fault> {
        self.origin.sweep();
        let began = Instant::now();
        let result = match self.ask("/health", None).await {
            // A server without this route has still shown that it is there.
            Ok((status, _)) if !status.is_server_error() => Ok(()),
            Ok((status, _)) => {
                Err(Fault::new(Cause::ServerError, format!("/health answered {status}")))
            }
            Err(error) if !error.cause().was_sent() => Err(error.into()),
            Err(error) => Err(Fault::new(error.cause(), format!("/health failed: {error}"))),
        };
        let has_sent_data = self.origin.take_activity();
        match result.as_ref().map_err(Fault::cause) {
            Err(Cause::Shortage) => {}
            Ok(()) => *self.failing.lock() = None,
            // An engine that has closed its listener and is finishing its streams is draining.
            Err(Cause::Refused) if has_sent_data => *self.failing.lock() = None,
            Err(_) => self.count_failed_probe(began),
        }
        // `/health` needs no key, so it says nothing of one that has stopped working.
        if self.locked_out.load(Ordering::Relaxed)
            && let Err(error @ DiscoveryError::Unauthorized(_)) = self.list_models().await
        {
            return Err(error.into());
        }
        result
    }

    /// [`check_health`](Self::check_health), as a [`Signal`].
    pub async fn probe(&self) -> Signal {
        match self.check_health().await {
            Ok(()) => Signal::ProbePassed,
            Err(fault) if matches!(fault.cause(), Cause::Refused | Cause::Unreachable) => {
                Signal::Unreachable(fault.to_string())
            }
            Err(fault) => Signal::ProbeFailed(fault.to_string()),
        }
    }

    fn count_failed_probe(&self, began: Instant) {
        let mut failing = self.failing.lock();
        let (since, count) = failing.get_or_insert((began, 0));
        *count += 1;
        if *count >= PROBES_UNTIL_HUNG && since.elapsed() >= HUNG_AFTER {
            self.origin.abort_hung();
        }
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
        &self,
        call: &Call,
        body: Bytes,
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
        let Dialect { ranks, first_rank, .. } = self.dialect();
        let local_rank = (ranks > 1).then(|| dp_rank.saturating_sub(first_rank));
        let headers = || {
            let mut headers = self.completed(call.headers.clone(), purpose);
            // The engine is told what the router took the body for, whatever the client called it.
            let declared = headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
            let content_type = match &call.encoding {
                Encoding::Form(form) => form.content_type(),
                Encoding::Json
                    if !declared.is_some_and(|kind| kind.starts_with(JSON.as_bytes())) =>
                {
                    Some(HeaderValue::from_static(JSON))
                }
                Encoding::Json | Encoding::Empty => None,
            };
            if let Some(value) = content_type {
                headers.insert(CONTENT_TYPE, value);
            }
            headers.extend(local_rank.map(|rank| (DP_RANK, HeaderValue::from(rank))));
            headers
        };
        let method = call.method.clone();
        let outgoing = Outgoing { method, path, headers: &headers, body, read_timeout };
        let (head, exchange) = self.origin.send(outgoing).await?;
        let mut reply = Reply::begin(call, purpose, head, exchange, self.address.host()).await?;
        reply.edits.cache_figure = if call.bypasses_cache() {
            CacheFigure::Meaningless
        } else if self.omits_misses.load(Ordering::Relaxed) {
            CacheFigure::AbsentOnAMiss
        } else {
            CacheFigure::AsReported
        };
        Ok(reply)
    }

    /// Asks on the router's own account: a POST if there is a JSON `body`, or else a GET.
    pub(crate) async fn ask(
        &self,
        path: &str,
        body: Option<Bytes>,
    ) -> Result<(StatusCode, Bytes), TransportError> {
        let is_sglang = self.dialect().engine == EngineKind::Sglang;
        let read_timeout = if is_sglang { SGLANG_PROBE_TIMEOUT } else { PROBE_TIMEOUT };
        let headers = || {
            let json = body.is_some().then(|| (CONTENT_TYPE, HeaderValue::from_static(JSON)));
            self.completed(json.into_iter().collect(), Purpose::Probe)
        };
        let outgoing = Outgoing {
            method: if body.is_some() { Method::POST } else { Method::GET },
            path: self.uri(path).map_err(|error| TransportError::Broken(error.to_string()))?,
            headers: &headers,
            body: body.clone().unwrap_or_default(),
            read_timeout,
        };
        let whole_exchange = async {
            let (head, exchange) = self.origin.send(outgoing).await?;
            Ok((head.status, exchange.read_all(MAX_PROBE_REPLY_BYTES).await?))
        };
        let limit = 2 * read_timeout;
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

    /// Like [`ask`](Self::ask), with `None` for a route that is absent or gives something else.
    pub(crate) async fn ask_json<T: serde::de::DeserializeOwned>(
        &self,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Option<T>, TransportError> {
        let (status, reply) = self.ask(path, body.map(|json| json.to_string().into())).await?;
        if matches!(status.as_u16(), 502..=504) {
            // Taking this for an absent route would lose the engine's events for good.
            return Err(TransportError::Broken(format!("{path} answered {status}")));
        }
        Ok(status.is_success().then(|| serde_json::from_slice(&reply).ok()).flatten())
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
