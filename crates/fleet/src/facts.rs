//! What is known of a running engine.

use warmlane_core::{BlockSize, EngineKind, PoolRole};

/// An engine as discovery found it, with the operator's overrides applied.
#[doc(alias = "EngineInfo")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Facts {
    /// The kind of engine.
    pub engine: EngineKind,
    /// The base model under each of its names, and the LoRA adapters.
    pub models: Vec<ModelCard>,
    /// The tokens in a KV block, if the engine or the operator has said.
    pub block_size: Option<BlockSize>,
    /// The tokens that each rank's cache holds.
    pub kv_tokens: Option<u64>,
    /// The engine's data-parallel ranks.
    pub ranks: Vec<RankFacts>,
    /// Whether the engine says that prefix caching is on.
    pub prefix_caching: Option<bool>,
    /// Where an SGLang prefill worker meets its decode workers.
    pub bootstrap_port: Option<u16>,
    /// The role that the engine says it was started in.
    pub role: Option<PoolRole>,
    /// The engine's own settings that change how a request becomes a prompt, as a JSON object.
    pub prompt_settings: Option<String>,
}

impl Facts {
    /// The most data-parallel ranks behind one URL.
    pub const MAX_RANKS: u32 = 1024;

    /// An engine with one rank and no events.
    pub fn new(engine: EngineKind, models: Vec<ModelCard>) -> Self {
        Self {
            engine,
            models,
            block_size: None,
            kv_tokens: None,
            ranks: vec![RankFacts::new(0, None)],
            prefix_caching: None,
            bootstrap_port: None,
            role: None,
            prompt_settings: None,
        }
    }

    /// The model whose pool the engine joins: the first that is no adapter.
    pub fn base_model(&self) -> Option<&ModelCard> {
        self.models.iter().find(|card| !card.adapter).or(self.models.first())
    }

    /// Whether `other` describes the same caches, so that an index of one holds for the other.
    pub(crate) fn same_caches(&self, other: &Self) -> bool {
        fn model(facts: &Facts) -> Option<(&str, Option<&str>)> {
            facts.base_model().map(|card| (card.id.as_str(), card.source.as_deref()))
        }
        self.engine == other.engine
            && model(self) == model(other)
            && self.block_size == other.block_size
            && self.ranks == other.ranks
            && self.prefix_caching == other.prefix_caching
    }

    /// Whether `other` runs the same model. Each lists the other's first name, or they share a
    /// name and loaded their weights from the same place.
    pub(crate) fn same_model(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (self.base_model(), other.base_model()) else {
            return false;
        };
        let shares_a_name = || self.base_names().any(|name| other.lists(name));
        ours.id == theirs.id
            || self.lists(&theirs.id) && other.lists(&ours.id)
            || ours.source.is_some() && ours.source == theirs.source && shares_a_name()
    }

    fn base_names(&self) -> impl Iterator<Item = &str> {
        self.models.iter().filter(|card| !card.adapter).map(|card| card.id.as_str())
    }

    fn lists(&self, name: &str) -> bool {
        self.base_names().any(|listed| listed == name)
    }
}

/// One name that a worker serves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelCard {
    /// The name that requests use.
    pub id: String,
    /// The hub id or folder that the engine loaded it from.
    pub source: Option<String>,
    /// The branch, tag or commit of `source` that the engine loaded, if it says so.
    pub revision: Option<String>,
    /// Whether the name is that of a LoRA adapter.
    pub adapter: bool,
    /// The model's context length.
    pub max_model_len: Option<u64>,
}

impl ModelCard {
    /// A base model called `id`.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), source: None, revision: None, adapter: false, max_model_len: None }
    }
}

/// One data-parallel rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankFacts {
    /// The rank's number.
    pub dp_rank: u32,
    /// Where the rank publishes cache events.
    pub events: Option<EventSocket>,
}

impl RankFacts {
    /// Rank `dp_rank`, publishing on `events`.
    pub fn new(dp_rank: u32, events: Option<EventSocket>) -> Self {
        Self { dp_rank, events }
    }
}

/// Where a rank publishes cache events.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventSocket {
    /// The publishing socket, as `tcp://HOST:PORT`.
    pub endpoint: String,
    /// The socket that repeats missed batches on request.
    pub replay: Option<String>,
    /// The only topic to accept; any, if `None`.
    pub topic: Option<String>,
}

impl EventSocket {
    /// A socket without replay, on any topic.
    pub fn new(endpoint: impl Into<String>) -> Self {
        Self { endpoint: endpoint.into(), replay: None, topic: None }
    }
}
