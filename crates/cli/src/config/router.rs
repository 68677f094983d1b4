//! From the settings to the router that they describe.

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, bail};
use http::HeaderValue;
use warmlane_router::{
    Access, ApiConfig, Builder, EnginesConfig, Limits, NatsConfig, PoolConfig, PoolRole, Router,
    SkipRule, TokenizerConfig,
};
use warmlane_scheduler::policy_named;

use super::settings::Settings;

impl Settings {
    pub(crate) fn router(&self) -> anyhow::Result<Builder> {
        let (name, weights) = (self.routing.policy.clone(), self.policy_settings());
        let settings = self.clone();
        let mut builder = Router::builder()
            .workers(self.workers().cloned())
            .policy(move || policy_named(&name, &weights).expect("the flag takes only known names"))
            .pool_config(move |role| settings.pool(role))
            .engines(self.engines()?)
            .tokenizers(self.tokenizers())
            .retries(self.routing.retries)
            .limits(self.limits())
            .access(self.access())
            .api(self.api()?)
            .state_interval(self.replicas.state_interval);
        if self.routing.skip_remote_prefill {
            builder = builder.skip_remote_prefill(SkipRule::default());
        }
        if let Some(path) = &self.replicas.state_dir {
            builder = builder.state_dir(path);
        }
        if let Some(nats) = self.nats()? {
            builder = builder.replica_sync(nats);
        }
        Ok(builder)
    }

    pub(crate) fn api(&self) -> anyhow::Result<ApiConfig> {
        let mut config = ApiConfig::default().with_cold_start_wait(self.api.cold_start_wait);
        for name in &self.api.known_model {
            config = config.with_known_model(name);
        }
        for (name, model) in &self.api.alias {
            config = config.with_alias(name, model)?;
        }
        for path in &self.api.forward {
            config = config.with_forwarded(path)?;
        }
        for origin in &self.api.cors_origin {
            config = config.with_cors_origin(origin)?;
        }
        Ok(config)
    }

    fn tokenizers(&self) -> TokenizerConfig {
        let mut config = TokenizerConfig::default();
        for given in &self.prompts.tokenizer {
            config = config.with_tokenizer(given.model.as_deref(), &given.value);
        }
        for given in &self.prompts.chat_template {
            config = config.with_chat_template(given.model.as_deref(), &given.value);
        }
        if let Some(bytes) = self.prompts.tokenizer_cache {
            config = config.with_cache_bytes(bytes);
        }
        config
    }

    fn policy_settings(&self) -> warmlane_scheduler::Settings {
        let mut settings = warmlane_scheduler::Settings::default();
        settings.overlap_score_credit = self.routing.overlap_score_credit;
        settings.overlap_credit_decay = self.routing.overlap_credit_decay;
        settings.prefill_load_scale = self.routing.prefill_load_scale;
        settings.request_weight = self.routing.request_weight;
        settings.host_credit = self.routing.host_credit;
        settings.disk_credit = self.routing.disk_credit;
        settings.temperature = self.routing.temperature;
        settings
    }

    fn pool(&self, role: PoolRole) -> PoolConfig {
        let mut pool = PoolConfig::new(role);
        pool.track_output_blocks = self.routing.router_track_output_blocks;
        pool.predict = self.routing.predict;
        pool.queue.order = self.queue.queue_order;
        pool.queue.hold = self.queue.hold;
        pool.queue.protect_sessions = self.queue.protect_sessions;
        pool.queue.max_concurrency = self.queue.max_concurrency.map(NonZeroU32::get);
        pool.queue.busy_prefill_tokens = self.queue.busy_prefill_tokens.map(NonZeroU64::get);
        pool.queue.busy_kv_fraction = self.queue.busy_kv_fraction;
        pool.queue.max_depth = self.queue.queue_depth;
        pool.queue.max_tokens = self.queue.queue_tokens;
        pool.queue.max_wait = self.queue.queue_wait;
        pool.queue.classes.clone_from(&self.queue.queue_class);
        pool
    }

    fn engines(&self) -> anyhow::Result<EnginesConfig> {
        let mut engines = EnginesConfig::default();
        if let Some(key) = &self.keys.worker_api_key {
            let value = HeaderValue::try_from(format!("Bearer {key}"));
            engines.authorization.insert(value.context("worker-api-key")?).set_sensitive(true);
        }
        engines.running_usage = self.routing.router_track_output_blocks;
        engines.final_usage = self.routing.stream_usage;
        engines.resume_streams = self.routing.resume_streams;
        engines.patience = self.bounds.worker_timeout;
        engines.stall_timeout = self.bounds.stall_timeout;
        Ok(engines)
    }

    pub(super) fn nats(&self) -> anyhow::Result<Option<NatsConfig>> {
        let given = &self.replicas;
        let Some(urls) = &given.replica_sync else { return Ok(None) };
        // The value is not repeated: it may be a secret that was given in place of its file.
        let file = |path: &PathBuf, flag: &str| {
            let opened = std::fs::File::open(path).map(|_| path.clone());
            opened.with_context(|| format!("cannot read the file that {flag} names"))
        };
        let mut nats = NatsConfig::new(urls).context("replica-sync")?;
        nats = nats.with_subject(&given.replica_subject).context("replica-subject")?;
        if let Some(token) = &given.replica_token {
            nats = nats.with_token(token).context("replica-token")?;
        }
        if let Some(path) = &given.replica_credentials {
            let path = file(path, "replica-credentials")?;
            nats = nats.with_credentials_file(path).context("replica-credentials")?;
        }
        if let Some(path) = &given.replica_ca {
            nats = nats.with_authority(file(path, "replica-ca")?);
        }
        Ok(Some(match (&given.replica_cert, &given.replica_key) {
            (Some(certificate), Some(key)) => {
                nats.with_identity(file(certificate, "replica-cert")?, file(key, "replica-key")?)
            }
            (None, None) => nats,
            _ => bail!("replica-cert and replica-key go together"),
        }))
    }

    pub(crate) fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        limits.max_body_bytes = self.bounds.max_body_size;
        limits.max_bytes_in_flight = self.bounds.max_bytes_in_flight;
        limits.max_connections = self.bounds.max_connections.get();
        limits.header_timeout = self.bounds.header_timeout;
        limits.client_timeout = self.bounds.client_timeout;
        limits.threads = Some(self.threads());
        limits
    }

    pub(crate) fn threads(&self) -> NonZeroUsize {
        self.threads.or_else(|| thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN)
    }

    pub(crate) fn access(&self) -> Access {
        let mut access = Access::default();
        access.api_keys.clone_from(&self.keys.api_key);
        access.tenants.clone_from(&self.keys.tenants);
        access.admin_token.clone_from(&self.keys.admin_token);
        access.metrics_token.clone_from(&self.keys.metrics_token);
        access.ignore_hints = self.keys.ignore_hints;
        access
    }
}
