//! Probes one worker, and keeps what is known of it up to date.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use warmlane_core::EngineKind;
use warmlane_engines::{DiscoveryError, Endpoint};
use warmlane_fleet::{Code, Facts, Fault, Problem, State, Worker};

use crate::rank::Follower;
use crate::services::Services;
use crate::task::Task;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// Each of SGLang's health checks generates a token, so it is asked less often.
const SGLANG_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// The time between probes while a worker is down, and the least time between any two.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long a worker that has come up is kept out of use while it describes itself.
const DISCOVERY_WAIT: Duration = Duration::from_secs(5);
/// How long it is kept out of use after that, while its snapshots are restored.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it is kept out of use after that, while its events are read.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the next probe of a worker in use is put off for an answer about its models.
const REFRESH_WAIT: Duration = Duration::from_secs(1);
/// How often an engine whose event socket is away is asked whether the socket has moved.
const REDISCOVERY_INTERVAL: Duration = Duration::from_secs(10);

/// How much has been found out about a worker under its present settings.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Discovered {
    Nothing,
    Models,
    All,
}

pub(crate) struct Prober<'a> {
    services: &'a Services,
    worker: &'a Arc<Worker>,
    endpoint: &'a Arc<Endpoint>,
    followers: &'a mut Vec<Follower>,
    discovered: Discovered,
    /// The question that the engine has yet to answer. It runs apart, so that it holds up no probe.
    inquiry: Option<Task<Result<Facts, DiscoveryError>>>,
    /// When the engine was last asked about an event socket that is still away.
    rediscovered: Option<Instant>,
}

impl<'a> Prober<'a> {
    pub(crate) fn new(
        services: &'a Services,
        worker: &'a Arc<Worker>,
        endpoint: &'a Arc<Endpoint>,
        followers: &'a mut Vec<Follower>,
    ) -> Self {
        let discovered = Discovered::Nothing;
        Self {
            services,
            worker,
            endpoint,
            followers,
            discovered,
            inquiry: None,
            rediscovered: None,
        }
    }

    pub(crate) async fn check(&mut self) {
        self.endpoint.set_has_peers(self.has_peers());
        let mut result = self.endpoint.check_health().await;
        if result.is_ok() && self.worker.is_up() && self.discovered == Discovered::Nothing {
            // The settings have changed. A wrong URL can pass `/health`, but not this.
            result = self.discover().await.map_err(Fault::from);
            return self.services.fleet.probed(self.worker, result);
        }
        if result.is_ok() && self.worker.is_up() {
            self.services.fleet.probed(self.worker, result);
            return self.refresh().await;
        }
        // An ejected worker has not been seen to go away. If it was replaced, `refresh` will notice.
        if result.is_ok() && !self.worker.is_ejected() {
            result = self.bring_up().await;
        }
        self.services.fleet.probed(self.worker, result);
    }

    pub(crate) async fn pause(&self) {
        sleep(RETRY_INTERVAL).await;
        if self.worker.is_up() && self.discovered != Discovered::Nothing {
            let is_sglang = self.worker.facts().is_some_and(|f| f.engine == EngineKind::Sglang);
            let interval = if is_sglang { SGLANG_PROBE_INTERVAL } else { PROBE_INTERVAL };
            let _ = timeout(interval - RETRY_INTERVAL, self.worker.suspected()).await;
        }
    }

    /// Whether another worker of this one's model is in use.
    fn has_peers(&self) -> bool {
        let (fleet, facts) = (&self.services.fleet, self.worker.facts());
        let Some(model) = facts.as_ref().and_then(|facts| facts.base_model()) else { return false };
        let is_peer = |name: &Arc<str>| {
            name != self.worker.name()
                && fleet.worker(name).is_some_and(|other| other.state() == State::Healthy)
        };
        fleet.routes_of(&model.id).iter().any(|route| route.workers().iter().any(is_peer))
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

    /// Finds out all about the worker, or at least its models, with which it can serve meanwhile.
    async fn discover(&mut self) -> Result<(), DiscoveryError> {
        self.inquire(None);
        let why = match Task::take_within(&mut self.inquiry, DISCOVERY_WAIT).await {
            Some(Ok(facts)) => {
                self.enrol(facts, Discovered::All);
                return Ok(());
            }
            Some(Err(DiscoveryError::Transport(error))) => error.to_string(),
            Some(Err(error)) => return Err(error),
            None => format!("it took over {DISCOVERY_WAIT:?}"),
        };
        let facts = self.endpoint.discover_models(self.worker.spec()).await?;
        let message = format!(
            "the engine has not described its cache ({why}), so it may be routed without its \
             events until it does. See whether it is overloaded, or a proxy before it is"
        );
        self.worker.raise(Problem::new(Code::DiscoveryIncomplete, message));
        self.enrol(facts, Discovered::Models);
        Ok(())
    }

    /// Notices new adapters, an engine that was replaced between two probes, and the end of a slow
    /// discovery.
    async fn refresh(&mut self) {
        if self.inquiry.is_none() {
            let is_known = self.discovered == Discovered::All && !self.is_rediscovery_due();
            self.inquire(if is_known { self.worker.facts() } else { None });
        }
        // If this fails because the worker has, the next probe will show it.
        if let Some(Ok(facts)) = Task::take_within(&mut self.inquiry, REFRESH_WAIT).await {
            self.enrol(facts, Discovered::All);
        }
    }

    fn is_rediscovery_due(&mut self) -> bool {
        if !self.worker.ranks().iter().any(|rank| rank.events_are_away()) {
            self.rediscovered = None;
            return false;
        }
        let is_due = self.rediscovered.is_none_or(|last| last.elapsed() >= REDISCOVERY_INTERVAL);
        if is_due {
            self.rediscovered = Some(Instant::now());
        }
        is_due
    }

    /// Begins to ask the engine what it is. While it serves the `known` model, that takes one question.
    fn inquire(&mut self, known: Option<Arc<Facts>>) {
        let (endpoint, worker) = (self.endpoint.clone(), self.worker.clone());
        self.inquiry = Some(Task::spawn(async move {
            if let Some(known) = known
                && let Some(facts) = endpoint.refresh_models(&known).await?
            {
                return Ok(facts);
            }
            endpoint.discover(worker.spec()).await
        }));
    }

    fn enrol(&mut self, facts: Facts, discovered: Discovered) {
        let Services { fleet, tokenizers, replication, .. } = self.services;
        let model = facts.base_model().map(|card| card.id.clone()).unwrap_or_default();
        if fleet.enrol(self.worker, facts) {
            // The old followers go first, since replicas know a rank by its name alone.
            self.followers.clear();
            let follow = |rank| Follower::start(rank, &model, replication);
            self.followers.extend(self.worker.ranks().into_iter().map(follow));
            tokenizers.keep_those_of(fleet);
        }
        self.discovered = discovered;
        if discovered == Discovered::All {
            self.worker.withdraw(Code::DiscoveryIncomplete);
        }
    }
}
