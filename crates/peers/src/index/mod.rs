//! Replays a workload's lookups and events through each index.

mod contender;
mod dynamo;
mod hashing;
mod kv;
mod warmlane;

use anyhow::{Result, ensure};
use dynamo_kv_router::RadixTree;

use crate::fleet::{Fleet, Removals};
use crate::measure::{percentiles, table, weigh};
use crate::workload::Request;
use contender::{Replay, Score, Step};
use dynamo::{Concurrent, Dynamo};

/// Requests in one contender's turn: enough that warming the CPU's caches is a small part of it.
const TURN: usize = 500;

#[derive(Clone, Copy)]
struct Scenario {
    workers: usize,
    block_size: usize,
    cache_tokens: usize,
    removals: Removals,
}

fn scenarios(pools: &[usize]) -> Vec<Scenario> {
    let mut scenarios = Vec::new();
    for removals in [Removals::Ordered, Removals::Shuffled, Removals::OneHash, Removals::Holes] {
        for &workers in pools.iter().filter(|&&n| removals != Removals::Holes || n == 64) {
            // An hour of requests does not fill 1,024 caches of the usual size.
            let small = workers > 64 && removals != Removals::Ordered;
            let cache_tokens = if small { 64 << 10 } else { 512 << 10 };
            let sized = |block_size| Scenario { workers, block_size, cache_tokens, removals };
            scenarios.extend([16, 64].map(sized));
        }
    }
    scenarios
}

pub fn compare(requests: &[Request], pools: &[usize], only: Option<Removals>) -> Result<()> {
    hashing::compare();
    table(
        &format!("Replay of {} requests", requests.len()),
        &[
            "Removals",
            "Workers",
            "Block",
            "Index",
            "CPU, s",
            "Times Warmlane's",
            "Lookup p50 / p99, µs",
            "Bytes a block",
            "Wrong answers",
        ],
    );
    let wanted = |scenario: &Scenario| only.is_none_or(|removals| removals == scenario.removals);
    scenarios(pools).into_iter().filter(wanted).try_for_each(|scenario| replay(requests, scenario))
}

fn replay(requests: &[Request], scenario: Scenario) -> Result<()> {
    let Scenario { workers, block_size, removals, .. } = scenario;
    let contenders: [Box<dyn Replay>; 4] = [
        Box::new(warmlane::Warmlane::new()),
        Box::new(kv::KvIndex::new(workers)?),
        Box::new(Dynamo::new(RadixTree::new())),
        Box::new(Dynamo::new(Concurrent::new(block_size)?)),
    ];
    let mut entries = contenders.map(|contender| (contender, Score::default()));
    let mut router = Router::new(scenario);
    for (round, requests) in requests.chunks(TURN).enumerate() {
        let steps: Vec<Step> = requests.iter().map(|request| router.route(request)).collect();
        for turn in round..round + entries.len() {
            let (contender, score) = &mut entries[turn % entries.len()];
            contender.replay(&steps, score);
        }
    }

    let (our_time, our_errors) = (entries[0].1.cpu, entries[0].1.wrong);
    for (contender, mut score) in entries {
        let name = contender.name();
        println!(
            "| {removals:?} | {workers} | {block_size} | {name} | {:.3} | {:.1} | {} | {:.1} | {} |",
            score.cpu.as_secs_f64(),
            score.cpu.div_duration_f64(our_time),
            percentiles(&mut score.lookups),
            weigh(contender)? as f64 / router.fleet.resident() as f64,
            score.wrong,
        );
    }
    ensure!(our_errors == 0, "Warmlane gave {our_errors} wrong answers");
    Ok(())
}

/// Sends each request to a warm worker, unless that one has had much more than its share.
struct Router {
    fleet: Fleet,
    block_size: usize,
    /// The blocks that each worker has computed.
    work: Vec<usize>,
    routed: u64,
}

impl Router {
    fn new(Scenario { workers, block_size, cache_tokens, removals }: Scenario) -> Self {
        let fleet = Fleet::new(workers, cache_tokens / block_size, removals);
        Self { fleet, block_size, work: vec![0; workers], routed: 0 }
    }

    fn route(&mut self, request: &Request) -> Step {
        self.routed += 1;
        let blocks = request.blocks(self.block_size, self.routed);
        let prompt = &blocks[..request.input_length / self.block_size];
        let expected = self.fleet.overlaps(prompt);
        let missing = |worker: usize| blocks.len() - expected[worker] as usize;
        let cost = |&worker: &usize| self.work[worker] + 8 * missing(worker);
        let worker = (0..self.work.len()).min_by_key(cost).expect("a pool has workers");
        self.work[worker] += missing(worker);
        Step {
            contents: prompt.iter().map(|block| block.content).collect(),
            batches: self.fleet.serve(worker, &blocks, prompt.len()),
            expected,
            worker,
        }
    }
}
