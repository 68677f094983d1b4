//! One tokenizer for each model that the fleet serves.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::watch;
use warmlane_core::EngineKind;
use warmlane_fleet::Fleet;
use warmlane_frontend::{TokenizerState, Tokenizers};
use warmlane_prompt::{EngineSettings, Tokenizer};

use super::config::TokenizerConfig;
use super::consensus::Consensus;
use super::load::{Model, load};
use crate::task::Task;

/// The wait before another try at a tokenizer that failed to load. It doubles with each failure.
const FIRST_RETRY: Duration = Duration::from_secs(15);
const LONGEST_RETRY: Duration = Duration::from_secs(900);

/// This is `None` while the first try is under way.
type Loaded = Option<Result<Arc<Tokenizer>, String>>;

pub(crate) struct ModelTokenizers {
    config: Arc<TokenizerConfig>,
    by_model: RwLock<HashMap<String, Entry>>,
}

struct Entry {
    /// Where the engine that the tokenizer was loaded for had its model from.
    source: Option<String>,
    loaded: watch::Receiver<Loaded>,
    by_engine: HashMap<EngineKind, Arc<Consensus>>,
    _loading: Task,
}

impl ModelTokenizers {
    pub(crate) fn new(config: TokenizerConfig) -> Self {
        Self { config: Arc::new(config), by_model: RwLock::default() }
    }

    /// Starts loading the tokenizers of the fleet's new models, and frees those of departed ones.
    pub(crate) fn keep_those_of(&self, fleet: &Fleet) {
        let mut by_model = self.by_model.write();
        let served = served_models(fleet);
        // A name that now stands for other weights may stand for another tokenizer too.
        let sources = sources_in_use(fleet);
        by_model.retain(|name, entry| {
            served.contains_key(name)
                && sources.contains(&(name.as_str().into(), entry.source.clone()))
        });
        for (name, model) in served {
            by_model.entry(name).or_insert_with(|| {
                let source = model.source.clone();
                let (sender, loaded) = watch::channel(None);
                let _loading = Task::spawn(keep_trying(model, self.config.clone(), sender));
                Entry { source, loaded, by_engine: HashMap::new(), _loading }
            });
        }
    }

    pub(crate) fn loaded(&self, model: &str) -> Loaded {
        self.by_model.read().get(model)?.loaded.borrow().clone()
    }

    /// Where `model`'s workers of kind `engine` have their say, while the model is served.
    pub(super) fn consensus(&self, model: &str, engine: EngineKind) -> Option<Arc<Consensus>> {
        self.with_consensus(model, engine, Arc::clone).or_else(|| {
            Some(self.by_model.write().get_mut(model)?.by_engine.entry(engine).or_default().clone())
        })
    }

    fn with_consensus<T>(
        &self,
        model: &str,
        engine: EngineKind,
        read: impl FnOnce(&Arc<Consensus>) -> T,
    ) -> Option<T> {
        self.by_model.read().get(model)?.by_engine.get(&engine).map(read)
    }
}

impl Tokenizers for ModelTokenizers {
    fn of(&self, model: &str) -> TokenizerState {
        match self.loaded(model) {
            None => TokenizerState::Loading,
            Some(Ok(tokenizer)) => TokenizerState::Ready(tokenizer),
            Some(Err(_)) => TokenizerState::Missing,
        }
    }

    fn differs_from(&self, model: &str, engine: EngineKind) -> bool {
        self.with_consensus(model, engine, |consensus| consensus.differs()).unwrap_or(false)
    }

    fn engine_settings(&self, model: &str, engine: EngineKind) -> Option<Arc<EngineSettings>> {
        self.with_consensus(model, engine, |consensus| consensus.settings.read().clone())?
    }
}

/// Each model that is served, with each source that its workers name.
fn sources_in_use(fleet: &Fleet) -> HashSet<(Arc<str>, Option<String>)> {
    let mut sources = HashSet::new();
    for worker in fleet.workers() {
        if let Some((model, facts)) = worker.model().zip(worker.facts()) {
            sources.extend(facts.models.iter().map(|card| (model.clone(), card.source.clone())));
        }
    }
    sources
}

fn served_models(fleet: &Fleet) -> HashMap<String, Model> {
    let mut models = HashMap::new();
    for route in fleet.routes() {
        let name = route.model().to_owned();
        let model = models.entry(name.clone()).or_insert(Model {
            names: vec![name],
            source: None,
            revision: None,
        });
        let card = route.card();
        if card.id == route.model() || model.source.is_none() && !card.adapter {
            model.source.clone_from(&card.source);
            model.revision.clone_from(&card.revision);
        }
        if !card.adapter {
            model.names.push(card.id.clone());
        }
    }
    models
}

async fn keep_trying(model: Model, config: Arc<TokenizerConfig>, outcome: watch::Sender<Loaded>) {
    let mut wait = FIRST_RETRY;
    loop {
        let loaded = load(&model, &config).await.map(Arc::new);
        let is_done = loaded.is_ok();
        outcome.send_replace(Some(loaded));
        if is_done {
            return;
        }
        tokio::time::sleep(wait).await;
        wait = (wait * 2).min(LONGEST_RETRY);
    }
}
