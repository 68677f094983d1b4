//! `proxy WARMLANE [PART]... [OPTION]... [NAME=PROGRAM]...`: what each router costs, on mock workers.
//!
//! The parts are `turns`, `agents`, `saturation` and `instructions`; without any, all run. The names
//! `nginx`, `smg`, `vllm-router` and `envoy` give those programs. Any other name adds another build of
//! Warmlane. `--only=NAME,...` leaves out all others, and `--rounds=N` is for `turns`. With `--strict`,
//! a figure that misses its bound fails the run.

mod agents;
mod contender;
mod envoy;
mod events;
mod family;
mod instructions;
mod lineup;
mod load;
mod mock;
mod prompts;
mod report;
mod saturation;
mod turns;

use anyhow::{Context, Result, ensure};
use warmlane_rig::{Binary, Verdict};

use crate::lineup::Lineup;
use crate::prompts::Author;

const PARTS: [&str; 4] = ["turns", "agents", "saturation", "instructions"];
const ROUNDS: usize = 5;

/// What the parts share.
struct Bench {
    lineup: Lineup,
    author: Author,
    /// Whether the measurements are sound.
    verdict: Verdict,
    /// Whether the figures are within their bounds.
    bounds: Verdict,
}

// One thread for the client and the workers leaves a core to the router.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (binary, arguments) = Binary::from_args()?;
    let (mut lineup, mut parts, mut rounds) = (Lineup::new(&binary), Vec::new(), ROUNDS);
    let (mut only, mut is_strict) = (None, false);
    for argument in &arguments {
        match argument.split_once('=') {
            Some(("--rounds", count)) => {
                rounds = count.parse().context("--rounds takes a number")?
            }
            Some(("--only", names)) => only = Some(names),
            Some((name, program)) => lineup.add(name, program),
            None if argument == "--strict" => is_strict = true,
            None => parts.push(argument.as_str()),
        }
    }
    ensure!(rounds > 0, "--rounds must be above 0");
    ensure!(parts.iter().all(|part| PARTS.contains(part)), "the parts are {}", PARTS.join(", "));
    if let Some(names) = only {
        lineup.keep_only(names)?;
    }

    let author = Author::new(&binary).await?;
    let mut bench =
        Bench { lineup, author, verdict: Verdict::default(), bounds: Verdict::default() };
    for part in PARTS.into_iter().filter(|part| parts.is_empty() || parts.contains(part)) {
        match part {
            "turns" => turns::run(&mut bench, rounds).await?,
            "agents" => agents::run(&mut bench).await?,
            "saturation" => saturation::run(&mut bench).await?,
            _ => instructions::run(&mut bench).await?,
        }
    }
    bench.verdict.finish()?;
    if is_strict { bench.bounds.finish() } else { Ok(()) }
}
