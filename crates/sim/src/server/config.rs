//! How a simulated server is launched.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use warmlane_core::{BlockSize, EngineKind, PoolRole};
use warmlane_prompt::{BUILTIN_MODEL, Tokenizer};

use crate::Profile;

/// The settings of a [`SimServer`](crate::SimServer). A port of 0 means any free one.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerConfig {
    /// The HTTP address. Every other socket binds the same host.
    pub listen: SocketAddr,
    /// The engine to imitate. llama.cpp and generic servers publish no events.
    pub engine: EngineKind,
    /// The server's part in a prefill/decode handshake.
    pub role: PoolRole,
    /// The names of the base model. There must be at least one.
    pub models: Vec<String>,
    /// The names of LoRA adapters.
    pub loras: Vec<String>,
    /// The name of the tokenizer, which `/v1/models` gives as `root`.
    pub model_root: String,
    /// The tokenizer; `None` is the built-in one.
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// Data-parallel ranks, each with a cache and event sockets of its own.
    pub ranks: u32,
    /// Tokens in a KV block. A llama.cpp server matches to the token instead.
    pub block_size: BlockSize,
    /// The KV capacity of each rank.
    pub kv_tokens: u64,
    /// The longest prompt and output together, unless `kv_tokens` is less.
    pub max_model_len: u32,
    /// How long steps take. [`Profile::instant`] answers without delay.
    pub profile: Profile,
    /// Whether prefixes are reused. An SGLang decode server never reuses them.
    pub prefix_caching: bool,
    /// Whether replies say how many prompt tokens were cached.
    pub report_cached_tokens: bool,
    /// Whether `/v1/responses` keeps its responses: the latest 4,096, up to 64 MiB. Only vLLM
    /// servers and aggregated SGLang servers can.
    pub response_store: bool,
    /// Whether cache events are published.
    pub events: bool,
    /// Rank 0's event port. Rank `r` adds `r`.
    pub events_port: u16,
    /// Rank 0's replay port. Rank `r` adds `r`.
    pub replay_port: u16,
    /// The batches kept for replay, up to 64 MiB a rank. With 0 there is no replay socket.
    pub replay_batches: usize,
    /// The topic of event messages.
    pub topic: String,
    /// Whether events are arrays, as in vLLM up to 0.23 and SGLang 0.5.10, instead of maps.
    pub array_events: bool,
    /// Whether events carry pairs of tokens, as SGLang's do with EAGLE.
    pub eagle: bool,
    /// Where a prefill server hands over its KV.
    pub bootstrap_port: u16,
    /// How long one leg of a handshake waits for the other: vLLM's lease.
    pub handoff_timeout: Duration,
    /// How long an idle HTTP connection stays open.
    pub idle_timeout: Duration,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            engine: EngineKind::Vllm,
            role: PoolRole::Aggregated,
            models: vec![BUILTIN_MODEL.to_owned()],
            loras: Vec::new(),
            model_root: BUILTIN_MODEL.to_owned(),
            tokenizer: None,
            ranks: 1,
            block_size: BlockSize::DEFAULT,
            kv_tokens: 2_000_000,
            max_model_len: 131_072,
            profile: Profile::default(),
            prefix_caching: true,
            report_cached_tokens: true,
            response_store: true,
            events: true,
            events_port: 0,
            replay_port: 0,
            replay_batches: 10_000,
            topic: String::new(),
            array_events: false,
            eagle: false,
            bootstrap_port: 0,
            handoff_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(5),
        }
    }
}

impl fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerConfig")
            .field("listen", &self.listen)
            .field("engine", &self.engine)
            .field("role", &self.role)
            .field("models", &self.models)
            .finish_non_exhaustive()
    }
}

const MAX_RANKS: u32 = 64;

impl ServerConfig {
    /// Derives the settings that follow from others, or says which ones cannot work.
    pub(super) fn normalize(&mut self) -> Result<(), String> {
        let has_kv_protocols = matches!(self.engine, EngineKind::Vllm | EngineKind::Sglang);
        if self.models.is_empty() {
            return Err("a server needs at least one model name".to_owned());
        }
        if !(1..=MAX_RANKS).contains(&self.ranks) {
            return Err(format!("a server has 1 to {MAX_RANKS} ranks, not {}", self.ranks));
        }
        if !has_kv_protocols && (self.role != PoolRole::Aggregated || self.ranks > 1) {
            return Err(format!("a {} server has neither roles nor ranks", self.engine));
        }
        self.events &= has_kv_protocols;
        let is_split_sglang =
            self.engine == EngineKind::Sglang && self.role != PoolRole::Aggregated;
        self.response_store &= has_kv_protocols && !is_split_sglang;
        self.prefix_caching &= (self.engine, self.role) != (EngineKind::Sglang, PoolRole::Decode);
        if self.engine == EngineKind::LlamaCpp {
            self.block_size = const { BlockSize::new(1).unwrap() };
        }
        self.kv_tokens -= self.kv_tokens % u64::from(self.block_size.get());
        self.max_model_len = self.max_model_len.min(self.kv_tokens.try_into().unwrap_or(u32::MAX));
        if self.max_model_len < 2 {
            return Err("the KV cache must hold a block, and the context two tokens".to_owned());
        }
        Ok(())
    }

    pub(super) fn replays(&self) -> bool {
        self.events && self.replay_batches > 0
    }

    pub(super) fn blocks(&self) -> u64 {
        self.kv_tokens / u64::from(self.block_size.get())
    }
}
