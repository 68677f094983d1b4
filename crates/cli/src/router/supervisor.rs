//! Looks after one worker: finds out what it is, follows its events, and probes it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use warmlane_core::EngineKind;
use warmlane_engines::{DiscoveryError, Endpoint, TransportError};
use warmlane_fleet::{AddError, Facts, Signal, Worker, WorkerSpec};

use super::events::Follower;
use super::{Shared, Task};

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// Each of SGLang's health checks generates a token.
const SGLANG_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// While a worker is down, and the least time between two probes.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// How long a worker that has come up is kept out of use while its events are read.
const CATCH_UP: Duration = Duration::from_secs(1);
/// And before that, while its snapshots are restored.
const RESTORE: Duration = Duration::from_secs(10);
/// How often an engine whose event socket is away is asked whether the socket has moved.
const REDISCOVERY_INTERVAL: Duration = Duration::from_secs(10);

/// A worker that is in the fleet until this is dropped.
pub(super) struct Supervised {
    shared: Arc<Shared>,
    name: Arc<str>,
    _task: Task,
}

impl Supervised {
    pub(super) fn start(shared: &Arc<Shared>, spec: WorkerSpec) -> Result<Self, AddError> {
        let worker = shared.fleet.add(spec)?;
        let name = worker.name().clone();
        let endpoint = shared.engines.add(name.clone(), worker.spec().address.clone());
        let supervisor = Supervisor {
            shared: shared.clone(),
            worker,
            endpoint,
            followers: Vec::new(),
            rediscovered: None,
        };
        Ok(Self { shared: shared.clone(), name, _task: Task::spawn(supervisor.run()) })
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        let Shared { fleet, engines, tokenizers, .. } = &*self.shared;
        engines.remove(&self.name);
        fleet.remove(&self.name);
        tokenizers.keep_those_of(fleet);
        tracing::info!(worker = &*self.name, "worker is removed");
    }
}

struct Supervisor {
    shared: Arc<Shared>,
    worker: Arc<Worker>,
    endpoint: Arc<Endpoint>,
    followers: Vec<Follower>,
    /// When it was last asked about an event socket that is still away.
    rediscovered: Option<Instant>,
}

impl Supervisor {
    async fn run(mut self) {
        let (shared, worker, endpoint) =
            (self.shared.clone(), self.worker.clone(), self.endpoint.clone());
        let review = async {
            loop {
                worker.review();
                sleep(REVIEW_INTERVAL).await;
            }
        };
        let vet = async {
            let mut vetted = None;
            loop {
                shared.tokenizers.vet(&worker, &endpoint, &mut vetted).await;
                sleep(REVIEW_INTERVAL).await;
            }
        };
        let probe = async {
            loop {
                self.check().await;
                self.pause().await;
            }
        };
        tokio::join!(review, vet, probe);
    }

    async fn check(&mut self) {
        let mut signal = self.endpoint.probe().await;
        if signal == Signal::ProbePassed && self.worker.is_up() {
            self.shared.fleet.signal(&self.worker, signal);
            // A failure here is the next probe's business.
            let _ = self.stay_informed().await;
            return;
        }
        if signal == Signal::ProbePassed {
            signal = match self.discover().await {
                Ok(()) => self.catch_up().await,
                Err(error @ DiscoveryError::Transport(TransportError::Connect(_))) => {
                    Signal::Unreachable(error.to_string())
                }
                Err(error) => Signal::ProbeFailed(error.to_string()),
            };
        }
        self.shared.fleet.signal(&self.worker, signal);
    }

    async fn pause(&self) {
        sleep(RETRY_INTERVAL).await;
        if self.worker.is_up() {
            let is_sglang = self.worker.facts().is_some_and(|f| f.engine == EngineKind::Sglang);
            let interval = if is_sglang { SGLANG_PROBE_INTERVAL } else { PROBE_INTERVAL };
            let _ = timeout(interval - RETRY_INTERVAL, self.worker.suspected()).await;
        }
    }

    /// Notices new adapters, and an engine that was replaced between two probes.
    async fn stay_informed(&mut self) -> Result<(), DiscoveryError> {
        if !self.worker.ranks().iter().any(|rank| rank.events_are_away()) {
            self.rediscovered = None;
        } else if self.rediscovered.is_none_or(|last| last.elapsed() >= REDISCOVERY_INTERVAL) {
            self.rediscovered = Some(Instant::now());
            return self.discover().await;
        }
        let Some(known) = self.worker.facts() else { return self.discover().await };
        match self.endpoint.refresh_models(&known).await? {
            Some(facts) => self.enrol(facts),
            None => self.discover().await?,
        }
        Ok(())
    }

    async fn discover(&mut self) -> Result<(), DiscoveryError> {
        let facts = self.endpoint.discover(self.worker.spec()).await?;
        self.enrol(facts);
        Ok(())
    }

    fn enrol(&mut self, facts: Facts) {
        let model = facts.base_model().map(|card| card.id.clone()).unwrap_or_default();
        if self.shared.fleet.enrol(&self.worker, facts) {
            let follow = |rank| Follower::start(rank, &model, &self.shared.replication);
            self.followers = self.worker.ranks().into_iter().map(follow).collect();
            self.shared.tokenizers.keep_those_of(&self.shared.fleet);
        }
    }

    async fn catch_up(&mut self) -> Signal {
        let _ = timeout(RESTORE, join_all(self.followers.iter_mut().map(Follower::restored))).await;
        let _ =
            timeout(CATCH_UP, join_all(self.followers.iter_mut().map(Follower::caught_up))).await;
        Signal::ProbePassed
    }
}
