//! `cargo xtask bench NAME`: measurements too large for a crate's own criterion benchmarks.

use anyhow::Result;

use crate::workspace::Workspace;
use crate::{Task, process};

pub(crate) const ALL: &[Task] = &[("peers", peers)];

/// Warmlane's crates beside those of other routers.
fn peers(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let run = ["run", "--release", "--manifest-path", "crates/peers/Cargo.toml", "--"];
    process::run(workspace.cargo(&run).args(arguments))
}
