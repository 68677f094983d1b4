//! The state that a server loses when it crashes.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use warmlane_prompt::Tokenizer;

use super::config::ServerConfig;
use super::controls::Controls;
use super::rank::Rank;
use super::rooms::Rooms;
use super::store::ResponseStore;

pub(super) struct Process {
    pub(super) config: ServerConfig,
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) controls: Arc<Controls>,
    pub(super) ranks: Vec<Arc<Rank>>,
    pub(super) rooms: Arc<Rooms>,
    pub(super) responses: ResponseStore,
    /// `None` once the server has crashed.
    tasks: Mutex<Option<JoinSet<()>>>,
}

impl Process {
    pub(super) fn new(mut config: ServerConfig, controls: Arc<Controls>) -> Self {
        let tokenizer = config.tokenizer.get_or_insert_with(|| Arc::new(Tokenizer::builtin()));
        let tokenizer = Arc::clone(tokenizer);
        let rank = |index| Arc::new(Rank::new(index, &config, &controls));
        Self {
            tokenizer,
            ranks: (0..config.ranks).map(rank).collect(),
            rooms: Arc::new(Rooms::new(&config)),
            responses: ResponseStore::default(),
            tasks: Mutex::new(Some(JoinSet::new())),
            config,
            controls,
        }
    }

    /// Runs `task` until it ends or the process does.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = self.tasks.lock().as_mut() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn(task);
        }
    }

    pub(super) fn take_tasks(&self) -> Option<JoinSet<()>> {
        self.tasks.lock().take()
    }
}
