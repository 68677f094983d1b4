//! What a server says about itself.

use std::fmt::Write;

use serde_json::{Map, Value, json};
use warmlane_core::{EngineKind, PoolRole};

use super::clock::unix_time;
use super::process::Process;

/// The release whose formats the server speaks.
pub(super) fn version(process: &Process) -> &'static str {
    match (process.config.engine, process.config.array_events) {
        (EngineKind::Sglang, false) => "0.5.23",
        (EngineKind::Sglang, true) => "0.5.10",
        (_, false) => "0.33.0",
        (_, true) => "0.23.0",
    }
}

fn block_size(process: &Process) -> u32 {
    process
        .controls
        .faults
        .borrow()
        .advertised_block_size
        .unwrap_or(process.config.block_size.get())
}

/// The host in an advertised endpoint.
fn host(process: &Process) -> String {
    match process.config.listen.ip() {
        ip if ip.is_unspecified() => "*".to_owned(),
        ip if ip.is_ipv6() => format!("[{ip}]"),
        ip => ip.to_string(),
    }
}

pub(super) fn models(process: &Process) -> Value {
    let config = &process.config;
    let card = |id: &String, root: &String, parent: Option<&String>| {
        let mut card = json!({
            "id": id,
            "object": "model",
            "created": unix_time().as_secs(),
            "owned_by": config.engine.as_str(),
        });
        if config.engine == EngineKind::LlamaCpp {
            card["meta"] = json!({ "n_ctx": config.max_model_len });
        } else {
            card["root"] = json!(root);
            card["parent"] = json!(parent);
            card["max_model_len"] = json!(parent.is_none().then_some(config.max_model_len));
        }
        card
    };
    let bases = config.models.iter().map(|name| card(name, &config.model_root, None));
    let loras = config.loras.iter().map(|name| card(name, name, config.models.first()));
    json!({ "object": "list", "data": bases.chain(loras).collect::<Vec<_>>() })
}

pub(super) fn event_sources(process: &Process) -> Value {
    let config = &process.config;
    let source = |rank: u32| {
        let endpoint = |base: u16| format!("tcp://{}:{}", host(process), u32::from(base) + rank);
        let source = json!({
            "enable_kv_cache_events": true,
            "publisher": "zmq",
            "endpoint": endpoint(config.events_port),
            "replay_endpoint": config.replays().then(|| endpoint(config.replay_port)),
            "buffer_steps": config.replay_batches,
            "topic": config.topic,
        });
        (rank.to_string(), source)
    };
    let publishers = if config.events { config.ranks } else { 0 };
    (0..publishers).map(source).collect::<Map<_, _>>().into()
}

pub(super) fn server_info(process: &Process) -> Value {
    let config = &process.config;
    let kv_events = config.events.then(|| {
        json!({
            "publisher": "zmq",
            "endpoint_host": host(process),
            "endpoint_port_base": config.events_port,
            "replay_endpoint_port_base": config.replays().then_some(config.replay_port),
            "topic": config.topic,
            "block_size": block_size(process),
            "dp_size": config.ranks,
        })
    });
    let mode = if config.role == PoolRole::Aggregated { "null" } else { config.role.as_str() };
    json!({
        "version": version(process),
        "model_path": config.model_root,
        "tokenizer_path": config.model_root,
        "served_model_name": config.models.first(),
        "context_length": config.max_model_len,
        "page_size": block_size(process),
        "dp_size": config.ranks,
        "max_total_num_tokens": config.kv_tokens,
        "disable_radix_cache": !config.prefix_caching,
        "enable_cache_report": config.report_cached_tokens,
        "enable_response_store": config.response_store,
        "speculative_algorithm": config.eagle.then_some("EAGLE"),
        "disaggregation_mode": mode,
        "disaggregation_bootstrap_port": config.bootstrap_port,
        "kv_events": kv_events,
    })
}

pub(super) fn model_info(process: &Process) -> Value {
    let root = &process.config.model_root;
    json!({ "model_path": root, "tokenizer_path": root, "is_generation": true })
}

pub(super) fn props(process: &Process) -> Value {
    let config = &process.config;
    json!({
        "default_generation_settings": { "n_ctx": config.max_model_len },
        "total_slots": config.kv_tokens / u64::from(config.max_model_len),
        "model_alias": config.models.first(),
        "model_path": config.model_root,
        "build_info": "b9222",
    })
}

pub(super) fn metrics(process: &Process) -> String {
    let config = &process.config;
    let model = config.models[0].replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let loads: Vec<_> = process.ranks.iter().map(|rank| rank.load()).collect();
    let running = |rank: usize| loads[rank].running as f64;
    let waiting = |rank: usize| loads[rank].waiting as f64;
    let usage = |rank: usize| loads[rank].busy_blocks as f64 / config.blocks() as f64;

    let mut page = String::new();
    let mut gauge = |name: &str, more_labels: &str, value: &dyn Fn(usize) -> f64| {
        let _ = writeln!(page, "# TYPE {name} gauge");
        for rank in 0..loads.len() {
            let labels = match config.engine {
                EngineKind::Vllm => {
                    format!("{{{more_labels}engine=\"{rank}\",model_name=\"{model}\"}}")
                }
                EngineKind::Sglang => format!("{{dp_rank=\"{rank}\",model_name=\"{model}\"}}"),
                _ => String::new(),
            };
            let _ = writeln!(page, "{name}{labels} {:?}", value(rank));
        }
    };
    match config.engine {
        EngineKind::Vllm => {
            gauge("vllm:num_requests_running", "", &running);
            gauge("vllm:num_requests_waiting", "", &waiting);
            gauge("vllm:kv_cache_usage_perc", "", &usage);
            // vLLM counts the block that it reserves, and sums blocks, but not tokens, over ranks.
            let blocks = config.blocks().saturating_add(1);
            let labels = format!(
                "block_size=\"{}\",enable_prefix_caching=\"{}\",kv_cache_size_tokens=\"{}\",\
                 num_gpu_blocks=\"{}\",",
                block_size(process),
                if config.prefix_caching { "True" } else { "False" },
                blocks.saturating_mul(config.block_size.get().into()),
                blocks.saturating_mul(config.ranks.into()),
            );
            gauge("vllm:cache_config_info", &labels, &|_| 1.0);
        }
        EngineKind::Sglang => {
            gauge("sglang:num_running_reqs", "", &running);
            gauge("sglang:num_queue_reqs", "", &waiting);
            gauge("sglang:token_usage", "", &usage);
            gauge("sglang:page_size", "", &|_| block_size(process).into());
            gauge("sglang:max_total_num_tokens", "", &|_| config.kv_tokens as f64);
        }
        _ => {
            gauge("llamacpp:requests_processing", "", &running);
            gauge("llamacpp:requests_deferred", "", &waiting);
        }
    }
    page
}
