//! `warmlane sim-engine`: one simulated engine as its own process.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use warmlane_core::{BlockSize, EngineKind, PoolRole};
use warmlane_prompt::Tokenizer;
use warmlane_sim::{Profile, ServerConfig, SimServer};

use crate::serve::StopSignals;

/// Serves a simulated vLLM, SGLang or llama.cpp engine, and prints its URL.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The HTTP address. Port 0 takes any free one.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// Whose formats to speak: vllm, sglang, llamacpp or generic.
    #[arg(long, default_value_t = ServerConfig::default().engine)]
    engine: EngineKind,
    /// Its part in serving a request: aggregated, prefill or decode.
    #[arg(long, default_value_t = ServerConfig::default().role)]
    role: PoolRole,
    /// A name of the model. Repeatable.
    #[arg(long = "model", value_name = "NAME", default_values_t = ServerConfig::default().models)]
    models: Vec<String>,
    /// The name of a LoRA adapter. Repeatable.
    #[arg(long = "lora", value_name = "NAME")]
    loras: Vec<String>,
    /// A model's folder, to tokenize as it does [default: the built-in tokenizer].
    #[arg(long, value_name = "DIR")]
    tokenizer: Option<PathBuf>,
    /// Data-parallel ranks.
    #[arg(long, value_name = "N", default_value_t = ServerConfig::default().ranks)]
    ranks: u32,

    /// Tokens in a KV block.
    #[arg(long, value_name = "N", default_value = "16", value_parser = block_size)]
    block_size: BlockSize,
    /// The KV capacity of each rank.
    #[arg(long, value_name = "N", default_value_t = ServerConfig::default().kv_tokens)]
    kv_tokens: u64,
    /// The longest prompt and output together.
    #[arg(long, value_name = "N", default_value_t = ServerConfig::default().max_model_len)]
    max_model_len: u32,
    /// Step times, as TOML [default: an 8B model on one H100].
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Run this many times as fast as the profile says. `inf` answers without delay.
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = above_zero)]
    speedup: f64,
    /// Reuse no prefixes.
    #[arg(long)]
    no_prefix_caching: bool,
    /// Store no responses, as vLLM and SGLang do by default.
    #[arg(long)]
    no_response_store: bool,

    /// Publish no cache events.
    #[arg(long)]
    no_events: bool,
    /// Rank 0's event port; further ranks take the next ones. 0 takes any free ones.
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    events_port: u16,
    /// Rank 0's replay port, likewise.
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    replay_port: u16,
    /// Event batches kept for replay. With 0 there is no replay socket.
    #[arg(long, value_name = "N", default_value_t = ServerConfig::default().replay_batches)]
    replay_batches: usize,
    /// The topic of event messages.
    #[arg(long, default_value = "")]
    topic: String,
    /// Send events as arrays, as older releases do.
    #[arg(long)]
    array_events: bool,

    /// Where a prefill engine hands over its KV. 0 takes any free port.
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    bootstrap_port: u16,
    /// How long a prefill or a decode waits for the other.
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    handoff_timeout: Duration,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let server = SimServer::start(args.into_config()?).await?;
    // Whoever reads the URL may send a signal at once.
    let mut stop = StopSignals::new()?;
    writeln!(std::io::stdout(), "{}", server.url())?;
    stop.next().await;
    server.stop().await;
    Ok(())
}

impl Args {
    fn into_config(self) -> anyhow::Result<ServerConfig> {
        let mut config = ServerConfig::default();
        if let Some(dir) = &self.tokenizer {
            config.tokenizer = Some(Arc::new(Tokenizer::from_dir(dir)?));
            // A router on this machine then finds the same tokenizer by itself.
            config.model_root = std::path::absolute(dir)?.display().to_string();
        }
        let profile = self.profile.as_deref().map(read_profile).transpose()?;
        config.profile = profile.unwrap_or_default().faster(self.speedup);
        config.listen = self.listen;
        config.engine = self.engine;
        config.role = self.role;
        config.models = self.models;
        config.loras = self.loras;
        config.ranks = self.ranks;
        config.block_size = self.block_size;
        config.kv_tokens = self.kv_tokens;
        config.max_model_len = self.max_model_len;
        config.prefix_caching = !self.no_prefix_caching;
        config.response_store = !self.no_response_store;
        config.events = !self.no_events;
        config.events_port = self.events_port;
        config.replay_port = self.replay_port;
        config.replay_batches = self.replay_batches;
        config.topic = self.topic;
        config.array_events = self.array_events;
        config.bootstrap_port = self.bootstrap_port;
        config.handoff_timeout = self.handoff_timeout;
        Ok(config)
    }
}

pub(crate) fn read_profile(path: &Path) -> anyhow::Result<Profile> {
    let read = || anyhow::Ok(Profile::from_toml(&std::fs::read_to_string(path)?)?);
    read().with_context(|| format!("cannot use the profile {}", path.display()))
}

pub(crate) fn block_size(text: &str) -> Result<BlockSize, &'static str> {
    text.parse().ok().and_then(BlockSize::new).ok_or("it must be a whole number above 0")
}

pub(crate) fn above_zero(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor| *factor > 0.0).ok_or("it must be a number above 0")
}
