//! The checks in which the official `openai` and `anthropic` clients talk to the router.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::tools::Tools;
use super::{supervise, warmlane};
use crate::workspace::Workspace;
use crate::{all_of, named, process};

/// The clients against simulated engines.
pub(super) fn clients(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let (tools, binary) = (Tools::new(workspace)?, warmlane(workspace)?);
    let run = |script| supervise(tools.script(script)?.arg(&binary));
    all_of(["openai_client.py", "agent_clients.py"].map(|script| (script, run(script))))
}

/// Agent conversations against two real engines of each named kind, or of both kinds.
pub(super) fn run(workspace: &Workspace, engines: &[&str]) -> Result<()> {
    const ENGINES: &[&str] = &["vllm", "sglang"];
    let engines = if engines.is_empty() { ENGINES } else { engines };
    for engine in engines {
        named(ENGINES, engine, |name| name)?;
    }
    let (tools, binary) = (Tools::new(workspace)?, warmlane(workspace)?);
    let run = |engine: &str| {
        let folder =
            if engine == "sglang" { vllm_with(&tools, "sglang-cpu")? } else { tools.vllm()? };
        supervise(tools.script("live_agents.py")?.arg(&binary).arg(folder).arg(engine))
    };
    all_of(engines.iter().map(|engine| (*engine, run(engine))))
}

/// A real vLLM prefill worker and a decode worker.
pub(super) fn nixl(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let (tools, binary) = (Tools::new(workspace)?, warmlane(workspace)?);
    let folder = vllm_with(&tools, "vllm-nixl")?;
    supervise(tools.script("live_nixl.py")?.arg(binary).arg(folder))
}

/// vLLM's folder, once `script` has installed what it needs there.
fn vllm_with(tools: &Tools, script: &str) -> Result<PathBuf> {
    let folder = tools.vllm()?;
    process::run(Command::new(tools.scripts().join(script)).arg("install").arg(&folder))
        .with_context(|| format!("CANNOT RUN: `{script} install` failed"))?;
    Ok(folder)
}
