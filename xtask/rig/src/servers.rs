//! `warmlane serve` and `warmlane sim-engine` as processes, on free loopback ports.

use std::env;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Client, Process, Request, until};

const ANY_PORT: &str = "127.0.0.1:0";

/// The `warmlane` binary under test.
#[derive(Clone, Debug)]
pub struct Binary(PathBuf);

impl Binary {
    /// The binary that this program's first argument names, and the other arguments.
    pub fn from_args() -> Result<(Self, Vec<String>)> {
        let mut arguments = env::args().skip(1);
        let path = PathBuf::from(arguments.next().context("give the path of `warmlane` first")?);
        ensure!(path.is_file(), "CANNOT RUN: {} is not a file", path.display());
        Ok((Self(std::path::absolute(path)?), arguments.collect()))
    }

    /// The binary at `path`.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// A command line to finish, which is offline and takes no setting from the environment.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(&self.0);
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("WARMLANE_") {
                command.env_remove(name);
            }
        }
        command.arg(subcommand).env_remove("RUST_LOG").env("HF_HUB_OFFLINE", "1");
        command
    }

    /// Starts `sim-engine` with `flags`, and waits until it listens.
    pub async fn engine(&self, flags: &[&str]) -> Result<Engine> {
        self.engine_at(ANY_PORT, flags).await
    }

    async fn engine_at(&self, listen: &str, flags: &[&str]) -> Result<Engine> {
        let mut process =
            Process::start(self.command("sim-engine").args(["--listen", listen]).args(flags))?;
        let url = process.line_with("http://").await?;
        let address = url.trim_start_matches("http://").parse().with_context(|| url.clone())?;
        let flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        Ok(Engine { binary: self.clone(), flags, process, url, address })
    }

    /// Starts `serve` with one `--worker` for each of `workers`, and waits until it listens.
    pub async fn router(&self, workers: &[&str], flags: &[&str]) -> Result<Router> {
        let workers = workers.iter().flat_map(|worker| ["--worker", worker]);
        Router::start(self.command("serve").args(workers).args(flags)).await
    }
}

/// A simulated engine. Dropping it kills it.
#[derive(Debug)]
pub struct Engine {
    binary: Binary,
    flags: Vec<String>,
    process: Process,
    url: String,
    address: SocketAddr,
}

impl Engine {
    /// What `--worker` takes.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Its HTTP address, whose text is also its default name as a worker.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its process.
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Ends it like a crash.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills it if it still runs, and starts a new one at the same address.
    pub async fn restart(&mut self) -> Result<()> {
        self.kill();
        let (address, flags) = (self.address.to_string(), self.flags.iter().map(String::as_str));
        *self = self.binary.engine_at(&address, &Vec::from_iter(flags)).await?;
        Ok(())
    }
}

/// A router. Dropping it kills it.
#[derive(Debug)]
pub struct Router {
    process: Process,
    public: SocketAddr,
    admin: SocketAddr,
}

impl Router {
    /// Starts a `serve` command line that gives no address and no log format, and waits until it
    /// listens. Its log must include INFO rows of `warmlane::serve`.
    pub async fn start(serve: &mut Command) -> Result<Self> {
        serve.args(["--listen", ANY_PORT, "--admin-listen", ANY_PORT, "--log-format", "json"]);
        let mut process = Process::start(serve)?;
        let row: Value = serde_json::from_str(&process.line_with(r#""listening""#).await?)?;
        let address = |key| anyhow::Ok(row[key].as_str().context("no address")?.parse()?);
        Ok(Self { process, public: address("public")?, admin: address("admin")? })
    }

    /// The address of the OpenAI API.
    pub fn public(&self) -> SocketAddr {
        self.public
    }

    /// The address of the admin API.
    pub fn admin(&self) -> SocketAddr {
        self.admin
    }

    /// Its process.
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Its process, to end it or to wait for a row of its log.
    pub fn process_mut(&mut self) -> &mut Process {
        &mut self.process
    }

    /// Waits until `/ready` succeeds and at least `count` workers are healthy.
    pub async fn wait_healthy(&self, count: usize) -> Result<Duration> {
        let mut client = Client::new(self.public);
        until(&format!("the router is ready with {count} workers"), async || {
            let workers = self.workers().await?;
            let healthy = workers.iter().filter(|worker| worker["state"] == "healthy").count();
            Ok(healthy >= count && client.send(&Request::get("/ready")).await?.status == 200)
        })
        .await
    }

    /// The JSON of a successful reply from the admin API.
    pub async fn ask(&self, request: &Request) -> Result<Value> {
        Client::new(self.admin).send(request).await?.json()
    }

    /// The rows of `GET /admin/workers`.
    pub async fn workers(&self) -> Result<Vec<Value>> {
        let mut reply = self.ask(&Request::get("/admin/workers")).await?;
        Ok(serde_json::from_value(reply["workers"].take())?)
    }

    /// The sum of the series of `/metrics` that begin with `prefix`: a name, with or without labels.
    pub async fn metric(&self, prefix: &str) -> Result<f64> {
        let text = Client::new(self.admin).send(&Request::get("/metrics")).await?.text();
        let values = text.lines().filter(|line| line.starts_with(prefix));
        let values = values.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        values.reduce(|sum, value| sum + value).with_context(|| format!("no metric {prefix}"))
    }
}
