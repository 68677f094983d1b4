//! The set of workers, and the pools that they form.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use warmlane_core::{PoolRole, Target};
use warmlane_scheduler::{Schedule, Scheduler};

use crate::catalog::{Catalog, Group};
use crate::{Evidence, Facts, Monitor, Route, RouteError, Signal, State, Worker, WorkerSpec};

const MAX_WORKERS: usize = 16_384;
const DEFAULT_STRIKES: u32 = 3;

type PoolKey = (Arc<str>, PoolRole);
type MakePool = dyn Fn(&str, PoolRole) -> Scheduler + Send + Sync;
type WrapPool = dyn Fn(Arc<dyn Schedule>) -> Arc<dyn Schedule> + Send + Sync;

/// Every worker, and one scheduler for each model and role among them.
pub struct Fleet {
    make_pool: Box<MakePool>,
    wrap_pool: Box<WrapPool>,
    strikes: u32,
    workers: RwLock<BTreeMap<Arc<str>, Arc<Worker>>>,
    /// Also held through each change of membership, so that catalogs are built in order.
    pools: Mutex<BTreeMap<PoolKey, Scheduler>>,
    catalog: RwLock<Catalog>,
}

/// Why a worker was not added.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddError {
    /// The name is taken.
    #[error("there is already a worker named {0:?}")]
    NameTaken(String),
    /// The fleet is at its bound.
    #[error("the fleet already has {MAX_WORKERS} workers")]
    Full,
}

impl Fleet {
    /// An empty fleet. `make_pool` is called for a model and role when its first worker enrols.
    pub fn new(make_pool: impl Fn(&str, PoolRole) -> Scheduler + Send + Sync + 'static) -> Self {
        Self {
            make_pool: Box::new(make_pool),
            wrap_pool: Box::new(|pool| pool),
            strikes: DEFAULT_STRIKES,
            workers: RwLock::default(),
            pools: Mutex::default(),
            catalog: RwLock::default(),
        }
    }

    /// Reports a problem on its first sign. That suits a check with chosen prompts; on real
    /// traffic it would raise false alarms.
    #[must_use]
    pub fn without_patience(mut self) -> Self {
        self.strikes = 1;
        self
    }

    /// Has requests reach each pool through what `wrap` makes of it, such as a pool that tells other
    /// routers of its bookings. It is called again whenever the workers or their models change.
    #[must_use]
    pub fn with_pool_wrapper(
        mut self,
        wrap: impl Fn(Arc<dyn Schedule>) -> Arc<dyn Schedule> + Send + Sync + 'static,
    ) -> Self {
        self.wrap_pool = Box::new(wrap);
        self
    }

    /// Adds a worker. It is `starting` until it has been enrolled and has passed a probe.
    pub fn add(&self, spec: WorkerSpec) -> Result<Arc<Worker>, AddError> {
        let worker = Arc::new(Worker::new(spec, self.strikes));
        let mut workers = self.workers.write();
        if workers.contains_key(worker.name()) {
            return Err(AddError::NameTaken(worker.name().to_string()));
        }
        if workers.len() >= MAX_WORKERS {
            return Err(AddError::Full);
        }
        workers.insert(worker.name().clone(), worker.clone());
        Ok(worker)
    }

    /// Takes a worker out of the fleet. Its running requests go on.
    pub fn remove(&self, name: &str) -> Option<Arc<Worker>> {
        let mut pools = self.pools.lock();
        let worker = self.workers.write().remove(name)?;
        worker.leave();
        self.rebuild_catalog(&mut pools);
        Some(worker)
    }

    /// Seats `worker`'s ranks in their pool, or brings its model names up to date. Returns whether
    /// it has new [`ranks`](Worker::ranks), whose event streams then need following.
    pub fn enrol(&self, worker: &Arc<Worker>, facts: Facts) -> bool {
        let mut pools = self.pools.lock();
        let is_member = self.worker(worker.name()).is_some_and(|held| Arc::ptr_eq(&held, worker));
        let is_news = worker.facts().is_none_or(|known| *known != facts);
        let Some(model) = facts.base_model().filter(|_| is_member && is_news) else {
            return false;
        };
        let pool = pools
            .entry((model.id.as_str().into(), worker.spec().role))
            .or_insert_with_key(|(model, role)| (self.make_pool)(model, *role));
        let renewed = worker.enrol(facts, pool);
        self.rebuild_catalog(&mut pools);
        renewed
    }

    /// Tells `worker` of something that bears on its health.
    pub fn signal(&self, worker: &Worker, signal: Signal) {
        let matters = matches!(signal, Signal::RequestFailed(_)) || !worker.is_up();
        worker.observe(signal, matters && self.has_stand_in(worker));
    }

    /// The worker called `name`.
    pub fn worker(&self, name: &str) -> Option<Arc<Worker>> {
        self.workers.read().get(name).cloned()
    }

    /// Every worker, by name.
    pub fn workers(&self) -> Vec<Arc<Worker>> {
        self.workers.read().values().cloned().collect()
    }

    /// Every pool, with its model and role.
    pub fn pools(&self) -> Vec<(Arc<str>, PoolRole, Scheduler)> {
        let pools = self.pools.lock();
        pools.iter().map(|((model, role), pool)| (model.clone(), *role, pool.clone())).collect()
    }

    /// How to serve `model`. A request may name none while only one is served.
    pub fn route(&self, model: Option<&str>) -> Result<Arc<Route>, RouteError> {
        self.catalog.read().find(model)
    }

    /// The routes of every model name, in order of name.
    pub fn routes(&self) -> Vec<Arc<Route>> {
        self.catalog.read().routes()
    }

    fn has_stand_in(&self, worker: &Worker) -> bool {
        let pool = pool_of(worker);
        self.workers.read().values().any(|other| {
            other.name() != worker.name()
                && other.state() == State::Healthy
                && pool_of(other) == pool
        })
    }

    fn rebuild_catalog(&self, pools: &mut BTreeMap<PoolKey, Scheduler>) {
        let mut groups: BTreeMap<Arc<str>, Group> = BTreeMap::new();
        let mut in_use = BTreeMap::new();
        for worker in self.workers() {
            let (Some(key), Some(facts)) = (pool_of(&worker), worker.facts()) else { continue };
            let group = groups
                .entry(key.0.clone())
                .or_insert_with(|| Group { pools: crate::Pools::default(), workers: Vec::new() });
            group.workers.push((worker.name().clone(), facts.models.clone()));
            if let Some(pool) = pools.remove(&key) {
                let wrapped = (self.wrap_pool)(Arc::new(pool.clone()));
                group.pools = std::mem::take(&mut group.pools).with(key.1, wrapped);
                in_use.insert(key, pool);
            }
        }
        *pools = in_use;
        let catalog = Catalog::new(&groups);
        *self.catalog.write() = catalog;
    }
}

fn pool_of(worker: &Worker) -> Option<PoolKey> {
    Some((worker.facts()?.base_model()?.id.as_str().into(), worker.spec().role))
}

impl Monitor for Fleet {
    fn failed(&self, target: &Target, signal: Signal) {
        if let Some(worker) = self.worker(target.worker()) {
            self.signal(&worker, signal);
            worker.suspect();
        }
    }

    fn served(&self, target: &Target, evidence: Evidence<'_>) {
        if let Some(worker) = self.worker(target.worker()) {
            worker.weigh(target.dp_rank(), &evidence);
        }
    }
}
