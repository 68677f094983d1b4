//! The engine model behind real HTTP and ZeroMQ sockets.

mod call;
mod config;
mod discovery;
mod events;
mod failure;
mod generate;
mod handoff;
mod process;
mod publisher;
mod rank;
mod rig;
mod routes;
mod wording;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use self::config::ServerConfig;
use self::process::Process;
use self::rig::Rig;
pub use self::rig::{Faults, Received, Stall, Stats};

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
    pub async fn start(mut config: ServerConfig) -> io::Result<Self> {
        config.settle().map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))?;
        Ok(Self { process: Process::start(config, Arc::new(Rig::default())).await? })
    }

    /// Its base URL, such as `http://127.0.0.1:8000`.
    pub fn url(&self) -> String {
        format!("http://{}", self.config().listen)
    }

    /// Its settings, with the ports that it bound.
    pub fn config(&self) -> &ServerConfig {
        &self.process.config
    }

    /// Where `rank` publishes events, if it does.
    pub fn events_endpoint(&self, rank: u32) -> Option<String> {
        self.endpoint(self.config().events_port, rank).filter(|_| self.config().events)
    }

    /// Where `rank` replays events, if it does.
    pub fn replay_endpoint(&self, rank: u32) -> Option<String> {
        self.endpoint(self.config().replay_port, rank).filter(|_| self.config().replays())
    }

    fn endpoint(&self, base: u16, rank: u32) -> Option<String> {
        let port = (rank < self.config().ranks).then(|| base.saturating_add(rank as u16))?;
        Some(format!("tcp://{}", SocketAddr::new(self.config().listen.ip(), port)))
    }

    /// Changes how it misbehaves.
    pub fn set_faults(&self, change: impl FnOnce(&mut Faults)) {
        self.process.rig.faults.send_modify(change);
    }

    /// Forgets every idle cached block and publishes nothing about it.
    pub fn clear_cache_silently(&self) {
        self.process.ranks.iter().for_each(|rank| rank.clear_silently());
    }

    /// The latest requests other than probes, oldest first: up to 4,096 of them or 16 MiB.
    pub fn received(&self) -> Vec<Received> {
        self.process.rig.traffic.lock().requests.iter().cloned().collect()
    }

    /// The latest probes, under the same bounds.
    pub fn probes(&self) -> Vec<Received> {
        self.process.rig.probes.lock().requests.iter().cloned().collect()
    }

    /// Its counts at this moment.
    pub fn stats(&self) -> Stats {
        let mut stats = *self.process.rig.stats.lock();
        stats.held_blocks = self.process.ranks.iter().map(|rank| rank.load().busy_blocks).sum();
        stats.subscribers = self.process.ranks.iter().map(|rank| rank.subscribers()).sum();
        stats
    }

    /// Crashes, and stays down until [`restart`](Self::restart).
    pub async fn kill(&self) {
        if let Some(mut tasks) = self.process.take_tasks() {
            tasks.shutdown().await;
        }
    }

    /// Crashes if it is up, then starts on the same ports with an empty cache and event numbers
    /// from 0. Faults, counts and received requests carry over.
    pub async fn restart(&mut self) -> io::Result<()> {
        self.kill().await;
        // The ZeroMQ sockets close in tasks of their own.
        let mut tries_left = 500;
        loop {
            match Process::start(self.config().clone(), Arc::clone(&self.process.rig)).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries_left > 0 => {
                    tries_left -= 1;
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                started => return started.map(|process| self.process = process),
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
