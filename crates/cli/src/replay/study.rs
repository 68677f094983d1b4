//! Runs the replays that a command asks for, on every core.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use warmlane_scheduler::{Settings, policy_named};
use warmlane_sim::{Outcome, Replay, Trace, highest_speedup};

/// About how many replays a search takes. Only the progress bar depends on it.
const SEARCH_RUNS: usize = 10;
/// The loads at which every policy's curve has a point.
const GRID_POINTS: usize = 7;
/// A run that ends sooner than this shows no progress bar.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);

/// How much to find out about each policy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Depth {
    /// The policy's figures at the given load.
    Once,
    /// Also the policy's highest rate within the SLO.
    Limits,
    /// Also the policy's attainment over a range of loads.
    Curves,
}

pub(super) struct Finding {
    pub(super) policy: String,
    pub(super) outcome: Outcome,
    /// The highest speed-up within the SLO, if one was sought and found.
    pub(super) limit: Option<f64>,
    /// The SLO attainment at each speed-up that was tried.
    pub(super) curve: Vec<(f64, f64)>,
}

pub(super) struct Study {
    /// What to call the traffic.
    pub(super) name: String,
    pub(super) replay: Replay,
    /// The trace's own requests a second, unless they all come at once.
    pub(super) rate: Option<f64>,
    pub(super) searched: bool,
    /// The speed-ups between which the curves are worth showing.
    pub(super) span: (f64, f64),
    pub(super) findings: Vec<Finding>,
}

impl Study {
    pub(super) fn run(
        name: String,
        trace: &Trace,
        replay: Replay,
        policies: &[&str],
        depth: Depth,
    ) -> Self {
        let rate = trace.rate();
        // Speed changes nothing for requests that all come at once.
        let depth = if rate.is_some() { depth } else { Depth::Once };
        let runs = [1, SEARCH_RUNS, SEARCH_RUNS + GRID_POINTS][depth as usize];
        let runner = Runner::new(trace, &replay, runs * policies.len());
        let mut findings = in_parallel(policies, |policy| runner.examine(policy, depth));

        let limits = || findings.iter().filter_map(|finding| finding.limit);
        let lowest = limits().fold(replay.speedup, f64::min);
        let highest = limits().fold(replay.speedup, f64::max);
        let span = (lowest * 0.5, highest * 1.3);
        if depth == Depth::Curves {
            let step = (span.1 - span.0) / (GRID_POINTS - 1) as f64;
            let grid: Vec<_> = (0..GRID_POINTS).map(|n| span.0 + step * n as f64).collect();
            for finding in &mut findings {
                let attainment =
                    |at: &f64| (*at, runner.run(&finding.policy, *at).summary().slo_attainment);
                let points = in_parallel(&grid, attainment);
                finding.curve.extend(points);
                finding.curve.sort_by(|one, other| one.0.total_cmp(&other.0));
            }
        }
        runner.bar.finish_and_clear();
        Self { name, replay, rate, searched: depth > Depth::Once, span, findings }
    }

    /// A finding's highest requests a second within the SLO.
    pub(super) fn highest_rate(&self, finding: &Finding) -> Option<f64> {
        Some(finding.limit? * self.rate?)
    }
}

struct Runner<'a> {
    trace: &'a Trace,
    replay: &'a Replay,
    bar: ProgressBar,
}

impl<'a> Runner<'a> {
    fn new(trace: &'a Trace, replay: &'a Replay, runs: usize) -> Self {
        let length = (runs * trace.requests().len()) as u64;
        let bar = ProgressBar::with_draw_target(Some(length), ProgressDrawTarget::hidden());
        if let Ok(style) = ProgressStyle::with_template("Replaying {wide_bar} {percent}% {elapsed}")
        {
            bar.set_style(style);
        }
        Self { trace, replay, bar }
    }

    fn examine(&self, policy: &str, depth: Depth) -> Finding {
        let given = self.replay.speedup;
        let outcome = self.run(policy, given);
        let mut curve = Vec::new();
        let attainment = |speedup| {
            let other = (speedup != given).then(|| self.run(policy, speedup));
            let attainment = other.as_ref().unwrap_or(&outcome).summary().slo_attainment;
            curve.push((speedup, attainment));
            attainment
        };
        let limit = if depth > Depth::Once { highest_speedup(given, attainment) } else { None };
        Finding { policy: policy.to_owned(), outcome, limit, curve }
    }

    fn run(&self, policy: &str, speedup: f64) -> Outcome {
        const STRIDE: u64 = 256;
        let mut replay = self.replay.clone();
        replay.speedup = speedup;
        let make =
            || policy_named(policy, &Settings::default()).expect("clap has checked the name");
        let mut ended = 0;
        replay.run_with_progress(self.trace, make, || {
            ended += 1;
            if ended % STRIDE == 0 {
                if self.bar.is_hidden() && self.bar.elapsed() > PROGRESS_DELAY {
                    self.bar.set_draw_target(ProgressDrawTarget::stderr());
                }
                self.bar.inc(STRIDE);
            }
        })
    }
}

/// Maps `items` in order, with a thread for each core.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices.map_while(|index| Some((index, work(items.get(index)?)))).collect::<Vec<_>>()
    };
    let cores = thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let mut results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(take_turns)).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined
            .flat_map(|done| done.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
