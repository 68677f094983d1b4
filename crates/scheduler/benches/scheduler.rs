//! A request's whole cost to the scheduler: select and book, first token, free.

use std::cell::LazyCell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use criterion::{BenchmarkId, Criterion};
use warmlane_core::{
    BlockSize, CacheEvent, ContentHash, EngineHash, EngineKind, Layout, Namespace, Parent,
    PoolRole, Repeat, RequestId, Target, Tier, View,
};
use warmlane_scheduler::{
    Ask, Member, Placement, PoolConfig, Schedule, Scheduler, Seat, Settings, policy_named,
};

const LAYOUT: Layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
const SYSTEM_PROMPT: u32 = 1024;
const RUNNING_PER_WORKER: u32 = 4;

/// The first `tokens` of a conversation. All begin with the same system prompt.
fn conversation(number: u32, tokens: u32) -> Vec<u32> {
    (0..tokens).map(|at| if at < SYSTEM_PROMPT { at } else { at ^ ((number + 1) << 14) }).collect()
}

fn ask(tokens: &[u32]) -> Ask {
    Ask::new(RequestId::anonymous(), View::of_tokens(LAYOUT, tokens, Namespace::BASE).into())
}

fn stored(tokens: &[u32]) -> CacheEvent {
    let contents = tokens.chunks_exact(16).map(ContentHash::of);
    let blocks = contents.map(|content| (EngineHash::from_bits(content.to_bits()), content));
    let parent = Parent::Root(Namespace::BASE);
    CacheEvent::Stored {
        tier: Tier::Device,
        parent,
        blocks: blocks.collect(),
        repeat: Repeat::Ignored,
    }
}

fn start(scheduler: &Scheduler, ask: &Ask) -> Placement {
    let polled = pin!(scheduler.schedule(ask)).poll(&mut Context::from_waker(Waker::noop()));
    let Poll::Ready(Ok(mut placed)) = polled else { panic!("no worker is busy") };
    placed.booking.first_token();
    placed
}

/// A pool in which each worker has cached two thirds of one conversation, and runs four others.
struct Fixture {
    scheduler: Scheduler,
    asks: Vec<Ask>,
    _running: Vec<Placement>,
    _seats: Vec<Seat>,
}

impl Fixture {
    fn new(policy: &str, workers: u32) -> Self {
        let policy = policy_named(policy, &Settings::default()).expect("a built-in policy");
        let scheduler = Scheduler::new(PoolConfig::new(PoolRole::Aggregated), policy);
        let seat = |number| {
            let mut member = Member::new(Target::new(format!("w{number}"), 0), LAYOUT);
            member.capacity_tokens = Some(450_000);
            let seat = scheduler.join(member);
            seat.apply(&[stored(&conversation(number, 8000))]);
            seat.set_available(true);
            seat
        };
        let _seats = (0..workers).map(seat).collect();
        let _running = (workers..workers * (1 + RUNNING_PER_WORKER))
            .map(|number| start(&scheduler, &ask(&conversation(number, 2000))))
            .collect();
        let asks = (0..workers.min(64)).map(|number| ask(&conversation(number, 12_000))).collect();
        Self { scheduler, asks, _running, _seats }
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("select, book and free 12k tokens");
    for policy in ["linear", "latency"] {
        for workers in [8, 64, 1024, 4096] {
            let fixture = LazyCell::new(|| Fixture::new(policy, workers));
            group.bench_function(BenchmarkId::new(policy, workers), |bencher| {
                let Fixture { scheduler, asks, .. } = &*fixture;
                let mut asks = asks.iter().cycle();
                bencher
                    .iter(|| asks.next().map(|ask| start(scheduler, ask).booking.finish(Some(1))));
            });
        }
    }
    group.finish();
    criterion.final_summary();
}
