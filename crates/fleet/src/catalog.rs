//! From the model that a request names to the pools that serve it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{ModelCard, Pools};

/// How to serve one model name.
pub struct Route {
    card: ModelCard,
    model: Arc<str>,
    pools: Pools,
    allow: Option<Arc<[Arc<str>]>>,
}

impl Route {
    /// The name as the workers list it.
    pub fn card(&self) -> &ModelCard {
        &self.card
    }

    /// The base model, which names the pools and the tokenizer.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The LoRA adapter, if the name is one.
    pub fn adapter(&self) -> Option<&str> {
        self.card.adapter.then_some(&self.card.id)
    }

    /// The base model's pools.
    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    /// The workers that know this name, unless all in the pools do.
    pub fn allow(&self) -> Option<&Arc<[Arc<str>]>> {
        self.allow.as_ref()
    }
}

/// Why a request's model leads nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RouteError {
    /// No model is known at all.
    #[error("no worker has answered yet")]
    NoModels,
    /// No worker lists it.
    #[error("no worker serves this model")]
    Unknown,
    /// It names none, and there are several.
    #[error("the request names no model, and several are served")]
    Unnamed,
}

/// The workers of one base model, each with the names that it lists.
pub(crate) struct Group {
    pub(crate) pools: Pools,
    pub(crate) workers: Vec<(Arc<str>, Vec<ModelCard>)>,
}

#[derive(Default)]
pub(crate) struct Catalog {
    /// A name has several routes only where workers list it under different base models.
    routes: BTreeMap<String, Vec<Arc<Route>>>,
    only_model: Option<Arc<str>>,
    turn: AtomicUsize,
}

impl Catalog {
    pub(crate) fn new(groups: &BTreeMap<Arc<str>, Group>) -> Self {
        let mut routes: BTreeMap<String, Vec<Arc<Route>>> = BTreeMap::new();
        for (model, group) in groups {
            let mut servers: BTreeMap<&str, (&ModelCard, Vec<Arc<str>>)> = BTreeMap::new();
            for (worker, cards) in &group.workers {
                for card in cards {
                    let (_, workers) = servers.entry(&card.id).or_insert((card, Vec::new()));
                    if workers.last() != Some(worker) {
                        workers.push(worker.clone());
                    }
                }
            }
            for (card, workers) in servers.into_values() {
                routes.entry(card.id.clone()).or_default().push(Arc::new(Route {
                    card: card.clone(),
                    model: model.clone(),
                    pools: group.pools.clone(),
                    allow: (workers.len() < group.workers.len()).then(|| workers.into()),
                }));
            }
        }
        let only_model = groups.keys().next().filter(|_| groups.len() == 1).cloned();
        Self { routes, only_model, turn: AtomicUsize::new(0) }
    }

    pub(crate) fn find(&self, name: Option<&str>) -> Result<Arc<Route>, RouteError> {
        if self.routes.is_empty() {
            return Err(RouteError::NoModels);
        }
        let name = name.or(self.only_model.as_deref()).ok_or(RouteError::Unnamed)?;
        let routes = self.routes.get(name).ok_or(RouteError::Unknown)?;
        if let [only] = &routes[..] {
            return Ok(only.clone());
        }
        let first = self.turn.fetch_add(1, Ordering::Relaxed) % routes.len();
        let mut in_turn = routes[first..].iter().chain(&routes[..first]);
        Ok(in_turn.find(|route| route.pools.can_serve()).unwrap_or(&routes[first]).clone())
    }

    pub(crate) fn routes(&self) -> Vec<Arc<Route>> {
        self.routes.values().flatten().cloned().collect()
    }
}
