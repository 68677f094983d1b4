//! Measures Warmlane's index and scheduler beside `kv-index` and `dynamo-kv-router`.
//!
//! The contenders take turns on the same work in one process with one allocator, and are timed in
//! CPU time. Inputs are built outside the timer, and every answer is checked against a plain model
//! of the engines' caches. The output is Markdown.

mod fleet;
mod index;
mod measure;
mod scale;
mod scheduler;
mod workload;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

/// It reports the bytes in use, and is kinder than the system's to code that allocates often.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[derive(Parser)]
#[command(about)]
struct Args {
    /// What to measure [default: all three]
    suite: Option<Suite>,
    /// A trace in Mooncake's format for the index to replay [default: built-in conversations]
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Run only the index and scheduler rows with this many workers
    #[arg(long, value_name = "N", value_parser = ["8", "64", "1024"])]
    workers: Option<String>,
    /// Run only the index rows with this kind of removal
    #[arg(long, value_name = "KIND")]
    removals: Option<fleet::Removals>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Suite {
    /// Replay a workload's lookups and events through each index
    Index,
    /// Select, book and free a request through each scheduler
    Scheduler,
    /// Warmlane's index alone: ten times the usual size, restoring, and beside a writer
    Scale,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let wanted = |suite| args.suite.is_none_or(|chosen| chosen == suite);
    let pools = match &args.workers {
        Some(workers) => vec![workers.parse()?],
        None => vec![8, 64, 1024],
    };
    let requests = match &args.trace {
        Some(path) => workload::read_trace(path)?,
        None => workload::conversations(),
    };
    if wanted(Suite::Index) {
        index::compare(&requests, &pools, args.removals)?;
    }
    if wanted(Suite::Scheduler) {
        scheduler::compare(&pools)?;
    }
    if wanted(Suite::Scale) {
        scale::check()?;
    }
    Ok(())
}
