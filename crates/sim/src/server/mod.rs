//! The engine model behind real HTTP and ZeroMQ sockets.
//!
//! A request goes from `routes` to `inference`, which reads it into a `call`. A `run` takes the
//! call through its prefill/decode `handoff` and a `rank` of the engine, and a `format` writes the
//! reply. Each rank encodes its cache's changes as `events`, which the `publisher` sends.

mod api;
mod body;
mod call;
mod clock;
mod config;
mod controls;
mod discovery;
mod event_log;
mod events;
mod failure;
mod format;
mod handoff;
mod inference;
mod media;
mod process;
mod prompt;
mod publisher;
mod rank;
mod reply;
mod rooms;
mod routes;
mod run;
mod sequence;
mod startup;
mod store;
mod stored;
mod stream;
mod text;
mod tokenize;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use self::config::ServerConfig;
use self::controls::Controls;
pub use self::controls::{Faults, Received, Stall, Stats};
use self::process::Process;

/// A simulated vLLM, SGLang or llama.cpp server. Dropping it is a crash: every connection breaks.
///
/// ```
/// use warmlane_sim::{Profile, ServerConfig, SimServer};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let mut config = ServerConfig::default();
/// config.profile = Profile::instant();
/// let server = SimServer::start(config).await?;
/// assert!(server.url().starts_with("http://127.0.0.1:"));
///
/// server.set_faults(|faults| faults.die_after = Some(5));
/// server.stop().await;
/// # Ok(())
/// # }
/// ```
pub struct SimServer {
    process: Arc<Process>,
}

impl SimServer {
    /// Binds every socket and begins to serve, on the current tokio runtime.
    ///
    /// # Errors
    /// If the settings contradict each other, or a port cannot be bound.
    pub async fn start(mut config: ServerConfig) -> io::Result<Self> {
        config.normalize().map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))?;
        Ok(Self { process: startup::start(config, Arc::new(Controls::default())).await? })
    }

    /// The base URL, such as `http://127.0.0.1:8000`.
    pub fn url(&self) -> String {
        format!("http://{}", self.config().listen)
    }

    /// The settings, with the ports that were bound.
    pub fn config(&self) -> &ServerConfig {
        &self.process.config
    }

    /// Where `rank` publishes events, if it does.
    pub fn events_endpoint(&self, rank: u32) -> Option<String> {
        if self.config().events { self.endpoint(self.config().events_port, rank) } else { None }
    }

    /// Where `rank` replays events, if it does.
    pub fn replay_endpoint(&self, rank: u32) -> Option<String> {
        if self.config().replays() { self.endpoint(self.config().replay_port, rank) } else { None }
    }

    fn endpoint(&self, base: u16, rank: u32) -> Option<String> {
        let port = (rank < self.config().ranks).then(|| base.saturating_add(rank as u16))?;
        Some(format!("tcp://{}", SocketAddr::new(self.config().listen.ip(), port)))
    }

    /// Changes how the server misbehaves.
    pub fn set_faults(&self, change: impl FnOnce(&mut Faults)) {
        self.process.controls.faults.send_modify(change);
    }

    /// Forgets every idle cached block and publishes nothing about it.
    pub fn clear_cache_silently(&self) {
        for rank in &self.process.ranks {
            rank.clear_silently();
        }
    }

    /// The latest requests other than probes, oldest first: up to 4,096 of them or 16 MiB.
    pub fn received(&self) -> Vec<Received> {
        self.process.controls.traffic.lock().requests.iter().cloned().collect()
    }

    /// The latest probes, under the same bounds.
    pub fn probes(&self) -> Vec<Received> {
        self.process.controls.probes.lock().requests.iter().cloned().collect()
    }

    /// The server's counts at this moment.
    pub fn stats(&self) -> Stats {
        let mut stats = *self.process.controls.stats.lock();
        stats.held_blocks = self.process.ranks.iter().map(|rank| rank.load().busy_blocks).sum();
        stats.subscribers = self.process.ranks.iter().map(|rank| rank.log.subscribers()).sum();
        stats
    }

    /// Crashes, and stays down until [`restart`](Self::restart).
    pub async fn kill(&self) {
        if let Some(mut tasks) = self.process.take_tasks() {
            tasks.shutdown().await;
        }
    }

    /// Crashes if it is up, then starts on the same ports with an empty cache and event numbers
    /// from 0. Faults, counts and received requests carry over; stored responses do not.
    ///
    /// # Errors
    /// If another program has taken one of the ports, and keeps it for five seconds.
    pub async fn restart(&mut self) -> io::Result<()> {
        self.kill().await;
        // The ZeroMQ sockets close in tasks of their own, so their ports are not free at once.
        let mut tries_left = 500;
        loop {
            match startup::start(self.config().clone(), Arc::clone(&self.process.controls)).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries_left > 0 => {
                    tries_left -= 1;
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                started => {
                    self.process = started?;
                    return Ok(());
                }
            }
        }
    }

    /// Closes every connection and waits for its tasks to end.
    pub async fn stop(self) {
        self.kill().await;
    }
}

impl Drop for SimServer {
    fn drop(&mut self) {
        drop(self.process.take_tasks());
    }
}

impl std::fmt::Debug for SimServer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SimServer").field(self.config()).finish()
    }
}
