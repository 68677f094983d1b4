//! The bodies and events of replies. Each API has a [`Format`], which knows each engine's variant.

pub(super) mod messages;
pub(super) mod openai;
pub(super) mod pooling;
pub(super) mod responses;

use std::fmt::Write;
use std::ops::Range;

use serde_json::Value;
use warmlane_core::{BlockSize, EngineKind};

use super::api::Api;
use super::body::Body;
use super::call::Call;
use super::clock::unix_time;
use super::config::ServerConfig;
use super::controls::Received;
use super::failure::Failure;

/// Writes the reply to one request.
///
/// A stream is the preamble, and then either a failure, or the opening, the tokens and the closing.
/// An API that has no such events leaves those methods out.
pub(super) trait Format: Send + Sync {
    /// The reply to a request that is not streamed.
    fn whole(&self, generation: &Generation, kv_transfer_params: Value) -> Value;

    /// The reply to a request that will run in the background.
    fn queued(&self) -> Value {
        Value::Null
    }

    /// Writes the events that come before the engine has accepted the request.
    fn write_preamble(&mut self, _out: &mut String) {}

    /// Writes the events of a request that fails before its first token.
    fn write_failure(&mut self, _out: &mut String, _failure: &Failure) {}

    /// Writes the events that come just before the first token.
    fn write_opening(&mut self, _out: &mut String, _generation: &Generation) {}

    fn write_tokens(
        &mut self,
        _out: &mut String,
        _generation: &Generation,
        _choice: usize,
        _tokens: Range<u32>,
    ) {
    }

    fn write_closing(&mut self, _out: &mut String, _generation: &Generation) {}
}

/// A request that the engine has begun to compute.
pub(super) struct Generation {
    pub(super) call: Call,
    pub(super) cached_tokens: u64,
}

/// What a reply needs that is known before the request has been checked.
pub(super) struct Envelope {
    api: Api,
    engine: EngineKind,
    id: String,
    created: u64,
    model: String,
    reports_cached: bool,
    /// The size of a cached block; `None` with prefix caching off.
    cached_block: Option<BlockSize>,
}

impl Envelope {
    pub(super) fn new(
        config: &ServerConfig,
        api: Api,
        request: &Received,
        body: &Body<'_>,
    ) -> Self {
        let suffix = request.header("x-request-id").map_or_else(random_id, str::to_owned);
        let id = match (api, config.engine) {
            (Api::Responses, engine) => match (engine, body.value("request_id").as_str()) {
                (EngineKind::Vllm | EngineKind::Sglang, Some(chosen)) => chosen.to_owned(),
                _ => format!("resp_{}", random_id()),
            },
            (Api::Chat, _) | (Api::Messages, EngineKind::Vllm) => format!("chatcmpl-{suffix}"),
            (Api::Messages, _) => format!("msg_{suffix}"),
            (Api::Completion, _) => format!("cmpl-{suffix}"),
            (Api::Embeddings, _) => format!("embd-{suffix}"),
            (Api::Rerank | Api::Score, _) => format!("score-{suffix}"),
        };
        Self {
            api,
            engine: config.engine,
            id,
            created: unix_time().as_secs(),
            model: body.value("model").as_str().unwrap_or(&config.models[0]).to_owned(),
            reports_cached: config.report_cached_tokens,
            cached_block: config.prefix_caching.then_some(config.block_size),
        }
    }

    /// The prompt tokens that this request added to the cache, which vLLM reports.
    fn cache_write_tokens(&self, generation: &Generation) -> u64 {
        let Some(size) = self.cached_block else { return 0 };
        let prompt = generation.call.prompt_tokens();
        (prompt - prompt % u64::from(size.get())).saturating_sub(generation.cached_tokens)
    }
}

fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// Writes an event that is named after its `type`.
fn write_named(out: &mut String, event: &Value) {
    let _ = write!(out, "event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default());
}
