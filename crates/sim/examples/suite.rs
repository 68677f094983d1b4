//! Judges one policy against the published ones, on seven workloads at their operating points.
//!
//! ```sh
//! cargo run --release -p warmlane-sim --no-default-features --example suite -- TRACE.jsonl
//! ```

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::{self, File};
use std::io::{BufReader, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use warmlane_core::BlockSize;
use warmlane_scheduler::{DEFAULT_POLICY, POLICY_NAMES, Settings, policy_named};
use warmlane_sim::{Profile, Replay, Summary, Trace, Workload, highest_speedup};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The policy that sets the operating points.
const REFERENCE: &str = "linear";
const BASELINES: [&str; 6] =
    [REFERENCE, "linear-tuned", "lmetric", "two-tier", "least-loaded", "round-robin"];

/// The most that the geometric means of the mean-TTFT ratios may be: to `linear`, and to the best.
const MEAN_TARGETS: [f64; 2] = [0.70, 0.90];
/// How far any one workload may fall behind.
const SLACK: f64 = 0.03;
const P99_LIMIT: f64 = 1.15;

#[derive(Parser)]
#[command(about = "Judges a policy on the suite. Fails if it misses a target or a limit.")]
struct Args {
    /// Mooncake's conversation trace. Without it only the built-in workloads run.
    trace: Option<PathBuf>,
    /// The policy to judge.
    #[arg(long, default_value = DEFAULT_POLICY, value_parser = POLICY_NAMES.to_vec())]
    policy: String,
    /// Run only these workloads.
    #[arg(long, value_delimiter = ',', value_parser = CASES.map(|case| case.name))]
    only: Vec<String>,
    /// The seeds to average over.
    #[arg(long, value_delimiter = ',', default_value = "1,2,3")]
    seeds: Vec<u64>,
    /// Keep the operating points and the baselines' results in this file between runs. Delete it
    /// after changing anything but the judged policy.
    #[arg(long)]
    keep: Option<PathBuf>,
    /// Run at this multiple of each operating point.
    #[arg(long, default_value_t = 1.0)]
    load: f64,
    /// Also find each policy's highest rate within the SLO, under the first seed.
    #[arg(long)]
    rates: bool,
    /// Print every policy's figures.
    #[arg(long, short)]
    verbose: bool,
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    /// `None` is the conversation trace.
    workload: Option<Workload>,
    workers: usize,
    /// How many of the workers are three times slower.
    slow: usize,
    kv_tokens: u64,
    block_size: BlockSize,
    /// Where the search for a speed-up begins.
    guess: f64,
}

const fn conversation(name: &'static str, workers: usize, kv_tokens: u64, guess: f64) -> Case {
    Case {
        name,
        workload: None,
        workers,
        slow: 0,
        kv_tokens,
        block_size: BlockSize::DEFAULT,
        guess,
    }
}

const fn built_in(workload: Workload) -> Case {
    Case {
        workload: Some(workload),
        ..conversation(workload.as_str(), 8, workload.kv_tokens(), 1.0)
    }
}

const CASES: [Case; 7] = [
    conversation("8x450k", 8, 450_000, 2.0),
    conversation("8x2m", 8, 2_000_000, 2.0),
    conversation("32x450k", 32, 450_000, 8.0),
    built_in(Workload::Agents),
    built_in(Workload::Tenants),
    built_in(Workload::Unique),
    Case { slow: 4, ..conversation("mixed", 8, 450_000, 1.0) },
];

/// The fleet on which Dynamo's own replay was measured, and the hit rates that it gave.
const CALIBRATION: Case = Case {
    block_size: BlockSize::new(64).unwrap(),
    ..conversation("calibration", 8, 16_384 * 64, 1.0)
};
const DYNAMO_HIT_RATES: [(&str, f64); 2] = [("round-robin", 0.082), (REFERENCE, 0.199)];

/// Runs replays, and remembers those that cannot have changed.
struct Bench {
    args: Args,
    conversation: Option<Trace>,
    kept: BTreeMap<String, Summary>,
}

impl Bench {
    fn with_trace<T>(&self, case: &Case, seed: u64, read: impl FnOnce(&Trace) -> T) -> Result<T> {
        Ok(match case.workload {
            Some(workload) => read(&workload.trace(seed)),
            None => read(self.conversation.as_ref().ok_or("this workload needs the trace")?),
        })
    }

    fn run(&mut self, case: &Case, policy: &str, seed: u64, speedup: f64) -> Result<Summary> {
        let key = format!("{} {policy} seed {seed} x{speedup}", case.name);
        if let Some(summary) = self.kept.get(&key) {
            return Ok(*summary);
        }
        let mut replay = Replay::new(case.workers, case.kv_tokens);
        replay.workers[..case.slow].fill(Profile::default().faster(1.0 / 3.0));
        (replay.seed, replay.speedup, replay.block_size) = (seed, speedup, case.block_size);
        let make = || policy_named(policy, &Settings::default()).expect("the name is a policy's");
        let summary = self.with_trace(case, seed, |trace| replay.run(trace, make).summary())?;
        if BASELINES.contains(&policy) {
            self.kept.insert(key, summary);
            if let Some(path) = &self.args.keep {
                fs::write(path, serde_json::to_vec(&self.kept)?)?;
            }
        }
        Ok(summary)
    }

    /// The highest speed-up at which `policy` meets the SLO under `seed`.
    fn limit(&mut self, case: &Case, policy: &str, seed: u64) -> Result<Option<f64>> {
        // A recorded trace is the same under every seed. A generated one has a limit of its own,
        // and another seed's could lie past the point at which its caches collapse.
        let seed = if case.workload.is_some() { seed } else { 1 };
        let mut failure = None;
        let found = highest_speedup(case.guess, |speedup| {
            let summary =
                self.run(case, policy, seed, speedup).map_err(|error| failure = Some(error));
            summary.map_or(0.0, |summary| summary.slo_attainment)
        });
        failure.map_or(Ok(found), Err)
    }

    /// `speedups` has one for each seed.
    fn figures(&mut self, case: &Case, policy: &str, speedups: &[f64]) -> Result<Figures> {
        let seeds = self.args.seeds.clone();
        let runs = seeds.iter().zip(speedups).map(|(seed, at)| self.run(case, policy, *seed, *at));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        let mean = |of: fn(&Summary) -> f64| runs.iter().map(of).sum::<f64>() / runs.len() as f64;
        Ok(Figures {
            ttft: mean(|run| run.ttft_ms.mean),
            p99: mean(|run| run.ttft_ms.p99),
            e2e: mean(|run| run.e2e_ms.mean),
            throughput: mean(|run| run.output_tokens_per_s),
            hit_rate: mean(|run| run.hit_rate),
            slo: mean(|run| run.slo_attainment),
            rejected: runs.iter().map(|run| run.rejected).sum(),
        })
    }

    /// Says whether the hit rates are within two points of Dynamo's.
    fn calibrate(&mut self) -> Result<bool> {
        let mut close = true;
        for (policy, theirs) in DYNAMO_HIT_RATES {
            let ours =
                self.figures(&CALIBRATION, policy, &vec![1.0; self.args.seeds.len()])?.hit_rate;
            let within = (ours - theirs).abs() <= 0.02;
            let (ours, theirs) = (ours * 100.0, theirs * 100.0);
            println!(
                "calibration: {policy} reuses {ours:.1}%{} (Dynamo's replay: {theirs:.1}%)",
                mark(within)
            );
            close &= within;
        }
        Ok(close)
    }

    /// Prints one workload's rows. Returns its two TTFT ratios, and whether it is within the limits.
    fn judge(&mut self, case: &Case) -> Result<([f64; 2], bool)> {
        let (judged, seeds) = (self.args.policy.clone(), self.args.seeds.clone());
        let mut speedups = Vec::new();
        for seed in &seeds {
            let point = self.limit(case, REFERENCE, *seed)?.ok_or("there is no operating point")?;
            speedups.push(point * self.args.load);
        }
        let speedup = speedups.iter().sum::<f64>() / speedups.len() as f64;
        let mut all = Vec::new();
        for policy in BASELINES.into_iter().filter(|name| *name != judged).chain([&*judged]) {
            all.push((policy, self.figures(case, policy, &speedups)?));
        }
        let (own, baselines) = (all[all.len() - 1].1, &all[..all.len() - 1]);
        let linear = self.figures(case, REFERENCE, &speedups)?;
        let (best_name, best) = *baselines
            .iter()
            .min_by(|(_, one), (_, other)| one.ttft.total_cmp(&other.ttft))
            .ok_or("there is no baseline")?;

        let ratios = [own.ttft / linear.ttft, own.ttft / best.ttft];
        let limited = [
            (ratios[1], ratios[1] <= 1.0 + SLACK),
            (own.p99 / linear.p99, own.p99 <= linear.p99 * P99_LIMIT),
            (own.e2e / linear.e2e, own.e2e <= linear.e2e * (1.0 + SLACK)),
            (
                own.throughput / linear.throughput,
                own.throughput >= linear.throughput * (1.0 - SLACK),
            ),
        ];
        print!("{:<8} {speedup:>8.3} {:>8.1} {:>8.3} ", case.name, own.ttft, ratios[0]);
        limited.iter().for_each(|(ratio, within)| print!("{ratio:>8.3}{}", mark(*within)));
        println!(
            "{:>5}{} {:>5.1}% {:>5.1}%  {best_name}",
            own.rejected,
            mark(own.rejected == 0),
            own.hit_rate * 100.0,
            own.slo * 100.0,
        );
        for (policy, figures) in &all {
            if self.args.rates {
                let rate = self.with_trace(case, seeds[0], Trace::rate)?;
                let limit =
                    self.limit(case, policy, seeds[0])?.zip(rate).map(|(limit, rate)| limit * rate);
                let limit = limit.map_or("none".to_owned(), |rate| format!("{rate:.2}"));
                println!("    {policy:<13} {figures}  highest rate {limit}/s");
            } else if self.args.verbose {
                println!("    {policy:<13} {figures}");
            }
        }
        Ok((ratios, own.rejected == 0 && limited.iter().all(|(_, within)| *within)))
    }
}

/// Means over the seeds, in milliseconds and shares; `rejected` is a sum.
#[derive(Clone, Copy)]
struct Figures {
    ttft: f64,
    p99: f64,
    e2e: f64,
    throughput: f64,
    hit_rate: f64,
    slo: f64,
    rejected: usize,
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { ttft, p99, e2e, hit_rate, slo, .. } = self;
        write!(f, "ttft {ttft:>8.1}  p99 {p99:>8.0}  e2e {e2e:>8.0}  ")?;
        write!(f, "hit {:>4.1}%  slo {:>5.1}%", hit_rate * 100.0, slo * 100.0)
    }
}

fn mark(within: bool) -> char {
    if within { ' ' } else { '!' }
}

/// Prints the geometric means of `ratios`, and says whether they meet their targets.
fn means(label: &str, ratios: &[[f64; 2]]) -> bool {
    let [linear, best] = [0, 1].map(|which| {
        (ratios.iter().map(|pair| pair[which].ln()).sum::<f64>() / ratios.len() as f64).exp()
    });
    let met = [linear <= MEAN_TARGETS[0], best <= MEAN_TARGETS[1]];
    println!(
        "{label} ({}): {linear:.3}{} of linear, {best:.3}{} of the best baseline; \
         targets {MEAN_TARGETS:.2?}",
        ratios.len(),
        mark(met[0]),
        mark(met[1]),
    );
    met == [true; 2]
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let read =
        |path| Ok(Trace::read(BufReader::new(File::open(path)?), Trace::MOONCAKE_BLOCK_SIZE)?);
    let conversation: Result<_> = args.trace.as_ref().map(read).transpose();
    let kept = match args.keep.as_ref().map(fs::read) {
        Some(Ok(bytes)) => serde_json::from_slice(&bytes)?,
        Some(Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => BTreeMap::new(),
    };
    let mut bench = Bench { args, conversation: conversation?, kept };

    println!(
        "{}, simulated. Ratios are to linear unless they say best; ! is a miss.",
        bench.args.policy
    );
    println!(
        "workload speed-up  ttft ms     ttft ttft/best      p99      e2e    tok/s   rej.   hits    SLO  best"
    );
    let (mut suite, mut conversations, mut passed) = (Vec::new(), Vec::new(), true);
    for case in &CASES {
        if !bench.args.only.is_empty() && !bench.args.only.iter().any(|name| name == case.name) {
            continue;
        }
        if case.workload.is_none() && bench.conversation.is_none() {
            println!("{:<8} NOT RUN: it needs the conversation trace", case.name);
            passed = false;
            continue;
        }
        let (ratios, within_limits) = bench.judge(case)?;
        passed &= within_limits;
        suite.push(ratios);
        conversations.extend((case.workload.is_none() && case.slow == 0).then_some(ratios));
    }
    for (label, ratios) in [("all workloads", suite), ("conversation fleets", conversations)] {
        passed &= ratios.is_empty() || means(label, &ratios);
    }
    if bench.conversation.is_some() {
        passed &= bench.calibrate()?;
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
