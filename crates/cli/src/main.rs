//! Warmlane, a KV-cache-aware router for LLM inference: its commands, flags, files, signals and log output.

mod check;
mod config;
mod demo;
mod doctor;
mod explain;
#[cfg(feature = "kube")]
mod kube;
mod logging;
mod memory;
#[cfg(feature = "picker")]
mod picker;
mod ports;
mod reload;
mod replay;
mod serve;
mod sim_engine;

use std::error::Error;
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser};
use tokio::runtime::{Builder, Runtime};
use warmlane_fleet::SpecError;

use crate::config::{Settings, Sources};

/// Sends each LLM request to the worker that will serve it soonest, by what its KV cache holds.
#[derive(Parser)]
#[command(name = "warmlane", version, after_help = "To see it work, run `warmlane demo`.")]
enum Command {
    /// Run the router in front of vLLM, SGLang or llama.cpp servers
    #[command(after_help = config::HELP)]
    Serve(Settings),
    /// Validate the settings of `serve` offline, and print them as they are understood
    #[command(after_help = config::HELP)]
    Check(Settings),
    /// Test each worker, and say what would keep cache routing from working
    #[command(after_help = config::HELP)]
    Doctor(Settings),
    /// Say why requests went where they did, from logs or from a running router
    Explain(explain::Args),
    /// Compare round-robin with the default policy, on simulated engines
    Demo(demo::Args),
    /// Replay a trace on virtual time, and compare policies on it
    Replay(replay::Args),
    /// Run one simulated engine
    SimEngine(sim_engine::Args),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let outcome = run();
    logging::flush();
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> anyhow::Result<ExitCode> {
    let matches = Command::command().try_get_matches().or_else(|error| {
        match error.source().and_then(|cause| cause.downcast_ref()) {
            // clap would repeat the value, and so the password.
            Some(SpecError::Credentials) => Err(SpecError::Credentials),
            _ => error.exit(),
        }
    })?;
    let sources = || matches.subcommand().map(|(_, flags)| Sources::new(flags)).unwrap_or_default();
    match Command::from_arg_matches(&matches)? {
        Command::Serve(_) => serve::run(&sources())?,
        Command::Check(_) => check::run(&sources())?,
        Command::Doctor(_) => return doctor::run(&sources()),
        Command::Explain(args) => explain::run(&args)?,
        Command::Demo(args) => demo::run(&args)?,
        Command::Replay(args) => replay::run(args)?,
        Command::SimEngine(args) => block_on(None, sim_engine::run(args))?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "warmlane", &mut script);
            std::io::Write::write_all(&mut std::io::stdout(), &script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs `task` on `threads` threads, or one for each core, and waits for no other task after it.
fn block_on<T>(
    threads: Option<NonZeroUsize>,
    task: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let mut builder = Builder::new_multi_thread();
    if let Some(threads) = threads {
        builder.worker_threads(threads.get());
    }
    let runtime: Runtime = builder.enable_all().build().context("cannot start the runtime")?;
    memory::start_purging().context("cannot start a thread")?;
    let result = runtime.block_on(task);
    runtime.shutdown_background();
    result
}
