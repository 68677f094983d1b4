//! Looks after one worker: finds out what it is, follows its events, and probes it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use warmlane_core::EngineKind;
use warmlane_engines::{DiscoveryError, Endpoint};
use warmlane_fleet::{AddError, Facts, Fault, State, Worker, WorkerSpec};

use crate::rank::Follower;
use crate::services::Services;
use crate::task::Task;
use crate::tokenizers::Vetting;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// Each of SGLang's health checks generates a token, so it is asked less often.
const SGLANG_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// The time between probes while a worker is down, and the least time between any two.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// How long a worker that has come up is kept out of use while its snapshots are restored.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it is kept out of use after that, while its events are read.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// How often an engine whose event socket is away is asked whether the socket has moved.
const REDISCOVERY_INTERVAL: Duration = Duration::from_secs(10);

/// A worker under one set of settings, and the way to reach it.
#[derive(Clone)]
struct Subject {
    worker: Arc<Worker>,
    endpoint: Arc<Endpoint>,
}

/// The same engine under its former name, which serves until the new name has had its first probe.
type Predecessor = Arc<Mutex<Option<Supervised>>>;

/// A worker that is in the fleet until this is dropped.
pub(crate) struct Supervised {
    services: Arc<Services>,
    subject: watch::Sender<Subject>,
    predecessor: Predecessor,
    _task: Task,
}

impl Supervised {
    pub(crate) fn start(
        services: &Arc<Services>,
        spec: WorkerSpec,
        ready: bool,
        predecessor: Option<Self>,
    ) -> Result<Self, AddError> {
        let worker = services.fleet.add(spec)?;
        worker.set_ready(ready);
        if predecessor.as_ref().is_some_and(|old| old.worker().state() == State::Draining) {
            worker.drain();
        }
        let endpoint = services.engines.add(worker.name().clone(), worker.spec().address.clone());
        let subject = watch::Sender::new(Subject { worker, endpoint });
        let predecessor = Arc::new(Mutex::new(predecessor));
        let task = supervise(services.clone(), subject.subscribe(), predecessor.clone());
        Ok(Self { services: services.clone(), subject, predecessor, _task: Task::spawn(task) })
    }

    pub(crate) fn worker(&self) -> Arc<Worker> {
        self.subject.borrow().worker.clone()
    }

    /// Takes the worker's present settings and readiness. It goes on serving while it is discovered
    /// anew under changed settings.
    pub(crate) fn update(&self, spec: &WorkerSpec, ready: bool) {
        let Subject { worker: before, mut endpoint } = self.subject.borrow().clone();
        before.set_ready(ready);
        if !ready {
            // Otherwise the engine would go on getting requests under its former name.
            *self.predecessor.lock() = None;
        }
        if before.spec() == spec {
            return;
        }
        let Some(worker) = self.services.fleet.reconfigure(spec.clone()) else { return };
        if spec.address != before.spec().address {
            endpoint = self.services.engines.add(worker.name().clone(), spec.address.clone());
        }
        tracing::info!(worker = &**worker.name(), "worker has new settings");
        self.subject.send_replace(Subject { worker, endpoint });
    }

    /// Hands back each predecessor whose name `is_listed` again. They are still serving.
    pub(crate) fn take_predecessors(&self, is_listed: impl Fn(&str) -> bool + Copy) -> Vec<Self> {
        let mut predecessor = self.predecessor.lock();
        let Some(old) = &*predecessor else { return Vec::new() };
        let mut taken = old.take_predecessors(is_listed);
        taken.extend(predecessor.take_if(|old| is_listed(old.worker().name())));
        taken
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        // The task ends a little later, and must not keep a name taken until then.
        *self.predecessor.lock() = None;
        let (Services { fleet, engines, tokenizers, .. }, worker) =
            (&*self.services, self.worker());
        fleet.remove(worker.name());
        engines.remove(worker.name());
        tokenizers.keep_those_of(fleet);
        tracing::info!(worker = &**worker.name(), "worker is removed");
    }
}

async fn supervise(
    services: Arc<Services>,
    mut subjects: watch::Receiver<Subject>,
    predecessor: Predecessor,
) {
    // The followers outlast a change of settings, as the ranks that they feed may too.
    let mut followers = Vec::new();
    let mut vetting = Vetting::default();
    loop {
        let subject = subjects.borrow_and_update().clone();
        let Subject { worker, endpoint } = &subject;
        let mut prober = Prober {
            services: &services,
            worker,
            endpoint,
            followers: &mut followers,
            is_discovered: false,
            rediscovered: None,
        };
        let probe = async {
            loop {
                prober.check().await;
                *predecessor.lock() = None;
                prober.pause().await;
            }
        };
        let review = async {
            loop {
                worker.review();
                sleep(REVIEW_INTERVAL).await;
            }
        };
        let vet = async {
            loop {
                vetting.step(&services.tokenizers, worker, endpoint).await;
                sleep(REVIEW_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            changed = subjects.changed() => if changed.is_err() { return },
            _ = async { tokio::join!(probe, review, vet) } => {}
        }
    }
}

struct Prober<'a> {
    services: &'a Services,
    worker: &'a Arc<Worker>,
    endpoint: &'a Endpoint,
    followers: &'a mut Vec<Follower>,
    /// Whether the worker has been discovered under its present settings.
    is_discovered: bool,
    /// When the engine was last asked about an event socket that is still away.
    rediscovered: Option<Instant>,
}

impl Prober<'_> {
    async fn check(&mut self) {
        let mut result = self.endpoint.check_health().await;
        if result.is_ok() && self.worker.is_up() && !self.is_discovered {
            // The settings have changed. A wrong URL can pass `/health`, but not this.
            result = self.discover().await.map_err(Fault::from);
            return self.services.fleet.probed(self.worker, result);
        }
        if result.is_ok() && self.worker.is_up() {
            self.services.fleet.probed(self.worker, result);
            // If this fails because the worker has, the next probe will show it.
            let _ = self.refresh().await;
            return;
        }
        // An ejected worker has not been away, so what is known of it still holds.
        if result.is_ok() && !self.worker.is_ejected() {
            result = self.bring_up().await;
        }
        self.services.fleet.probed(self.worker, result);
    }

    async fn pause(&self) {
        sleep(RETRY_INTERVAL).await;
        if self.worker.is_up() && self.is_discovered {
            let is_sglang = self.worker.facts().is_some_and(|f| f.engine == EngineKind::Sglang);
            let interval = if is_sglang { SGLANG_PROBE_INTERVAL } else { PROBE_INTERVAL };
            let _ = timeout(interval - RETRY_INTERVAL, self.worker.suspected()).await;
        }
    }

    /// Discovers a worker that was not in use, and gives its index a moment to fill.
    async fn bring_up(&mut self) -> Result<(), Fault> {
        self.discover().await?;
        let restored = join_all(self.followers.iter_mut().map(Follower::restored));
        let _ = timeout(RESTORE_TIMEOUT, restored).await;
        let caught_up = join_all(self.followers.iter_mut().map(Follower::caught_up));
        let _ = timeout(CATCH_UP_TIMEOUT, caught_up).await;
        Ok(())
    }

    /// Notices new adapters, and an engine that was replaced between two probes.
    async fn refresh(&mut self) -> Result<(), DiscoveryError> {
        if !self.worker.ranks().iter().any(|rank| rank.events_are_away()) {
            self.rediscovered = None;
        } else if self.rediscovered.is_none_or(|last| last.elapsed() >= REDISCOVERY_INTERVAL) {
            self.rediscovered = Some(Instant::now());
            return self.discover().await;
        }
        if let Some(known) = self.worker.facts()
            && let Some(facts) = self.endpoint.refresh_models(&known).await?
        {
            self.enrol(facts);
            return Ok(());
        }
        self.discover().await
    }

    async fn discover(&mut self) -> Result<(), DiscoveryError> {
        let facts = self.endpoint.discover(self.worker.spec()).await?;
        self.enrol(facts);
        self.is_discovered = true;
        Ok(())
    }

    fn enrol(&mut self, facts: Facts) {
        let Services { fleet, tokenizers, replication, .. } = self.services;
        let model = facts.base_model().map(|card| card.id.clone()).unwrap_or_default();
        if fleet.enrol(self.worker, facts) {
            // The old followers go first, since replicas know a rank by its name alone.
            self.followers.clear();
            let follow = |rank| Follower::start(rank, &model, replication);
            self.followers.extend(self.worker.ranks().into_iter().map(follow));
            tokenizers.keep_those_of(fleet);
        }
    }
}
