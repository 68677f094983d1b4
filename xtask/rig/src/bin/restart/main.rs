//! Warm restarts, from a file and from a peer. Further arguments choose among the parts: `kills`,
//! `mishaps` and `large`.

mod bench;
#[path = "../replicas/common.rs"]
mod common;
mod fill;
mod kills;
mod large;
mod mishaps;
#[expect(dead_code, reason = "its process is only kept here, never killed")]
#[path = "../replicas/nats.rs"]
mod nats;

use anyhow::{Result, bail};
use warmlane_rig::Binary;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (binary, mut parts) = Binary::from_args()?;
    if parts.is_empty() {
        parts = ["kills", "mishaps", "large"].map(String::from).into();
    }
    for part in parts {
        match part.as_str() {
            "kills" => kills::check(&binary).await?,
            "mishaps" => mishaps::check(&binary).await?,
            "large" => large::check(&binary).await?,
            _ => bail!("{part:?} is not one of: kills, mishaps, large"),
        }
    }
    Ok(())
}
