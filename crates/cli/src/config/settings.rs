//! Every setting of `serve`, `check` and `doctor`.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, Args, Parser, ValueEnum};
use warmlane_fleet::WorkerSpec;
use warmlane_router::{NatsConfig, Tenant};
use warmlane_scheduler::{DEFAULT_POLICY, POLICY_NAMES, QueueOrder};

use super::values::{self, ForModel};

/// There is no `Debug`, so that the keys cannot reach a log by accident.
#[derive(Clone, Parser)]
#[command(mut_args = switches_take_a_value)]
pub(crate) struct Settings {
    /// A worker's URL, then any of: name=N, role=prefill|decode, engine=vllm|sglang|llamacpp|generic,
    /// events=tcp://…, replay=tcp://…. Repeat it for each
    ///
    /// Whatever is left out is asked of the engine. Further keys: topic, block-size, kv-tokens,
    /// ranks, bootstrap-port. With `dns+http://NAME:PORT`, each address of NAME is a worker.
    #[arg(long, value_name = "URL[,KEY=VALUE]…", value_parser = values::workers)]
    worker: Vec<std::vec::Vec<WorkerSpec>>,
    /// The address of the OpenAI and Anthropic APIs
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    #[arg(value_parser = values::listen_address)]
    pub(crate) listen: SocketAddr,
    /// The address of the admin API, the metrics and the page
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8081")]
    #[arg(value_parser = values::listen_address)]
    pub(crate) admin_listen: SocketAddr,
    /// A TOML file of these settings and of any tenants, read again on SIGHUP
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The form of the log on standard error; RUST_LOG sets its level
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,
    /// Threads that serve requests [default: one for each core]
    #[arg(long, value_name = "N")]
    pub(crate) threads: Option<NonZeroUsize>,

    #[cfg(feature = "kube")]
    #[command(flatten)]
    pub(crate) kube: crate::kube::Kube,
    #[command(flatten)]
    pub(super) api: PublicApi,
    #[command(flatten)]
    pub(crate) prompts: Prompts,
    #[command(flatten)]
    pub(crate) routing: Routing,
    #[command(flatten)]
    pub(super) queue: Queue,
    #[command(flatten)]
    pub(crate) bounds: Bounds,
    #[command(flatten)]
    pub(crate) replicas: Replicas,
    #[command(flatten)]
    pub(crate) record: super::Record,
    #[command(flatten)]
    pub(super) keys: Keys,
    #[cfg(feature = "picker")]
    #[command(flatten)]
    pub(crate) picker: crate::picker::Args,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Names and routes")]
pub(super) struct PublicApi {
    /// Another name for a model; * stands for any unknown name. Repeat it for each
    #[arg(long, value_name = "NAME=MODEL", value_parser = values::alias)]
    pub(super) alias: Vec<(String, String)>,
    /// A model that exists even without workers: it gets 503 or waits, and not 404. Repeat it for each
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(super) known_model: Vec<String>,
    /// How long a request may wait for its model to have a worker
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = values::time)]
    pub(super) cold_start_wait: Duration,
    /// Also pass on GET and POST for this engine route. Repeat it for each
    #[arg(long, value_name = "PATH", value_parser = values::path)]
    pub(super) forward: Vec<String>,
    /// A browser origin that may call the public port, or *. Repeat it for each
    #[arg(long, value_name = "ORIGIN", value_parser = values::origin)]
    pub(super) cors_origin: Vec<String>,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Prompts")]
pub(crate) struct Prompts {
    /// The tokenizer's folder or hub id [default: the model that the workers name]
    #[arg(long, value_name = "[MODEL=]DIR|HUB-ID[@REVISION]", value_parser = values::for_model)]
    pub(crate) tokenizer: Vec<ForModel>,
    /// The chat template that the engines were started with [default: the tokenizer's]
    #[arg(long, value_name = "[MODEL=]FILE", value_parser = values::template)]
    pub(crate) chat_template: Vec<ForModel>,
    /// Each tokenizer's cache of the conversations that it has seen [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub(crate) tokenizer_cache: Option<usize>,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Routing")]
pub(crate) struct Routing {
    /// How to choose a worker
    #[arg(long, default_value = DEFAULT_POLICY, value_parser = PossibleValuesParser::new(POLICY_NAMES))]
    pub(crate) policy: String,
    /// Count generated tokens as load; asks every stream for running usage
    #[arg(long)]
    pub(super) router_track_output_blocks: bool,
    /// Ask every stream for its final usage, so that the engines' cache hits are always measured
    #[arg(long)]
    pub(super) stream_usage: bool,
    /// Count a routed prefix as cached before events confirm it [default: the policy's own]
    #[arg(long, value_name = "BOOL", value_parser = values::switch)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub(super) predict: Option<bool>,
    /// Let a decode worker compute a prompt that it mostly has cached
    #[arg(long)]
    pub(crate) skip_remote_prefill: bool,
    /// Further attempts at a request that fails before its first event
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub(crate) retries: u32,
    /// Continue a broken stream of plain text on another worker
    #[arg(long)]
    pub(super) resume_streams: bool,
    /// Linear policies: the credit for a block in the GPU cache
    #[arg(long, value_name = "X", value_parser = values::weight)]
    pub(super) overlap_score_credit: Option<f64>,
    /// Linear policies: how fast that credit fades on a worker with more prefill booked
    #[arg(long, value_name = "X", value_parser = values::weight)]
    pub(super) overlap_credit_decay: Option<f64>,
    /// Linear policies: the cost of a block of prefill, against 1 for an active block
    #[arg(long, value_name = "X", value_parser = values::weight)]
    pub(super) prefill_load_scale: Option<f64>,
    /// Linear policies: the cost of a running request, in blocks
    #[arg(long, value_name = "X", value_parser = values::weight)]
    pub(super) request_weight: Option<f64>,
    /// The credit for a block in host memory [default: 0.75]
    #[arg(long, value_name = "X", value_parser = values::weight)]
    pub(super) host_credit: Option<f64>,
    /// The credit for a block on disk [default: 0.25]
    #[arg(long, value_name = "X", value_parser = values::weight)]
    pub(super) disk_credit: Option<f64>,
    /// Linear policies: above 0, draw the winner, with cheaper candidates likelier
    #[arg(long, value_name = "X", value_parser = values::weight)]
    pub(super) temperature: Option<f64>,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Queue")]
pub(super) struct Queue {
    /// A rank that runs this many requests is busy
    #[arg(long, value_name = "N")]
    pub(super) max_concurrency: Option<NonZeroU32>,
    /// A rank with this many prompt tokens still to compute is busy
    #[arg(long, value_name = "TOKENS")]
    pub(super) busy_prefill_tokens: Option<NonZeroU64>,
    /// A rank whose running requests fill this part of its cache is busy
    #[arg(long, value_name = "X", value_parser = values::fraction)]
    pub(super) busy_kv_fraction: Option<f64>,
    /// Who leaves the queue first: fcfs or shortest-first [default: the policy's own]
    #[arg(long, value_name = "ORDER")]
    pub(super) queue_order: Option<QueueOrder>,
    /// Keep a request in the router while its best worker is still prefilling [default: the policy's
    /// own]
    #[arg(long, value_name = "BOOL", value_parser = values::switch)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub(super) hold: Option<bool>,
    /// Under overload, cold requests wait, so that running conversations keep their cache
    #[arg(long)]
    pub(super) protect_sessions: bool,
    /// A class and its share of the queue's tokens. Repeat it for each
    #[arg(long, value_name = "NAME=WEIGHT", value_parser = values::class)]
    pub(super) queue_class: Vec<(String, u32)>,
    /// The most requests that may wait in a pool
    #[arg(long, value_name = "N", default_value_t = 4096)]
    pub(super) queue_depth: usize,
    /// The most prompt tokens that may wait in a pool
    #[arg(long, value_name = "TOKENS", default_value_t = 64 << 20)]
    pub(super) queue_tokens: u64,
    /// The longest that a request may wait
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::time)]
    pub(super) queue_wait: Duration,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Limits")]
pub(crate) struct Bounds {
    /// The largest request body
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = values::size)]
    pub(super) max_body_size: usize,
    /// The most request bytes held at once
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = values::size)]
    pub(super) max_bytes_in_flight: usize,
    /// The most client connections
    #[arg(long, value_name = "N", default_value = "16384")]
    pub(super) max_connections: NonZeroUsize,
    /// How long a connection may take to bring a request's head, or sit idle
    #[arg(long, value_name = "TIME", default_value = "65s", value_parser = values::positive_time)]
    pub(super) header_timeout: Duration,
    /// How long a client may take to send a body, or leave a reply unread
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::positive_time)]
    pub(super) client_timeout: Duration,
    /// How long a worker that passes its probes may stay silent on a request
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = values::positive_time)]
    pub(super) worker_timeout: Duration,
    /// How long an engine that owes replies may show no sign of work before its requests move or end
    #[arg(long, value_name = "TIME", default_value = "25s", value_parser = values::positive_time)]
    pub(super) stall_timeout: Duration,
    /// After SIGTERM, how long to go on taking requests while /ready fails
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = values::time)]
    pub(crate) shutdown_delay: Duration,
    /// After that, how long to wait for the requests in progress
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = values::time)]
    pub(crate) shutdown_timeout: Duration,
}

// The URL is taken as text and read later, as clap would repeat a bad one with its password.
#[derive(Clone, Args)]
#[command(next_help_heading = "Replicas and restarts")]
pub(crate) struct Replicas {
    /// Share load and indexes with other routers through NATS: nats://HOST:PORT or tls://HOST:PORT,
    /// with USER:PASSWORD@ before the host if need be, and commas between a cluster's servers
    #[arg(long, value_name = "URL")]
    pub(super) replica_sync: Option<String>,
    /// The NATS subject that one fleet's routers meet under
    #[arg(long, value_name = "SUBJECT", default_value = NatsConfig::DEFAULT_SUBJECT)]
    pub(super) replica_subject: String,
    /// The token that NATS needs
    #[arg(long, value_name = "TOKEN")]
    pub(super) replica_token: Option<String>,
    /// The .creds file that NATS needs
    #[arg(long, value_name = "FILE")]
    pub(super) replica_credentials: Option<PathBuf>,
    /// The PEM certificates that vouch for NATS [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub(super) replica_ca: Option<PathBuf>,
    /// The PEM certificate to show to NATS
    #[arg(long, value_name = "FILE")]
    pub(super) replica_cert: Option<PathBuf>,
    /// That certificate's PEM key
    #[arg(long, value_name = "FILE")]
    pub(super) replica_key: Option<PathBuf>,
    /// A folder for snapshots of the index, which make the next start a warm one
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,
    /// The pause between snapshots. The engines' replay must reach back further than this
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::positive_time)]
    pub(crate) state_interval: Duration,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Access")]
pub(super) struct Keys {
    /// A key that clients must send. Repeat it for each
    #[arg(long, value_name = "KEY")]
    pub(super) api_key: Vec<String>,
    /// The key to send to the workers
    #[arg(long, value_name = "KEY")]
    pub(super) worker_api_key: Option<String>,
    /// The token that the admin API needs; required beyond loopback
    #[arg(long, value_name = "TOKEN")]
    pub(super) admin_token: Option<String>,
    /// A token that opens /metrics and nothing else
    #[arg(long, value_name = "TOKEN")]
    pub(super) metrics_token: Option<String>,
    /// Disregard the pins, priorities, classes and expected lengths in requests
    #[arg(long)]
    pub(super) ignore_hints: bool,
    /// Only the file gives these.
    #[arg(skip)]
    pub(super) tenants: Vec<Tenant>,
}

impl Keys {
    fn check(&self) -> anyhow::Result<()> {
        let Self { api_key, worker_api_key, admin_token, metrics_token, .. } = self;
        let others = [
            ("api-key", &api_key[..]),
            ("worker-api-key", worker_api_key.as_slice()),
            ("admin-token", admin_token.as_slice()),
            ("metrics-token", metrics_token.as_slice()),
        ];
        for (flag, keys) in others {
            ensure!(keys.iter().all(|key| values::is_key(key)), "{flag}: {}", values::KEY_RULE);
            for tenant in &self.tenants {
                ensure!(
                    !tenant.keys.iter().any(|key| keys.contains(key)),
                    "a key of the tenant {:?} is also given as {flag}, which would free the tenant \
                     of its terms",
                    tenant.name()
                );
            }
        }
        let names = HashSet::<&str>::from_iter(self.tenants.iter().map(Tenant::name));
        let of_tenants = self.tenants.iter().flat_map(|tenant| &tenant.keys);
        let mut secrets = of_tenants.chain(others.iter().flat_map(|(_, keys)| *keys));
        ensure!(
            !secrets.any(|key| names.contains(key.as_str())),
            "a tenant's name is logged, so it may not also be a key or token"
        );
        ensure!(
            metrics_token.is_none() || metrics_token != admin_token,
            "metrics-token is the same as admin-token, so a scraper could remove workers"
        );
        Ok(())
    }
}

/// `--switch` turns it on, and `--switch=false` overrides a file that does.
fn switches_take_a_value(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag;
    }
    flag.action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .value_name("BOOL")
        .default_missing_value("true")
        .default_value("false")
        .hide_default_value(true)
        .value_parser(values::switch)
}

impl Settings {
    /// Refuses settings that are each well formed, but cannot work or are not safe together.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let mut names = HashSet::new();
        for name in self.workers().map(WorkerSpec::name) {
            ensure!(names.insert(name.clone()), "two workers are both named {name:?}");
        }
        self.keys.check()?;
        ensure!(
            self.listen.port() == 0 || self.listen != self.admin_listen,
            "listen and admin-listen are both {}",
            self.listen
        );
        ensure!(
            self.bounds.max_body_size <= self.bounds.max_bytes_in_flight,
            "max-body-size is larger than max-bytes-in-flight; raise that too"
        );
        self.nats()?;
        #[cfg(feature = "kube")]
        self.kube.selection()?;
        #[cfg(feature = "picker")]
        self.picker.check(self.workers())?;
        self.check_admin_port(self.admin_listen)
    }

    pub(crate) fn check_admin_port(&self, address: SocketAddr) -> anyhow::Result<()> {
        ensure!(
            address.ip().is_loopback() || self.keys.admin_token.is_some(),
            "the admin API on {address} could be reached from other machines, so it needs \
             --admin-token"
        );
        Ok(())
    }

    /// What can work, but is more likely a mistake.
    pub(super) fn doubts(&self) -> Vec<String> {
        let (mut doubts, mut aliases) = (Vec::new(), HashMap::new());
        for (name, model) in &self.api.alias {
            if aliases.insert(name, model).is_some_and(|earlier| earlier != model) {
                doubts.push(format!("the alias {name:?} is given again, and stands for {model:?}"));
            }
        }
        if self.keys.api_key.iter().any(|key| key.contains([',', ';'])) {
            doubts.push("an api-key holds a comma or a semicolon, and is taken as one key".into());
        }
        doubts
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = &WorkerSpec> {
        self.worker.iter().flatten()
    }
}
