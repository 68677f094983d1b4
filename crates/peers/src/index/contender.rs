//! The one timed loop that every index goes through.

use std::time::{Duration, Instant};

use crate::fleet::{Batch, Event};
use crate::measure::timed;

/// Requests whose inputs are built at a time. In a router they have just been hashed or decoded,
/// and so are in the CPU's cache.
const FRESH: usize = 10;

/// One request: a lookup, then the events of the worker that served it.
pub struct Step {
    /// The hash of each prompt block's own tokens.
    pub contents: Vec<u64>,
    /// The right answer, by worker.
    pub expected: Vec<u32>,
    pub worker: usize,
    pub batches: Vec<Batch>,
}

/// An index, called through its own types.
pub trait Contender {
    const NAME: &str;
    type Query;
    type Event;

    fn query(contents: &[u64]) -> Self::Query;
    fn event(worker: usize, event: &Event) -> Self::Event;

    fn lookup(&mut self, query: &mut Self::Query);
    /// Whether the last lookup gave `expected`.
    fn answered(&self, expected: &[u32]) -> bool;
    /// Applies one engine step. Events that it leaves in `batch` are freed outside the timer.
    fn apply(&mut self, worker: usize, batch: &mut Vec<Self::Event>);
    /// Waits until every event has taken effect.
    fn wait_for_writes(&mut self) {}
}

#[derive(Default)]
pub struct Score {
    pub cpu: Duration,
    /// In wall time, as the CPU clock is too slow to read for each.
    pub lookups: Vec<Duration>,
    pub wrong: usize,
}

pub trait Replay {
    fn name(&self) -> &'static str;
    fn replay(&mut self, steps: &[Step], score: &mut Score);
}

impl<C: Contender> Replay for C {
    fn name(&self) -> &'static str {
        C::NAME
    }

    fn replay(&mut self, steps: &[Step], score: &mut Score) {
        steps.chunks(FRESH).for_each(|steps| replay_fresh(self, steps, score));
    }
}

fn replay_fresh<C: Contender>(contender: &mut C, steps: &[Step], score: &mut Score) {
    let prepare = |step: &Step| {
        let batch = |batch: &Batch| batch.iter().map(|e| C::event(step.worker, e)).collect();
        (C::query(&step.contents), step.batches.iter().map(batch).collect())
    };
    let mut inputs: Vec<(_, Vec<_>)> = steps.iter().map(prepare).collect();
    score.lookups.reserve(steps.len());
    timed(&mut score.cpu, || {
        for (step, (query, batches)) in steps.iter().zip(&mut inputs) {
            let start = Instant::now();
            contender.lookup(query);
            score.lookups.push(start.elapsed());
            score.wrong += usize::from(!contender.answered(&step.expected));
            batches.iter_mut().for_each(|batch| contender.apply(step.worker, batch));
            contender.wait_for_writes();
        }
    });
}
