//! A request's life in each scheduler: select, book, first token, free.

mod dynamo;
mod warmlane;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use fastrand::Rng;

use crate::fleet::{Batch, Fleet, Removals};
use crate::measure::{micros, table};
use crate::workload::{Block, PASSAGE_TOKENS, Request};

const PROMPT_TOKENS: usize = 12_008;
const BLOCK_SIZE: usize = 16;
const CACHE_TOKENS: usize = 512 << 10;
const RUNNING_PER_WORKER: usize = 8;
/// The requests that arrive, and that end, between two deliveries of events.
const ROUND: usize = 16;
const ROUNDS_A_TURN: usize = 16;
const TURNS: usize = 20;

/// A scheduler, called through its own types.
trait Contender {
    type Ask;

    /// `overlaps` is what a lookup of the prompt would give.
    fn ask(&self, serial: u64, prompt: &[Block], overlaps: &[u32]) -> Self::Ask;
    /// Selects, books and reports the first token. Returns the worker and its cached tokens.
    async fn start(&mut self, ask: Self::Ask) -> Result<(usize, usize)>;
    async fn finish_oldest(&mut self) -> Result<()>;
    fn apply(&mut self, worker: usize, batches: &[Batch]);
    /// The requests that its books show as running.
    fn running(&self) -> usize;
}

/// A scheduler with engines and clients of its own.
struct Lane<C> {
    contender: C,
    fleet: Fleet,
    /// Requests so far. Every lane gets the same ones.
    history: Vec<Request>,
    rng: Rng,
    target_running: usize,
    cpu: Duration,
}

impl<C: Contender> Lane<C> {
    /// Returns once the workers are running their share of requests.
    async fn warm(contender: C, workers: usize) -> Result<Self> {
        let mut lane = Self {
            contender,
            fleet: Fleet::new(workers, CACHE_TOKENS / BLOCK_SIZE, Removals::Ordered),
            history: Vec::new(),
            rng: Rng::with_seed(1),
            target_running: workers * RUNNING_PER_WORKER,
            cpu: Duration::ZERO,
        };
        lane.run(lane.target_running / ROUND + ROUNDS_A_TURN).await?;
        lane.cpu = Duration::ZERO;
        Ok(lane)
    }

    /// All share a system prompt. Half share most of a recent prompt, which may still be running.
    fn next_prompt(&mut self) -> (u64, Vec<Block>) {
        let serial = self.history.len();
        let passages = PROMPT_TOKENS.div_ceil(PASSAGE_TOKENS);
        let mut hash_ids = vec![0];
        if serial > 0 && self.rng.bool() {
            let earlier = self.rng.usize(serial.saturating_sub(2 * self.target_running)..serial);
            hash_ids = self.history[earlier].hash_ids[..passages - 3].to_vec();
        }
        hash_ids.resize_with(passages, || self.rng.u64(..));
        self.history.push(Request { input_length: PROMPT_TOKENS, output_length: 0, hash_ids });
        (serial as u64, self.history[serial].blocks(BLOCK_SIZE, 0))
    }

    async fn run(&mut self, rounds: usize) -> Result<()> {
        for _ in 0..rounds {
            self.round().await?;
        }
        let running = self.contender.running();
        ensure!(running == self.target_running, "the books show {running} running requests");
        Ok(())
    }

    async fn round(&mut self) -> Result<()> {
        let prompts: Vec<_> = (0..ROUND).map(|_| self.next_prompt()).collect();
        let overlaps: Vec<_> =
            prompts.iter().map(|(_, blocks)| self.fleet.overlaps(blocks)).collect();
        let asks: Vec<_> = (prompts.iter().zip(&overlaps))
            .map(|((serial, blocks), overlaps)| self.contender.ask(*serial, blocks, overlaps))
            .collect();
        let mut placed = Vec::with_capacity(ROUND);

        let start = ProcessTime::now();
        for ask in asks {
            if self.history.len() > self.target_running {
                self.contender.finish_oldest().await?;
            }
            placed.push(self.contender.start(ask).await?);
        }
        self.cpu += start.elapsed();

        for (((_, blocks), overlaps), (worker, cached)) in prompts.iter().zip(overlaps).zip(placed)
        {
            let expected = overlaps[worker] as usize * BLOCK_SIZE;
            ensure!(cached == expected, "it saw {cached} cached tokens, not {expected}");
            self.contender.apply(worker, &self.fleet.serve(worker, blocks, blocks.len()));
        }
        Ok(())
    }
}

pub fn compare(pools: &[usize]) -> Result<()> {
    table(
        "Select, book, first token and free of a 12,000-token prompt",
        &["Workers", "Policy", "Warmlane, µs", "Dynamo, µs", "Times as fast"],
    );
    // On one thread, Dynamo's queue task costs it no wake-ups across cores.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    pools.iter().try_for_each(|&workers| runtime.block_on(race(workers)))
}

async fn race(workers: usize) -> Result<()> {
    let mut theirs = Lane::warm(dynamo::Dynamo::new(workers), workers).await?;
    let mut ours = Vec::new();
    for policy in ["linear", "latency"] {
        let contender = warmlane::Warmlane::new(policy, workers).context("no such policy")?;
        ours.push((policy, Lane::warm(contender, workers).await?));
    }
    for _ in 0..TURNS {
        theirs.run(ROUNDS_A_TURN).await?;
        for (_, lane) in &mut ours {
            lane.run(ROUNDS_A_TURN).await?;
        }
    }
    let each = |cpu| micros(cpu) / (TURNS * ROUNDS_A_TURN * ROUND) as f64;
    for (policy, lane) in ours {
        let (ours, theirs) = (each(lane.cpu), each(theirs.cpu));
        println!("| {workers} | `{policy}` | {ours:.1} | {theirs:.1} | {:.1} |", theirs / ours);
    }
    Ok(())
}
