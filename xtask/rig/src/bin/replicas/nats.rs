//! A `nats-server` on loopback.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use warmlane_rig::Process;

/// Where Debian puts it, which is not on every user's `PATH`.
const DEBIAN_PATH: &str = "/usr/sbin/nats-server";

pub(crate) struct Nats {
    pub(crate) process: Process,
    pub(crate) port: u16,
}

impl Nats {
    /// Starts a server with `flags`, on `port` or else on a free one.
    pub(crate) async fn start(port: Option<u16>, flags: &[&str]) -> Result<Self> {
        let program = if Path::new(DEBIAN_PATH).exists() { DEBIAN_PATH } else { "nats-server" };
        let port = port.map_or(-1, i32::from).to_string();
        let mut command = Command::new(program);
        let mut process =
            Process::start(command.args(["-a", "127.0.0.1", "-p", &port]).args(flags))?;
        let line = process.line_with("Listening for client connections").await?;
        let port = line.rsplit(':').next().context("no port")?.trim().parse()?;
        process.line_with("Server is ready").await?;
        Ok(Self { process, port })
    }

    pub(crate) fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }
}
