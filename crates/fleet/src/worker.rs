//! One engine behind one URL.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use warmlane_core::{BlockSize, EngineKind, PoolRole};
use warmlane_scheduler::{Knowledge, Scheduler};

use crate::diagnosis::{caching_off, events_off};
use crate::health::Health;
use crate::{Code, EventCounts, Evidence, Facts, Problem, Rank, Signal, State, WorkerSpec};

/// A worker of a [`Fleet`](crate::Fleet).
pub struct Worker {
    name: Arc<str>,
    spec: WorkerSpec,
    strikes: u32,
    suspected: Notify,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    health: Health,
    facts: Option<Arc<Facts>>,
    ranks: Vec<Arc<Rank>>,
    /// Found by others, and kept until they withdraw them.
    raised: BTreeMap<Code, Problem>,
    /// The kinds of problem that have been warned of and are not over.
    warned: Vec<Code>,
}

/// A worker at one moment, with its ranks added up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Its name.
    pub name: Arc<str>,
    /// Its URL.
    pub url: String,
    /// Its pool.
    pub role: PoolRole,
    /// Its health.
    pub state: State,
    /// What discovery found, once it has answered.
    pub facts: Option<Arc<Facts>>,
    /// The block size in use.
    pub block_size: Option<BlockSize>,
    /// Whether its index comes from its events alone.
    pub exact: bool,
    /// Requests booked there.
    pub active_requests: u32,
    /// The KV blocks that they occupy.
    pub active_blocks: f64,
    /// Their prompt tokens that are still to be computed.
    pub prefill_tokens: u64,
    /// Blocks that the router believes it has cached.
    pub indexed_blocks: usize,
    /// What its event streams have carried.
    pub events: EventCounts,
    /// What keeps cache routing from working on it.
    pub problems: Vec<Problem>,
}

impl Worker {
    pub(crate) fn new(spec: WorkerSpec, strikes: u32) -> Self {
        let name = spec.name().into();
        Self { name, spec, strikes, suspected: Notify::new(), inner: Mutex::default() }
    }

    /// Its name, which is unique in the fleet.
    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// How it was configured.
    pub fn spec(&self) -> &WorkerSpec {
        &self.spec
    }

    /// Whether it gets new requests.
    pub fn state(&self) -> State {
        self.inner.lock().health.state()
    }

    /// Whether it answers, draining or not.
    pub fn is_up(&self) -> bool {
        self.inner.lock().health.is_up()
    }

    /// What discovery found.
    pub fn facts(&self) -> Option<Arc<Facts>> {
        self.inner.lock().facts.clone()
    }

    /// Its data-parallel ranks; none before it is enrolled.
    pub fn ranks(&self) -> Vec<Arc<Rank>> {
        self.inner.lock().ranks.clone()
    }

    /// Sends it nothing new from now on. Its running requests go on.
    pub fn drain(&self) {
        self.change_health(Health::drain);
    }

    /// Completes when a request has failed on it, so that a probe can follow at once.
    pub async fn suspected(&self) {
        self.suspected.notified().await;
    }

    /// Lists `problem` until it is withdrawn.
    pub fn raise(&self, problem: Problem) {
        self.inner.lock().raised.insert(problem.code(), problem);
    }

    /// Withdraws a problem that [`raise`](Self::raise) listed.
    pub fn withdraw(&self, code: Code) {
        self.inner.lock().raised.remove(&code);
    }

    /// Its problems now, one of each kind. Each is logged once when it appears and once when it is
    /// over. Call this a few times a second.
    pub fn review(&self) -> Vec<Problem> {
        let mut inner = self.inner.lock();
        let mut problems = self.find_problems(&inner);
        problems.sort_by_key(Problem::code);
        problems.dedup_by_key(|problem| problem.code());
        let codes: Vec<Code> = problems.iter().map(Problem::code).collect();
        let worker = &*self.name;
        for problem in problems.iter().filter(|problem| !inner.warned.contains(&problem.code())) {
            tracing::warn!(worker, code = problem.code().as_str(), "{}", problem.message());
        }
        // While it is away, its other problems are out of sight rather than over.
        let away = codes == [Code::Unreachable];
        let (kept, over): (Vec<Code>, Vec<Code>) =
            inner.warned.iter().filter(|code| !codes.contains(code)).partition(|_| away);
        for code in over {
            tracing::info!(worker, code = code.as_str(), "the problem is over");
        }
        inner.warned = [kept, codes].concat();
        problems
    }

    /// Its state, load and problems.
    pub fn report(&self) -> Report {
        let problems = self.review();
        let inner = self.inner.lock();
        let exact = |rank: &Arc<Rank>| rank.knowledge() == Knowledge::Events;
        let mut report = Report {
            name: self.name.clone(),
            url: self.spec.address.to_string(),
            role: self.spec.role,
            state: inner.health.state(),
            facts: inner.facts.clone(),
            block_size: inner.ranks.first().map(|rank| rank.layout().block_size()),
            exact: !inner.ranks.is_empty() && inner.ranks.iter().all(exact),
            active_requests: 0,
            active_blocks: 0.0,
            prefill_tokens: 0,
            indexed_blocks: 0,
            events: EventCounts::default(),
            problems,
        };
        for rank in &inner.ranks {
            let load = rank.seat().load();
            report.active_requests += load.active_requests;
            report.active_blocks += load.active_blocks;
            report.prefill_tokens += load.prefill_tokens;
            report.indexed_blocks += load.indexed_blocks;
            report.events.add(rank.counts());
        }
        report
    }

    fn find_problems(&self, inner: &Inner) -> Vec<Problem> {
        if let Some(why) = inner.health.complaint() {
            let message = format!("{why}. Check that the engine is running, and its URL");
            return vec![Problem::new(Code::Unreachable, message)];
        }
        let mut problems: Vec<Problem> = inner.raised.values().cloned().collect();
        // A decode worker is chosen by load, so the state of its cache is nobody's problem.
        let Some(facts) = inner.facts.as_ref().filter(|_| self.spec.role != PoolRole::Decode)
        else {
            return problems;
        };
        if facts.prefix_caching == Some(false) {
            problems.push(caching_off(facts.engine, "the engine says so"));
            return problems;
        }
        if inner.ranks.iter().any(|rank| rank.socket().is_none()) {
            problems.extend(events_off(facts.engine));
        }
        let speaking = inner.ranks.iter().filter(|rank| rank.counts().stored > 0).count();
        let tokens_differ = inner.raised.contains_key(&Code::TokenizerMismatch);
        for rank in &inner.ranks {
            let another_speaks = speaking > usize::from(rank.counts().stored > 0);
            problems.extend(rank.review(another_speaks, tokens_differ, self.strikes));
        }
        problems
    }

    /// Takes `facts`, and returns whether that gave it new ranks in place of the old.
    pub(crate) fn enrol(&self, facts: Facts, pool: &Scheduler) -> bool {
        let mut inner = self.inner.lock();
        let renewed = inner.facts.as_ref().is_none_or(|known| !known.same_engine(&facts));
        if renewed {
            inner.leave();
            let join = |rank| Arc::new(Rank::join(pool, &self.name, &facts, rank));
            inner.ranks = facts.ranks.iter().take(Facts::MAX_RANKS as usize).map(join).collect();
            inner.offer_seats();
        }
        inner.facts = Some(Arc::new(facts));
        renewed
    }

    pub(crate) fn leave(&self) {
        let mut inner = self.inner.lock();
        inner.health.drain();
        inner.leave();
    }

    pub(crate) fn observe(&self, signal: Signal, replaceable: bool) {
        if matches!(signal, Signal::Unreachable(_)) {
            self.forget_estimates();
        }
        self.change_health(|health| health.observe(signal, replaceable, Instant::now()));
    }

    pub(crate) fn suspect(&self) {
        self.suspected.notify_one();
    }

    pub(crate) fn weigh(&self, dp_rank: u32, evidence: &Evidence<'_>) {
        let mut inner = self.inner.lock();
        inner.health.observe(Signal::RequestServed, true, Instant::now());
        let rank = inner.ranks.iter().find(|rank| rank.target().dp_rank() == dp_rank);
        if let Some(rank) = rank.filter(|_| self.spec.role != PoolRole::Decode) {
            rank.weigh(evidence);
        }
    }

    /// An engine that refuses connections has lost its cache. Ranks with events learn that from
    /// their stream, which can also tell a restart from a broken network.
    fn forget_estimates(&self) {
        let inner = self.inner.lock();
        if inner.health.is_up() {
            inner.ranks.iter().filter(|rank| rank.socket().is_none()).for_each(|rank| rank.reset());
        }
    }

    fn change_health(&self, change: impl FnOnce(&mut Health)) {
        let mut inner = self.inner.lock();
        let before = inner.health.state();
        change(&mut inner.health);
        let state = inner.health.state();
        if state != before {
            inner.offer_seats();
            let engine = inner.facts.as_ref().map(|facts| facts.engine).map(EngineKind::as_str);
            tracing::info!(worker = &*self.name, engine, "worker is {}", state.as_str());
        }
    }
}

impl Inner {
    fn offer_seats(&self) {
        let available = self.health.state() == State::Healthy;
        self.ranks.iter().for_each(|rank| rank.seat().set_available(available));
    }

    /// Others may hold a rank a little longer, so it is closed here and not left to its drop.
    fn leave(&mut self) {
        self.ranks.drain(..).for_each(|rank| rank.seat().set_available(false));
    }
}
