//! `cargo xtask e2e NAME`: the checks that need outside programs. Most run the release binary.

mod agents;
mod api;
pub(crate) mod envoy;
mod install;
pub(crate) mod tools;

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use self::tools::Tools;
use crate::process::{self, Supervised};
use crate::workspace::Workspace;
use crate::{Task, all_of, named};

pub(crate) const ALL: &[Task] = &[
    ("scripts", scripts),
    ("licences", licences),
    ("api", api::run),
    ("openai", agents::clients),
    ("page", page),
    ("page-vllm", page_on_vllm),
    ("metrics", metrics),
    ("monitoring", monitoring),
    ("otlp", otlp),
    ("kube", kube),
    ("replicas", |workspace, arguments| rig(workspace, "replicas", arguments)),
    ("restart", |workspace, arguments| rig(workspace, "restart", arguments)),
    ("bodies", |workspace, arguments| rig(workspace, "bodies", arguments)),
    ("soak", |workspace, arguments| rig(workspace, "soak", arguments)),
    ("envoy", envoy::simulated),
    ("envoy-vllm", envoy::live),
    ("templates", templates),
    ("vllm", vllm),
    ("faults", |workspace, arguments| on_vllm(workspace, "live_faults.py", arguments)),
    ("routing", |workspace, arguments| on_vllm(workspace, "live_routing.py", arguments)),
    ("agents", agents::run),
    ("nixl", agents::nixl),
    ("llamacpp", llamacpp),
    ("aiperf", aiperf),
    ("install", install::run),
];

/// Lints and type-checks the project's Python and JavaScript.
fn scripts(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let (tools, files) = (Tools::new(workspace)?, workspace.files("py")?);
    let python = tools.python()?;
    let check = |words: &[&str]| {
        let mut command = Command::new(&python);
        process::run(command.arg("-m").args(words).args(&files).current_dir(tools.scripts()))
    };
    let mut steps = vec![
        ("ruff check", check(&["ruff", "check", "--config", "ruff.toml"])),
        ("ruff format", check(&["ruff", "format", "--check", "--config", "ruff.toml"])),
        ("mypy", check(&["mypy", "--strict"])),
    ];
    let js = tools.scripts().join("js");
    if js.exists() {
        tools::require("npm", "Node.js")?;
        let npm = |words: &[&str]| process::run(Command::new("npm").args(words).current_dir(&js));
        steps.push(("npm run lint", npm(&["ci"]).and_then(|()| npm(&["run", "lint"]))));
    }
    all_of(steps)
}

/// Holds every dependency to `.deny.toml`. Advisories are left out, as they need the network.
fn licences(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let mut deny = Command::new(Tools::new(workspace)?.deny()?);
    deny.args(["--workspace", "--locked", "check", "licenses", "sources", "bans"]);
    process::run(deny.current_dir(workspace.root()))
}

/// Takes a folder for the screenshots, and then the names of the checks to run, or else runs all.
fn page(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let tools = Tools::new(workspace)?;
    let (screenshots, checks) = (screenshots(&tools, arguments)?, arguments.iter().skip(1));
    supervise(tools.script("page.py")?.arg(warmlane(workspace)?).arg(screenshots).args(checks))
}

fn page_on_vllm(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let tools = Tools::new(workspace)?;
    let screenshots = screenshots(&tools, arguments)?;
    let mut script = tools.script("live_page.py")?;
    supervise(script.arg(warmlane(workspace)?).arg(tools.vllm()?).arg(screenshots))
}

/// The folder for a browser's screenshots. Fails if there is no browser.
fn screenshots(tools: &Tools, arguments: &[&str]) -> Result<PathBuf> {
    tools::require("chromium", "Debian's chromium")?;
    let folder = arguments.first().map_or_else(|| tools.folder("page"), PathBuf::from);
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

fn metrics(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    ensure!(arguments.is_empty(), "this check takes no arguments; `otlp` checks the spans");
    tools::require("promtool", "Prometheus")?;
    supervise(Tools::new(workspace)?.script("metrics.py")?.arg(warmlane(workspace)?))
}

fn monitoring(workspace: &Workspace, _: &[&str]) -> Result<()> {
    tools::require("promtool", "Prometheus")?;
    tools::require("prometheus", "Prometheus")?;
    supervise(Tools::new(workspace)?.script("monitoring.py")?.arg(warmlane(workspace)?))
}

/// The feature needs a build of its own. Nothing is timed, so a debug build does.
fn otlp(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let tools = Tools::new(workspace)?;
    let binary = given_or_built(workspace, &["--features", "otlp"])?;
    supervise(tools.script("otlp.py")?.arg(binary).arg(tools.rotel()?))
}

/// Runs the named parts, or all three.
fn kube(workspace: &Workspace, parts: &[&str]) -> Result<()> {
    tools::require("curl", "curl")?;
    tools::require("nats-server", "nats-server")?;
    tools::require("promtool", "Prometheus")?;
    let tools = Tools::new(workspace)?;
    let mut script = tools.script("kube.py")?;
    supervise(script.arg(warmlane(workspace)?).arg(tools.kubernetes()?).args(parts))
}

/// Compares the rendering of public chat templates with Jinja2's.
fn templates(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let tools = Tools::new(workspace)?;
    let render = build(workspace, &["-p", "warmlane-prompt", "--example", "render"])?;
    let mut script = tools.script("templates.py")?;
    supervise(script.arg(render).arg(tools.template_packages()?).args(arguments))
}

/// Runs the named parts, or all three.
fn vllm(workspace: &Workspace, parts: &[&str]) -> Result<()> {
    const PARTS: &[&str] = &["chats", "recovery", "parity"];
    let parts = if parts.is_empty() { PARTS } else { parts };
    parts.iter().try_for_each(|part| named(PARTS, part, |name| name).map(drop))?;
    let (tools, binary) = (Tools::new(workspace)?, warmlane(workspace)?);
    let folder = tools.vllm()?;
    let run = |part: &str| {
        let mut script = tools.script("live_vllm.py")?;
        script.arg(&binary).arg(&folder).arg(part);
        if part == "parity" {
            script.arg(build(workspace, &["-p", "warmlane-prompt", "--example", "parity"])?);
        }
        supervise(&mut script)
    };
    all_of(parts.iter().map(|part| (*part, run(part))))
}

/// Runs a script that takes the binary and vLLM's folder.
fn on_vllm(workspace: &Workspace, script: &str, arguments: &[&str]) -> Result<()> {
    let tools = Tools::new(workspace)?;
    supervise(tools.script(script)?.arg(warmlane(workspace)?).arg(tools.vllm()?).args(arguments))
}

fn llamacpp(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let tools = Tools::new(workspace)?;
    supervise(tools.script("live_llamacpp.py")?.arg(warmlane(workspace)?).arg(tools.llamacpp()?))
}

fn aiperf(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let [trace, rest @ ..] = arguments else {
        bail!("CANNOT RUN: give the path of a trace in Mooncake's format: aiperf TRACE [REQUESTS]");
    };
    ensure!(fs::exists(trace)?, "CANNOT RUN: there is no file {trace}");
    let tools = Tools::new(workspace)?;
    let mut script = tools.script("aiperf_trace.py")?;
    supervise(script.arg(warmlane(workspace)?).arg(tools.aiperf()?).arg(trace).args(rest))
}

/// Runs a program of `xtask/rig` on the release binary.
pub(crate) fn rig(workspace: &Workspace, name: &str, arguments: &[&str]) -> Result<()> {
    let binary = warmlane(workspace)?;
    let program = build(workspace, &["--release", "-p", "warmlane-rig", "--bin", name])?;
    supervise(Command::new(program).arg(binary).args(arguments))
}

/// The binary under test: the one that `WARMLANE_E2E_BINARY` names, or a release build.
fn warmlane(workspace: &Workspace) -> Result<PathBuf> {
    given_or_built(workspace, &["--release"])
}

fn given_or_built(workspace: &Workspace, flags: &[&str]) -> Result<PathBuf> {
    match env::var_os("WARMLANE_E2E_BINARY") {
        Some(path) => Ok(std::path::absolute(path)?),
        None => build(workspace, &[flags, &["-p", "warmlane", "--bin", "warmlane"]].concat()),
    }
}

/// Builds the one program that `selection` names, and gives its path.
fn build(workspace: &Workspace, selection: &[&str]) -> Result<PathBuf> {
    let mut cargo = workspace.cargo(&["build", "--message-format", "json-render-diagnostics"]);
    let messages = process::output(cargo.args(selection))?;
    let executable =
        |line| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.into());
    messages.lines().rev().find_map(executable).context("cargo built no program")
}

/// Runs a check, and ends all that it started, however it ends itself.
fn supervise(check: &mut Command) -> Result<()> {
    // The router would take these for settings of its own.
    check.env_remove("WARMLANE_E2E_BINARY").env_remove("WARMLANE_E2E_CACHE");
    let status = Supervised::start(check)?.wait()?;
    ensure!(status.success(), "the check ended with {status}");
    Ok(())
}
