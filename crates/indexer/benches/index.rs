//! Lookups and writes of both indexes, on caches that are full and evicting.

use std::collections::VecDeque;
use std::hint::black_box;

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use warmlane_core::{
    BlockHash, CacheEvent, ContentHash, EngineHash, Namespace, Parent, Repeat, Slot, Tier,
};
use warmlane_indexer::{ApproximateIndex, CacheIndex, Overlaps, RunIndex};

const POOLS: [u32; 3] = [8, 64, 1024];
const SYSTEM_BLOCKS: usize = 32;
const PROMPT_BLOCKS: usize = 750;
const PROMPTS_PER_SLOT: usize = 8;

/// Prompts that share a system prompt and nothing else.
struct Prompts(Rng);

impl Prompts {
    fn blocks(&mut self, len: usize) -> Vec<(EngineHash, ContentHash)> {
        let bits = (0..len).map(|at| if at < SYSTEM_BLOCKS { at as u64 } else { self.0.u64(..) });
        bits.map(|bits| (EngineHash::from_bits(bits), ContentHash::from_bits(bits))).collect()
    }
}

fn chain(blocks: &[(EngineHash, ContentHash)]) -> Vec<BlockHash> {
    let link = |hash: &mut BlockHash, &(_, content): &(_, ContentHash)| {
        *hash = hash.child(content);
        Some(*hash)
    };
    blocks.iter().scan(Namespace::BASE.root(), link).collect()
}

/// Engines that take turns to cache a new prompt in place of their oldest.
struct Fleet {
    prompts: Prompts,
    cached: Vec<VecDeque<Vec<EngineHash>>>,
    turn: usize,
}

impl Fleet {
    fn new(slots: u32) -> Self {
        let cached = vec![VecDeque::new(); slots as usize];
        Self { prompts: Prompts(Rng::with_seed(1)), cached, turn: 0 }
    }

    fn next_batch(&mut self) -> (Slot, Vec<CacheEvent>, Vec<BlockHash>) {
        self.turn = (self.turn + 1) % self.cached.len();
        let cached = &mut self.cached[self.turn];
        let mut blocks = self.prompts.blocks(PROMPT_BLOCKS);
        let hashes = chain(&blocks);
        let tail_first = blocks[SYSTEM_BLOCKS..].iter().rev().map(|&(id, _)| id).collect();
        let parent = if cached.is_empty() {
            Parent::Root(Namespace::BASE)
        } else {
            Parent::Block(blocks.drain(..SYSTEM_BLOCKS).next_back().unwrap().0)
        };
        cached.push_back(tail_first);

        let tier = Tier::Device;
        let evicted = (cached.len() > PROMPTS_PER_SLOT).then(|| cached.pop_front()).flatten();
        let mut events = Vec::from_iter(evicted.map(|blocks| CacheEvent::Removed { tier, blocks }));
        events.push(CacheEvent::Stored { tier, parent, blocks, repeat: Repeat::AddsCopy });
        (Slot::new(self.turn as u32), events, hashes)
    }
}

fn exact(c: &mut Criterion) {
    let mut group = c.benchmark_group("exact");
    group.throughput(Throughput::Elements(PROMPT_BLOCKS as u64));
    for slots in POOLS {
        let (mut index, mut fleet) = (RunIndex::new(), Fleet::new(slots));
        let fill = |_| {
            let (slot, events, hashes) = fleet.next_batch();
            index.apply(slot, &events);
            hashes
        };
        let cached: Vec<_> = (0..slots as usize * PROMPTS_PER_SLOT).map(fill).collect();

        let (mut prompts, mut overlaps) = (cached.iter().cycle(), Overlaps::default());
        group.bench_function(BenchmarkId::new("lookup", slots), |b| {
            b.iter(|| index.lookup(prompts.next().unwrap(), black_box(&mut overlaps)));
        });
        group.bench_function(BenchmarkId::new("evict and store", slots), |b| {
            b.iter_batched_ref(
                || fleet.next_batch(),
                |(slot, events, _)| index.apply(*slot, events),
                BatchSize::NumIterations(8),
            );
        });
    }
}

fn approximate(c: &mut Criterion) {
    let mut group = c.benchmark_group("approximate");
    for (slots, len) in [(8, PROMPT_BLOCKS), (1024, PROMPT_BLOCKS), (8, 12_000), (1024, 12_000)] {
        let (mut index, mut prompts) = (ApproximateIndex::new(), Prompts(Rng::with_seed(1)));
        let mut turns = (0..slots).map(Slot::new).cycle();
        let mut request = || (turns.next().unwrap(), chain(&prompts.blocks(len)));
        for _ in 0..slots as usize * ApproximateIndex::DEFAULT_CAPACITY.div_ceil(len) {
            let (slot, hashes) = request();
            index.record(slot, &hashes);
        }

        let mut overlaps = Overlaps::default();
        group.throughput(Throughput::Elements(len as u64));
        group.bench_function(format!("look up and record {len} new blocks/{slots}"), |b| {
            let route = |(slot, hashes): &mut (Slot, Vec<BlockHash>)| {
                index.lookup(hashes, black_box(&mut overlaps));
                index.record(*slot, hashes);
            };
            b.iter_batched_ref(&mut request, route, BatchSize::NumIterations(8));
        });
    }
}

criterion_group!(benches, exact, approximate);
criterion_main!(benches);
