//! `cargo xtask bench NAME`: measurements too large for a crate's own criterion benchmarks.

use std::path::PathBuf;

use anyhow::Result;

use crate::e2e::envoy::envoy;
use crate::e2e::rig;
use crate::e2e::tools::Tools;
use crate::workspace::Workspace;
use crate::{Task, process};

pub(crate) const ALL: &[Task] = &[
    ("peers", peers),
    ("proxy", proxy),
    ("ranking", |workspace, arguments| rig(workspace, "ranking", arguments)),
    ("snapshot", |workspace, arguments| rig(workspace, "snapshot", arguments)),
];

/// Each is a package on PyPI, and the program that it installs.
const PEER_ROUTERS: [(&str, &str); 2] = [("smg", "1.13.0"), ("vllm-router", "0.1.17")];

/// Warmlane's crates beside those of other routers.
fn peers(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let run = ["run", "--release", "--manifest-path", "crates/peers/Cargo.toml", "--"];
    process::run(workspace.cargo(&run).args(arguments))
}

/// The binary beside nginx and other routers. The targets of a peer that is missing fail.
fn proxy(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let tools = Tools::new(workspace)?;
    // Debian puts it outside an ordinary user's path.
    let nginx = Some(PathBuf::from("/usr/sbin/nginx")).filter(|path| path.exists());
    let mut programs = vec![format!("nginx={}", nginx.unwrap_or("nginx".into()).display())];
    for (name, version) in PEER_ROUTERS {
        match tools.virtual_env(name, &format!("{name}=={version}")) {
            Ok(folder) => programs.push(format!("{name}={}/bin/{name}", folder.display())),
            Err(error) => eprintln!("{error:#}"),
        }
    }
    match envoy(&tools) {
        Ok(program) => programs.push(format!("envoy={}", program.display())),
        Err(error) => eprintln!("{error:#}"),
    }
    let programs = programs.iter().map(String::as_str);
    rig(workspace, "proxy", &Vec::from_iter(programs.chain(arguments.iter().copied())))
}
