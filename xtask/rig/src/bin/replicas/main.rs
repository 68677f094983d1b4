//! Several routers as one, over a real NATS server. Further arguments choose among the parts:
//! `quality`, `faults`, `access` and `cost`.

mod access;
mod common;
mod cost;
mod faults;
mod nats;
mod quality;

use anyhow::{Result, bail};
use warmlane_rig::{Binary, Engine, Router, until};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (binary, mut parts) = Binary::from_args()?;
    if parts.is_empty() {
        parts = ["quality", "faults", "access", "cost"].map(String::from).into();
    }
    for part in parts {
        match part.as_str() {
            "quality" => quality::check(&binary).await?,
            "faults" => faults::check(&binary).await?,
            "access" => access::check(&binary).await?,
            "cost" => cost::measure(&binary).await?,
            _ => bail!("{part:?} is not one of: quality, faults, access, cost"),
        }
    }
    Ok(())
}

/// Simulated engines, for routers to be put in front of.
struct Site<'a> {
    binary: &'a Binary,
    engines: Vec<Engine>,
}

impl<'a> Site<'a> {
    async fn start(binary: &'a Binary, count: usize, flags: &[&str]) -> Result<Self> {
        let mut engines = Vec::new();
        for _ in 0..count {
            engines.push(binary.engine(flags).await?);
        }
        Ok(Self { binary, engines })
    }

    /// A router that is ready, and syncs through `nats` if that is given.
    async fn router(&self, nats: Option<&str>) -> Result<Router> {
        let workers = Vec::from_iter(self.engines.iter().map(Engine::url));
        let flags = Vec::from_iter(nats.into_iter().flat_map(|url| ["--replica-sync", url]));
        let router = self.binary.router(&workers, &flags).await?;
        router.wait_healthy(workers.len()).await?;
        Ok(router)
    }
}

/// Waits until each of `routers` counts the others as its peers, and no more.
async fn acquainted(routers: &[&Router]) -> Result<()> {
    for router in routers {
        let others = (routers.len() - 1) as f64;
        let met = async || Ok(router.metric("warmlane_replica_peers").await? == others);
        until("the routers have met", met).await?;
    }
    Ok(())
}
