//! Judges one policy against the published ones, on the suite's workloads or on random ones.
//!
//! ```sh
//! cargo run --release -p warmlane-sim --no-default-features --example suite -- \
//!     CHAT.jsonl --sessions SESSIONS.jsonl
//! ```

mod cases;
mod figures;
mod recorded;
mod runner;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use warmlane_scheduler::{DEFAULT_POLICY, POLICY_NAMES};

use self::cases::Case;
use self::figures::{Comparison, E2E, P99, Runs, TTFT, mean};
use self::recorded::Recording;
use self::runner::Runner;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The policy that sets the operating points.
const REFERENCE: &str = "linear";
const BASELINES: [&str; 6] =
    [REFERENCE, "linear-tuned", "lmetric", "two-tier", "least-loaded", "round-robin"];

/// The hit rates that Dynamo's own replay gave on the calibration's fleet.
const DYNAMO_HIT_RATES: [(&str, f64); 2] = [("round-robin", 0.082), (REFERENCE, 0.199)];

#[derive(Parser)]
#[command(about = "Judges a policy. Fails if it is over 10% behind a baseline on any workload.")]
struct Args {
    /// Mooncake's conversation trace.
    trace: Option<PathBuf>,
    /// Recorded agent conversations, whose lines have a "session".
    #[arg(long, value_name = "FILE")]
    sessions: Option<PathBuf>,
    /// The policy to judge.
    #[arg(long, default_value = DEFAULT_POLICY, value_parser = POLICY_NAMES.to_vec())]
    policy: String,
    /// Run only these workloads.
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Run this many random workloads and fleets, in place of the suite.
    #[arg(long, value_name = "N")]
    random: Option<u64>,
    /// The seed of the first random workload.
    #[arg(long, value_name = "SEED", default_value_t = 1)]
    random_from: u64,
    /// The seeds to average over. Each has arrivals of its own.
    #[arg(long, value_delimiter = ',', default_value = "1,2,3")]
    seeds: Vec<u64>,
    /// Keep the operating points and the baselines' results in this file between runs. Delete it
    /// after changing anything but the judged policy.
    #[arg(long)]
    keep: Option<PathBuf>,
    /// Run at this multiple of each operating point.
    #[arg(long, default_value_t = 1.0)]
    load: f64,
    /// Run at this many requests a second, in place of each operating point.
    #[arg(long, conflicts_with_all = ["load", "random"])]
    rate: Option<f64>,
    /// Protect sessions under every policy, and let requests wait for as long as that takes.
    #[arg(long)]
    protect_sessions: bool,
    /// Also find each policy's highest rate within the SLO.
    #[arg(long)]
    rates: bool,
    /// Print every policy's figures.
    #[arg(long, short)]
    verbose: bool,
}

/// Runs every policy on `case`. `None` if the case needs a recording that was not given.
fn compare(
    runner: &mut Runner,
    args: &Args,
    case: &Case,
    seeds: &[u64],
) -> Result<Option<Comparison>> {
    let mut case = case.clone();
    if args.protect_sessions {
        case.name += "+";
        case.fleet.queue.protect_sessions = true;
        case.fleet.queue.max_wait = Duration::MAX;
    }
    let runs = |policy: &str| Runs { policy: policy.to_owned(), ..Runs::default() };
    let mut judged = runs(&args.policy);
    let mut baselines = Vec::from(BASELINES.map(runs));
    let (mut rates, mut description) = (Vec::new(), String::new());
    for &seed in seeds {
        let Some(mut trial) = runner.trial(&case, seed)? else { return Ok(None) };
        let speedup = match args.rate {
            Some(rate) => rate / trial.rate(1.0),
            None => {
                // Some random traffic meets the SLO at every rate or at none. It runs at its own speed.
                let limit = trial.limit(REFERENCE, 1.0).or(args.random.map(|_| 1.0));
                limit.ok_or("there is no operating point")? * case.load * args.load
            }
        };
        rates.push(trial.rate(speedup));
        description = trial.describe();
        for runs in baselines.iter_mut().chain([&mut judged]) {
            runs.summaries.push(trial.run(&runs.policy, speedup));
            if args.rates {
                let limit = trial.limit(&runs.policy, speedup);
                runs.rates.push(limit.map_or(f64::NAN, |limit| trial.rate(limit)));
            }
        }
    }
    if let Some(path) = &args.keep {
        runner.save(path)?;
    }
    Ok(Some(Comparison { name: case.name, description, rates, judged, baselines }))
}

fn print(comparison: &Comparison, args: &Args) {
    println!("{comparison}");
    if args.verbose || args.rates {
        println!("    {}", comparison.description);
        for runs in comparison.baselines.iter().chain([&comparison.judged]) {
            println!("    {runs}");
        }
    }
}

/// Says whether the hit rates are within two points of Dynamo's.
fn calibrate(runner: &mut Runner) -> Result<bool> {
    let case = Case::calibration();
    let Some(mut trial) = runner.trial(&case, 1)? else { return Ok(false) };
    let mut close = true;
    for (policy, theirs) in DYNAMO_HIT_RATES {
        let (ours, theirs) = (trial.run(policy, 1.0).hit_rate * 100.0, theirs * 100.0);
        println!("calibration: {policy} reuses {ours:.1}% (Dynamo's replay: {theirs:.1}%)");
        close &= (ours - theirs).abs() <= 2.0;
    }
    Ok(close)
}

fn chosen_cases(only: &[String]) -> Result<Vec<Case>> {
    if only.is_empty() {
        return Ok(cases::published());
    }
    let all: Vec<_> = cases::published().into_iter().chain(cases::tuning()).collect();
    let named = |name: &String| {
        let case = all.iter().find(|case| case.name == *name).cloned();
        let names: Vec<_> = all.iter().map(|case| &*case.name).collect();
        case.ok_or_else(|| format!("{name:?} is not one of: {}", names.join(", ")).into())
    };
    only.iter().map(named).collect()
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let mut runner = Runner::default();
    runner.chat = args.trace.as_deref().map(Recording::read).transpose()?;
    runner.sessions = args.sessions.as_deref().map(Recording::read).transpose()?;
    if let Some(path) = &args.keep {
        runner.load(path)?;
    }
    let mut plan = Vec::new();
    if let Some(count) = args.random {
        for seed in (args.random_from..).take(count as usize) {
            plan.push((Case::random(seed), vec![seed]));
        }
    } else {
        let cases = chosen_cases(&args.only)?.into_iter();
        plan.extend(cases.map(|case| (case, args.seeds.clone())));
    }

    println!("{}, simulated. Each ratio has its own best baseline; ! is a miss.", args.policy);
    println!("{}", Comparison::HEADER);
    let mut all = Vec::new();
    for (case, seeds) in &plan {
        match compare(&mut runner, &args, case, seeds)? {
            Some(comparison) => {
                print(&comparison, &args);
                all.push(comparison);
            }
            None => println!("{:<17} NOT RUN: it needs a recorded trace", case.name),
        }
    }
    let within = all.iter().filter(|one| one.is_within_limits()).count();
    let to_reference = mean(all.iter().map(|one| one.ttft_to_reference().ln())).exp();
    let [ttft, p99, e2e] =
        [TTFT, P99, E2E].map(|measure| mean(all.iter().map(|one| one.to_best(measure).ln())).exp());
    println!(
        "{within} of {} within the limits. Geometric means: ttft {to_reference:.3} of linear's and \
         {ttft:.3} of the best, p99 {p99:.3}, e2e {e2e:.3}",
        plan.len(),
    );
    let mut passed = within == plan.len();
    if args.only.is_empty() && args.random.is_none() {
        passed &= calibrate(&mut runner)?;
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
