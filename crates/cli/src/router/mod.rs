//! Joins the crates into a running router.

mod dns;
mod events;
mod feed;
mod ports;
mod replication;
mod restore;
mod saver;
mod supervisor;
mod tokenizers;
mod workers;

use std::sync::Arc;

use anyhow::Context;
use tokio::task::JoinHandle;
use warmlane_engines::Engines;
use warmlane_fleet::Fleet;
use warmlane_frontend::Frontend;
use warmlane_host::{Host, SkipRule};
use warmlane_observe::Recorder;
use warmlane_scheduler::{Scheduler, policy_named};

pub(crate) use self::ports::Ports;
use self::replication::Replication;
use self::tokenizers::ModelTokenizers;
use self::workers::Workers;
use crate::config::Settings;

/// What every worker's supervisor works with.
pub(crate) struct Shared {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) engines: Engines,
    pub(crate) tokenizers: Arc<ModelTokenizers>,
    pub(crate) replication: Arc<Replication>,
}

/// A router that follows its workers until it is dropped. [`Ports`] serve it.
pub(crate) struct Router {
    pub(crate) shared: Arc<Shared>,
    pub(crate) frontend: Arc<Frontend>,
    recorder: Arc<Recorder>,
    workers: Arc<Workers>,
}

impl Router {
    pub(crate) fn start(settings: &Settings) -> anyhow::Result<Self> {
        Self::assemble(fleet_for(settings), Replication::start(settings)?, settings)
    }

    /// A router that meets no replica and touches no state folder, whatever the settings say.
    pub(crate) fn start_on(fleet: Fleet, settings: &Settings) -> anyhow::Result<Self> {
        Self::assemble(fleet, Replication::default(), settings)
    }

    fn assemble(
        fleet: Fleet,
        replication: Replication,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let (fleet, replication) = (replication.share(fleet), Arc::new(replication));
        let (fleet, recorder) = (Arc::new(fleet), Arc::new(Recorder::new()));
        let engines = Engines::new(settings.engines()?);
        let tokenizers = Arc::new(ModelTokenizers::new(settings.prompts.clone()));
        let host = Host::new(engines.clone())
            .with_observer(recorder.clone())
            .with_monitor(fleet.clone())
            .with_retries(settings.routing.retries)
            .with_skip_rule(settings.routing.skip_remote_prefill.then(SkipRule::default));
        let shared =
            Arc::new(Shared { fleet, engines, tokenizers, replication: replication.clone() });
        let workers = Arc::new(Workers::new(shared.clone()));
        let mut frontend = Frontend::new(shared.fleet.clone(), Arc::new(host), recorder.clone())
            .with_tokenizers(shared.tokenizers.clone())
            .with_membership(workers.clone())
            .with_gauges(move |gauges| replication.add_gauges(gauges))
            .with_limits(settings.limits());
        if let Some(context) = crate::logging::trace_context() {
            frontend = frontend.with_trace_context(context);
        }
        let router = Self { shared, frontend: Arc::new(frontend), recorder, workers };
        router.reconfigure(settings)?;
        Ok(router)
    }

    /// Takes the settings that can change while the router runs.
    pub(crate) fn reconfigure(&self, settings: &Settings) -> anyhow::Result<()> {
        self.workers.configure(settings.workers().cloned().collect()).context("worker")?;
        self.frontend.set_access(settings.access());
        Ok(())
    }

    /// The names of the settings that [`reconfigure`](Self::reconfigure) takes.
    pub(crate) const RELOADABLE: [&str; 4] = ["worker", "api-key", "admin-token", "ignore-hints"];
}

/// An empty fleet whose pools have the configured policy and queue.
pub(crate) fn fleet_for(settings: &Settings) -> Fleet {
    let settings = settings.clone();
    Fleet::new(move |_model, role| {
        let policy = policy_named(&settings.routing.policy, &settings.policy_settings());
        Scheduler::new(settings.pool(role), policy.expect("the flag takes only known names"))
    })
}

/// A task that ends when this is dropped.
pub(crate) struct Task(JoinHandle<()>);

impl Task {
    pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(task))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
