//! What the routes share, and the traits through which they reach the rest of the router.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use http::HeaderMap;
use parking_lot::RwLock;
use tokio::sync::Semaphore;
use tracing::Span;
use warmlane_core::EngineKind;
use warmlane_engines::{Answer, Call, Engines, Reply};
use warmlane_fleet::{AddError, Fleet, Route, Worker, WorkerSpec};
use warmlane_host::Serve;
use warmlane_observe::{Gauges, Observer, Recorder};
use warmlane_prompt::{EngineSettings, Tokenize};

use crate::access::Gatekeeper;
use crate::api_config::{Aliases, ApiConfig};
use crate::body::Budget;
use crate::intake::{ColdStarts, Lanes, TokenizeCounts};
use crate::stored::MAX_SEARCHES;
use crate::{Access, Limits, admin, public};

/// A host that forwards HTTP requests.
pub type HttpHost = dyn Serve<Request = Call, Reply = Reply, Answer = Answer>;

/// Ties a request's span to the trace in its headers, and puts the span's own context there for
/// the engine. Without one, `traceparent` is passed on as it came.
pub type TraceContext = dyn Fn(&Span, &mut HeaderMap) + Send + Sync;

type AddGauges = dyn Fn(&mut Gauges) + Send + Sync;

/// Finds a model's tokenizer. `()` has none.
pub trait Tokenizers: Send + Sync {
    /// The tokenizer of the base model called `model`.
    #[doc(alias = "get")]
    fn of(&self, model: &str) -> TokenizerState;

    /// Whether `model`'s tokenizer is known to make other tokens than its workers of kind `engine` do.
    /// Those workers are then asked for each prompt's ids.
    fn differs_from(&self, _model: &str, _engine: EngineKind) -> bool {
        false
    }

    /// The settings with which `model`'s workers of kind `engine` were started, where they matter.
    fn engine_settings(&self, _model: &str, _engine: EngineKind) -> Option<Arc<EngineSettings>> {
        None
    }
}

impl Tokenizers for () {
    fn of(&self, _: &str) -> TokenizerState {
        TokenizerState::Missing
    }
}

/// Whether a model has a tokenizer. Without one, its engines are asked for each prompt's ids, or else
/// its prompts are routed by their text.
#[derive(Clone)]
#[non_exhaustive]
pub enum TokenizerState {
    /// The tokenizer is on its way, and the router is not ready.
    Loading,
    /// The tokenizer has loaded.
    Ready(Arc<dyn Tokenize>),
    /// The tokenizer failed to load.
    Missing,
}

impl fmt::Debug for TokenizerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Loading => "Loading",
            Self::Ready(_) => "Ready",
            Self::Missing => "Missing",
        })
    }
}

/// Starts and stops following workers, for the admin API.
pub trait Membership: Send + Sync {
    /// Adds a worker, which joins once it answers.
    ///
    /// # Errors
    /// If another worker has the name, or the fleet is full.
    fn add(&self, spec: WorkerSpec) -> Result<(), AddError>;

    /// Removes the worker called `name`, and says whether there was one.
    fn remove(&self, name: &str) -> bool;
}

/// The state behind both ports.
pub struct Frontend {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) host: Arc<HttpHost>,
    pub(crate) recorder: Arc<Recorder>,
    /// Hears of the requests that are turned away before they reach the host.
    pub(crate) observer: Arc<dyn Observer>,
    pub(crate) tokenizers: Arc<dyn Tokenizers>,
    pub(crate) tokenize_counts: TokenizeCounts,
    pub(crate) engines: Option<Engines>,
    /// Bounds how many requests search the workers for a stored response at once.
    pub(crate) searches: Semaphore,
    pub(crate) api: ApiConfig,
    pub(crate) membership: Option<Arc<dyn Membership>>,
    pub(crate) trace_context: Option<Box<TraceContext>>,
    pub(crate) more_gauges: Vec<Box<AddGauges>>,
    pub(crate) limits: Limits,
    pub(crate) budget: Arc<Budget>,
    pub(crate) lanes: Lanes,
    pub(crate) cold_starts: ColdStarts,
    access: RwLock<Arc<Gatekeeper>>,
    /// These begin as those of `api`, and can change.
    aliases: RwLock<Arc<Aliases>>,
    closing: AtomicBool,
    awaits_listing: AtomicBool,
}

impl Frontend {
    /// A frontend with default limits, no keys and no tokenizers. `recorder` should be the host's
    /// observer, so that the admin API can show its decisions.
    pub fn new(fleet: Arc<Fleet>, host: Arc<HttpHost>, recorder: Arc<Recorder>) -> Self {
        let limits = Limits::default();
        Self {
            fleet,
            host,
            observer: recorder.clone(),
            recorder,
            tokenizers: Arc::new(()),
            tokenize_counts: TokenizeCounts::default(),
            engines: None,
            searches: Semaphore::new(MAX_SEARCHES),
            api: ApiConfig::default(),
            membership: None,
            trace_context: None,
            more_gauges: Vec::new(),
            limits,
            budget: Budget::new(&limits),
            lanes: Lanes::new(limits.threads),
            cold_starts: ColdStarts::default(),
            access: RwLock::default(),
            aliases: RwLock::default(),
            closing: AtomicBool::new(false),
            awaits_listing: AtomicBool::new(false),
        }
    }

    /// Tells `observer`, in place of the recorder, of the requests that are turned away before they
    /// reach the host. `observer` should be the host's own observer.
    #[must_use]
    pub fn with_observer(self, observer: Arc<dyn Observer>) -> Self {
        Self { observer, ..self }
    }

    /// Tokenizes prompts with `tokenizers`.
    #[must_use]
    pub fn with_tokenizers(self, tokenizers: Arc<dyn Tokenizers>) -> Self {
        Self { tokenizers, ..self }
    }

    /// Lets the frontend talk to workers itself, through the `engines` that the host sends through.
    /// The frontend needs that to have them tokenize prompts, to find stored responses, and to forward the
    /// routes that are not scheduled.
    #[must_use]
    pub fn with_engines(self, engines: Engines) -> Self {
        Self { engines: Some(engines), ..self }
    }

    /// Adds aliases, forwarded routes and browser origins to the public port.
    #[must_use]
    pub fn with_api(self, api: ApiConfig) -> Self {
        self.set_aliases(&api);
        Self { api, ..self }
    }

    /// Lets the admin API add and remove workers.
    #[must_use]
    pub fn with_membership(self, membership: Arc<dyn Membership>) -> Self {
        Self { membership: Some(membership), ..self }
    }

    /// Joins requests to their callers' traces.
    #[must_use]
    pub fn with_trace_context(self, context: Box<TraceContext>) -> Self {
        Self { trace_context: Some(context), ..self }
    }

    /// Has `add` put figures of its own into each scrape of `/metrics`.
    #[must_use]
    pub fn with_gauges(mut self, add: impl Fn(&mut Gauges) + Send + Sync + 'static) -> Self {
        self.more_gauges.push(Box::new(add));
        self
    }

    /// Bounds request bodies by `limits`.
    #[must_use]
    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, budget: Budget::new(&limits), lanes: Lanes::new(limits.threads), ..self }
    }

    /// Sets who may do what, from the next request on. The tenants' weights are for the pools to
    /// [know](warmlane_scheduler::Scheduler::set_tenants).
    pub fn set_access(&self, access: Access) {
        let mut in_force = self.access.write();
        *in_force = Arc::new(in_force.successor(access));
    }

    /// Replaces the aliases with those of `api`, from the next request on.
    pub fn set_aliases(&self, api: &ApiConfig) {
        *self.aliases.write() = Arc::new(api.aliases.clone());
    }

    /// Makes `/ready` fail from now on, so that load balancers turn away before the port closes.
    pub fn begin_closing(&self) {
        self.closing.store(true, Ordering::Relaxed);
    }

    /// Records whether a source has yet to list its workers. Until it has, having none is no sign that
    /// the fleet has scaled to zero, and `/ready` waits for a worker.
    pub fn set_awaits_listing(&self, awaits: bool) {
        self.awaits_listing.store(awaits, Ordering::Relaxed);
    }

    /// The OpenAI API, `/health` and `/ready`.
    pub fn public_routes(self: &Arc<Self>) -> Router {
        public::routes(self.clone())
    }

    /// The admin API, `/metrics` and the page.
    pub fn admin_routes(self: &Arc<Self>) -> Router {
        admin::routes(self.clone())
    }

    /// Why no request could be served just now, or [wait](ApiConfig::with_cold_start_wait) to be.
    pub fn not_ready(&self) -> Option<&'static str> {
        if self.is_closing() {
            return Some("the router is shutting down");
        }
        if self.scales_from_zero() && !self.awaits_listing.load(Ordering::Relaxed) {
            return None;
        }
        let mut servable = self.fleet.routes();
        servable.retain(|route| route.pools().can_serve());
        let loading = |model| matches!(self.tokenizers.of(model), TokenizerState::Loading);
        if servable.is_empty() {
            Some("no worker is available")
        } else if servable.iter().all(|route| loading(route.model())) {
            Some("the tokenizer is loading")
        } else {
            None
        }
    }

    /// The workers of `route`, beginning with any one of them.
    pub(crate) fn workers_in_random_order(
        &self,
        route: &Route,
    ) -> impl Iterator<Item = Arc<Worker>> {
        let names = route.workers();
        let (later, first) = names.split_at(fastrand::usize(..=names.len().saturating_sub(1)));
        first.iter().chain(later).filter_map(|name| self.fleet.worker(name))
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.closing.load(Ordering::Relaxed)
    }

    pub(crate) fn access(&self) -> Arc<Gatekeeper> {
        self.access.read().clone()
    }

    pub(crate) fn aliases(&self) -> Arc<Aliases> {
        self.aliases.read().clone()
    }
}

impl fmt::Debug for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frontend").field("limits", &self.limits).finish_non_exhaustive()
    }
}
