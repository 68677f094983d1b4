//! Each router, started with no more than its addresses, before mock workers of its own.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tempfile::TempDir;
use warmlane_rig::{Binary, Client, Process, Request, Verdict, until};

use crate::family::Family;
use crate::lineup::{Entry, Kind};
use crate::load::{self, SHORT_BYTES};
use crate::mock::Mock;
use crate::prompts::Author;
use crate::{Bench, envoy};

const WORKERS: usize = 4;

/// How the routers of a part are run.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    /// The size of each worker's cache.
    pub(crate) kv_tokens: usize,
    /// The cores that nginx and Envoy are told to use. The others take all that they may run on.
    pub(crate) cores: usize,
    /// A program and its arguments, under which each of a router's own programs runs.
    pub(crate) under: &'a [&'a str],
}

impl Setting<'_> {
    pub(crate) const USUAL: Self = Self { kv_tokens: 450_000, cores: 1, under: &[] };
}

pub(crate) struct Contender {
    pub(crate) name: String,
    pub(crate) public: SocketAddr,
    pub(crate) family: Family,
    /// Warmlane's admin port, and whether it follows events. A peer has neither.
    warmlane: Option<(SocketAddr, bool)>,
    _workers: Vec<Mock>,
    _folder: TempDir,
}

impl Bench {
    /// Starts `entry`. One that cannot run is a miss, and gives `None`.
    pub(crate) async fn start(&mut self, entry: &Entry, setting: Setting<'_>) -> Option<Contender> {
        let started = Contender::start(entry, setting, &mut self.author).await;
        let miss =
            |error| self.verdict.expect(false, format!("CANNOT RUN {}: {error:#}", entry.name));
        started.map_err(miss).ok()
    }
}

impl Contender {
    async fn start(entry: &Entry, setting: Setting<'_>, author: &mut Author) -> Result<Self> {
        let ([public, admin, spare], folder) = (free_addresses()?, TempDir::new()?);
        let follows_events = match entry.kind {
            Kind::Warmlane { follows_events, .. } => Some(follows_events),
            Kind::Picker { .. } => Some(true),
            _ => None,
        };
        let mut workers = Vec::new();
        for _ in 0..WORKERS {
            workers.push(Mock::start(author.library(), setting.kv_tokens).await?);
        }
        let addresses = Vec::from_iter(workers.iter().map(Mock::address));
        let specs =
            Vec::from_iter(workers.iter().map(|one| one.spec(follows_events == Some(true))));
        let commands = match &entry.kind {
            Kind::Warmlane { binary, .. } => vec![warmlane(binary, public, admin, &specs)],
            Kind::Nginx(program) => {
                fs::write(
                    folder.path().join("nginx.conf"),
                    nginx_config(public, &addresses, setting.cores),
                )?;
                let mut nginx = Command::new(program);
                nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
                vec![nginx]
            }
            Kind::Smg(program) => {
                let mut smg = Command::new(program);
                smg.args(["launch", "--backend", "vllm"]);
                vec![cache_aware(smg, public, admin, &addresses)]
            }
            Kind::VllmRouter(program) => {
                vec![cache_aware(Command::new(program), public, admin, &addresses)]
            }
            Kind::Envoy(program) => {
                vec![envoy::alone(program, folder.path(), setting.cores, public, &addresses)?]
            }
            Kind::Picker { envoy, binary } => {
                let mut picker = warmlane(binary, ([127, 0, 0, 1], 0).into(), admin, &specs);
                picker.args([format!("--picker-listen={spare}"), "--picker-tls=false".to_owned()]);
                vec![
                    picker,
                    envoy::with_picker(envoy, folder.path(), setting.cores, public, spare)?,
                ]
            }
        };
        let processes = commands.into_iter().map(|command| start_under(setting.under, command));
        let contender = Self {
            name: entry.name.clone(),
            public,
            family: Family(processes.collect::<Result<_>>()?),
            warmlane: follows_events.map(|follows_events| (admin, follows_events)),
            _workers: workers,
            _folder: folder,
        };
        let ready = contender.wait_ready(author).await;
        let log = || format!("its log begins:\n{:.4000}", contender.family.logs());
        ready.with_context(log)?;
        Ok(contender)
    }

    async fn wait_ready(&self, author: &mut Author) -> Result<()> {
        let probe = author.chat(&[], SHORT_BYTES, None).await?;
        let is_ready = async || {
            if self.family.0.iter().any(|process| process.usage().is_err()) {
                bail!("it has ended");
            }
            if self.warmlane.is_some() && !self.has_tokenizer_and_workers().await {
                return Ok(false);
            }
            Ok(load::exchange(&mut Client::new(self.public), &probe).await.is_ok())
        };
        until("it answers a chat", is_ready).await.map(drop)
    }

    async fn has_tokenizer_and_workers(&self) -> bool {
        let workers = self.workers().await.unwrap_or_default();
        workers.iter().filter(|worker| self.is_in_order(worker)).count() == WORKERS
            && self.family.logs().contains("tokenizer loaded")
    }

    /// A router that distrusts its tokenizer or a worker may take a cheaper path.
    fn is_in_order(&self, worker: &Value) -> bool {
        let follows_events = matches!(self.warmlane, Some((_, true)));
        let mut problems = worker["problems"].as_array().into_iter().flatten();
        worker["state"] == "healthy"
            && (worker["index"] == "events") == follows_events
            && problems.all(|problem| !follows_events && problem["code"] == "events_off")
    }

    async fn admin(&self, path: &str) -> Result<warmlane_rig::Reply> {
        let (admin, _) = self.warmlane.context("it has no admin port")?;
        Client::new(admin).send(&Request::get(path)).await
    }

    async fn workers(&self) -> Result<Vec<Value>> {
        let reply = self.admin("/admin/workers").await?.json()?;
        reply["workers"].as_array().cloned().context("no workers")
    }

    /// The prompt tokens that Warmlane has counted. A peer counts none.
    pub(crate) async fn counted_tokens(&self) -> Result<Option<u64>> {
        if self.warmlane.is_none() {
            return Ok(None);
        }
        let metrics = self.admin("/metrics").await?.text();
        let name = "warmlane_prompt_tokens_total ";
        let count = metrics.lines().find_map(|line| line.strip_prefix(name));
        Ok(Some(count.context("it does not count prompt tokens")?.parse()?))
    }

    /// Expects of Warmlane that it has done all its work on the `sent` tokens since it had `counted`.
    pub(crate) async fn check_work(
        &self,
        counted: Option<u64>,
        sent: u64,
        verdict: &mut Verdict,
    ) -> Result<()> {
        let Some((before, now)) = counted.zip(self.counted_tokens().await?) else { return Ok(()) };
        let workers = self.workers().await?;
        let indexed: u64 = workers.iter().filter_map(|one| one["indexed_blocks"].as_u64()).sum();
        let troubled = workers.iter().filter(|worker| !self.is_in_order(worker));
        let problems = Vec::from_iter(troubled.map(|worker| worker["problems"].to_string()));
        verdict.expect(
            now - before == sent && indexed > 0 && problems.is_empty(),
            format!(
                "{} counted {} of {sent} prompt tokens, and indexed {indexed} blocks; problems: \
                 {problems:?}",
                self.name,
                now - before
            ),
        );
        Ok(())
    }
}

fn warmlane(binary: &Binary, public: SocketAddr, admin: SocketAddr, workers: &[String]) -> Command {
    let mut command = binary.command("serve");
    command.args([format!("--listen={public}"), format!("--admin-listen={admin}")]);
    command.args(workers.iter().map(|worker| format!("--worker={worker}")));
    command
}

/// The flags that smg and vllm-router share.
fn cache_aware(
    mut command: Command,
    public: SocketAddr,
    admin: SocketAddr,
    workers: &[SocketAddr],
) -> Command {
    let urls = Vec::from_iter(workers.iter().map(|worker| format!("http://{worker}")));
    for (prefix, address) in [("--", public), ("--prometheus-", admin)] {
        command.args([format!("{prefix}host"), address.ip().to_string()]);
        command.args([format!("{prefix}port"), address.port().to_string()]);
    }
    command.args(["--policy", "cache_aware", "--worker-urls"]).args(&urls);
    // Whatever they might ask of the hub stays on loopback.
    command.env("HF_HUB_OFFLINE", "1").env("HF_ENDPOINT", &urls[0]);
    command
}

fn start_under(under: &[&str], mut command: Command) -> Result<Process> {
    if let [program, arguments @ ..] = under {
        let inner = std::mem::replace(&mut command, Command::new(program));
        command.args(arguments).arg(inner.get_program()).args(inner.get_args());
        for (name, value) in inner.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }
    Process::start(command.env_remove("RUST_LOG").env_remove("RUST_BACKTRACE"))
}

/// The peers cannot take port 0 and say which one they got.
fn free_addresses() -> Result<[SocketAddr; 3]> {
    let bind = || TcpListener::bind("127.0.0.1:0");
    let (first, second, third) = (bind()?, bind()?, bind()?);
    Ok([first.local_addr()?, second.local_addr()?, third.local_addr()?])
}

fn nginx_config(public: SocketAddr, workers: &[SocketAddr], cores: usize) -> String {
    let servers: String = workers.iter().map(|worker| format!("server {worker}; ")).collect();
    // With the default body buffer, nginx would write each long chat to a file.
    format!(
        "daemon off; worker_processes {cores}; pid nginx.pid;
        events {{ worker_connections 1024; }}
        http {{
            access_log off;
            client_body_buffer_size 1m;
            client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
            scgi_temp_path scgi; uwsgi_temp_path uwsgi;
            upstream workers {{ least_conn; {servers} keepalive 64; }}
            server {{
                listen {public} reuseport;
                location / {{
                    proxy_pass http://workers;
                    proxy_http_version 1.1;
                    proxy_set_header Connection \"\";
                    proxy_buffering off;
                }}
            }}
        }}"
    )
}
