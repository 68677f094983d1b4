//! One engine behind one URL.

mod review;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use warmlane_core::{EngineKind, PoolRole};
use warmlane_scheduler::Scheduler;

use crate::ejection::Ejection;
use crate::health::{DownFor, Health, Outcome};
use crate::outlier::History;
use crate::{Address, Cause, Code, Evidence, Facts, Problem, Rank, State, WorkerSpec};

/// A pool's model and role.
pub(crate) type PoolKey = (Arc<str>, PoolRole);

/// A worker of a [`Fleet`](crate::Fleet).
pub struct Worker {
    name: Arc<str>,
    spec: WorkerSpec,
    /// The failed checks that make a problem.
    threshold: u32,
    // A change of settings makes a new `Worker`, which shares these two with the old one.
    suspected: Arc<Notify>,
    inner: Arc<Mutex<Inner>>,
}

#[derive(Default)]
struct Inner {
    health: Health,
    enrolment: Option<Enrolment>,
    ranks: Vec<Arc<Rank>>,
    /// The problems that others have found, until they withdraw them.
    raised: BTreeMap<Code, Problem>,
    /// The kinds of problem that have been warned of and are not over.
    warned: Vec<Code>,
    engine_tokenizes: bool,
    stalled_ranks: Vec<u32>,
}

/// What discovery found, where it found it, and the pool that this put the worker in.
struct Enrolment {
    facts: Arc<Facts>,
    address: Address,
    pool: PoolKey,
}

impl Worker {
    pub(crate) fn new(spec: WorkerSpec, threshold: u32) -> Self {
        let name = spec.name().into();
        Self { name, spec, threshold, suspected: Arc::default(), inner: Arc::default() }
    }

    pub(crate) fn with_spec(&self, spec: WorkerSpec) -> Self {
        let (suspected, inner) = (self.suspected.clone(), self.inner.clone());
        Self { name: self.name.clone(), spec, threshold: self.threshold, suspected, inner }
    }

    /// The worker's name, which is unique in the fleet.
    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// How the worker was configured.
    pub fn spec(&self) -> &WorkerSpec {
        &self.spec
    }

    /// Whether the worker gets new requests.
    pub fn state(&self) -> State {
        self.inner.lock().health.state()
    }

    /// Whether the worker answers its probes, whether or not it is draining or ready.
    pub fn is_up(&self) -> bool {
        self.inner.lock().health.is_up()
    }

    /// Whether the worker passes its probes, and is down only because it has failed requests.
    pub fn is_ejected(&self) -> bool {
        matches!(self.inner.lock().health.down_for(), Some(DownFor::Ejected(_)))
    }

    /// Whether the worker is so new that nothing has been found out about it, good or bad.
    pub fn is_undiscovered(&self) -> bool {
        let inner = self.inner.lock();
        inner.enrolment.is_none() && inner.health.down_for().is_none()
    }

    /// What discovery found.
    pub fn facts(&self) -> Option<Arc<Facts>> {
        Some(self.inner.lock().enrolment.as_ref()?.facts.clone())
    }

    /// The model whose pools the worker is in, as [`Route::model`](crate::Route::model) names it.
    pub fn model(&self) -> Option<Arc<str>> {
        self.pool().map(|(model, _)| model)
    }

    /// The worker's data-parallel ranks. There are none before it is enrolled.
    pub fn ranks(&self) -> Vec<Arc<Rank>> {
        self.inner.lock().ranks.clone()
    }

    /// Takes these data-parallel ranks out of use, and puts the others back.
    pub fn set_stalled_ranks(&self, dp_ranks: Vec<u32>) {
        let mut inner = self.inner.lock();
        if inner.stalled_ranks != dp_ranks {
            inner.stalled_ranks = dp_ranks;
            inner.update_availability();
        }
    }

    /// Sends the worker nothing new from now on. The requests that it is running go on, and so does
    /// its index.
    pub fn drain(&self) {
        self.change_health(|health| health.draining = true);
    }

    /// Undoes [`drain`](Self::drain).
    pub fn undrain(&self) {
        self.change_health(|health| health.draining = false);
    }

    /// Records whether the source that lists the worker holds it ready. A worker that is not ready
    /// gets no requests, and keeps its index.
    pub fn set_ready(&self, ready: bool) {
        self.change_health(|health| health.not_ready = !ready);
    }

    /// Records whether this worker's prompts are tokenized by an engine, because the router's own
    /// tokenizer is missing or wrong. A raised [`Code::TokenizerMismatch`] then leaves the index exact.
    pub fn set_engine_tokenizes(&self, engine_tokenizes: bool) {
        let mut inner = self.inner.lock();
        if engine_tokenizes && !inner.engine_tokenizes {
            for rank in &inner.ranks {
                rank.forget_token_checks();
            }
        }
        inner.engine_tokenizes = engine_tokenizes;
    }

    /// What [`set_engine_tokenizes`](Self::set_engine_tokenizes) last recorded.
    pub fn engine_tokenizes(&self) -> bool {
        self.inner.lock().engine_tokenizes
    }

    /// Completes when a request has failed on the worker, so that a probe can follow at once.
    ///
    /// # Cancel safety
    /// A failure that comes while nobody waits completes the next call.
    pub async fn suspected(&self) {
        self.suspected.notified().await;
    }

    pub(crate) fn pool(&self) -> Option<PoolKey> {
        Some(self.inner.lock().enrolment.as_ref()?.pool.clone())
    }

    /// Whether enrolling with `facts` would change nothing.
    pub(crate) fn is_enrolled_with(&self, facts: &Facts) -> bool {
        self.inner.lock().enrolment.as_ref().is_some_and(|known| {
            *known.facts == *facts
                && known.address == self.spec.address
                && known.pool.1 == self.spec.role
        })
    }

    /// Takes `facts`. If they describe other caches than before, the worker gets new ranks in
    /// `scheduler`, and the old ones are returned for the caller to close.
    pub(crate) fn enrol(
        &self,
        facts: Facts,
        pool: PoolKey,
        scheduler: &Scheduler,
    ) -> Option<Vec<Arc<Rank>>> {
        let mut inner = self.inner.lock();
        let keeps_ranks = inner.enrolment.as_ref().is_some_and(|known| {
            known.facts.same_caches(&facts)
                && known.address == self.spec.address
                && known.pool == pool
        });
        let mut replaced = None;
        if keeps_ranks {
            for rank in &inner.ranks {
                rank.set_capacity(facts.kv_tokens);
            }
        } else {
            let join = |rank| Arc::new(Rank::join(scheduler, &self.name, &facts, rank));
            let ranks = facts.ranks.iter().take(Facts::MAX_RANKS as usize).map(join).collect();
            replaced = Some(std::mem::replace(&mut inner.ranks, ranks));
            inner.update_availability();
        }
        let address = self.spec.address.clone();
        inner.enrolment = Some(Enrolment { facts: Arc::new(facts), address, pool });
        replaced
    }

    pub(crate) fn leave(&self) {
        let mut inner = self.inner.lock();
        inner.health.draining = true;
        for rank in inner.ranks.drain(..) {
            rank.close();
        }
    }

    pub(crate) fn record(&self, outcome: Outcome, peers: &[History]) {
        if outcome.cause() == Some(Cause::Refused) {
            self.forget_estimates();
        }
        // An engine that restarts at once, or behind a proxy, never refuses a connection. The end of
        // its events hints at that, but may be the network's doing, so it earns only a trial.
        if matches!(outcome, Outcome::Probe(Ok(())))
            && self.ranks().iter().fold(false, |any, rank| any | rank.take_hang_up())
        {
            self.with_ejection(|ejection| ejection.bring_trial_forward(Instant::now()));
        }
        self.change_health(|health| health.record(outcome, peers, Instant::now()));
    }

    /// Reads or changes the record of the worker's requests, in ways that leave its state as it is.
    pub(crate) fn with_ejection<T>(&self, act: impl FnOnce(&mut Ejection) -> T) -> T {
        act(&mut self.inner.lock().health.ejection)
    }

    /// The worker's results, if it is in use in `pool`.
    pub(crate) fn history_in(&self, pool: &PoolKey) -> Option<History> {
        let inner = self.inner.lock();
        let is_there = inner.enrolment.as_ref().is_some_and(|known| known.pool == *pool);
        (is_there && inner.health.state() == State::Healthy)
            .then(|| inner.health.ejection.history())
    }

    pub(crate) fn suspect(&self) {
        self.suspected.notify_one();
    }

    pub(crate) fn served(&self, dp_rank: u32, evidence: &Evidence<'_>) {
        let mut inner = self.inner.lock();
        inner.health.record(Outcome::Request(Ok(())), &[], Instant::now());
        if self.spec.role != PoolRole::Decode
            && let Some(rank) = inner.ranks.iter().find(|rank| rank.target().dp_rank() == dp_rank)
        {
            rank.served(evidence);
        }
    }

    /// An engine that refuses connections has lost its cache. Ranks with events learn that from
    /// their stream, which can also tell a restart from a broken network.
    fn forget_estimates(&self) {
        let inner = self.inner.lock();
        if matches!(inner.health.down_for(), Some(DownFor::NoAnswer(fault)) if fault.cause() == Cause::Refused)
        {
            return;
        }
        for rank in inner.ranks.iter().filter(|rank| rank.socket().is_none()) {
            rank.reset();
        }
    }

    fn change_health(&self, change: impl FnOnce(&mut Health)) {
        let mut inner = self.inner.lock();
        let (state_before, was_up) = (inner.health.state(), inner.health.is_up());
        change(&mut inner.health);
        let state = inner.health.state();
        if state != state_before || inner.health.is_up() != was_up {
            inner.update_availability();
        }
        if state != state_before {
            let engine = inner.facts().map(|facts| facts.engine).map(EngineKind::as_str);
            // The request that happened to tip the balance is no part of this row.
            tracing::info!(parent: None, worker = &*self.name, engine, "worker is {}", state.as_str());
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Inner {
    fn facts(&self) -> Option<&Arc<Facts>> {
        self.enrolment.as_ref().map(|enrolment| &enrolment.facts)
    }

    fn update_availability(&self) {
        let state = self.health.state();
        for rank in &self.ranks {
            if self.stalled_ranks.contains(&rank.target().dp_rank()) {
                rank.seat().set_available(false);
            } else if state == State::Draining && self.health.is_up() && !self.health.not_ready {
                // Conversations that the engine has stored can go on nowhere else.
                rank.seat().set_draining();
            } else {
                rank.seat().set_available(state == State::Healthy);
            }
        }
    }
}
