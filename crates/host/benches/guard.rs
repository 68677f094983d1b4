//! A request through the host and its guard, with a backend that answers at once.

use std::sync::Arc;

use criterion::Criterion;
use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, PoolRole, RequestId, Target, View};
use warmlane_host::{Backend, Failure, Host, Job, Pools, Progress, Serve, async_trait};
use warmlane_observe::Recorder;
use warmlane_scheduler::{Ask, DEFAULT_POLICY, Member, PoolConfig, Scheduler};
use warmlane_selector::{Settings, policy_named};

struct Instant;

#[async_trait]
impl Backend for Instant {
    type Request = ();
    type Reply = ();
    type Answer = ();
    type Ticket = ();

    async fn send(&self, (): &(), _: &Target, _: Option<&()>) -> Result<(), Failure<()>> {
        Ok(())
    }
}

fn main() {
    let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
    let mut config = PoolConfig::new(PoolRole::Aggregated);
    config.track_output_blocks = true;
    let policy = policy_named(DEFAULT_POLICY, &Settings::default()).expect("the default exists");
    let scheduler = Scheduler::new(config, policy);
    let join = |n: u32| scheduler.join(Member::new(Target::new(format!("w{n}"), 0), layout));
    let seats: Vec<_> = (0..8).map(join).collect();
    seats.iter().for_each(|seat| seat.set_available(true));
    let pools = Pools::default().with(PoolRole::Aggregated, Arc::new(scheduler));
    let host = Host::new(Instant).with_observer(Arc::new(Recorder::new()));
    let prompt = View::of_tokens(layout, &Vec::from_iter(0..12_000), Namespace::BASE);
    let ask = Ask::new(RequestId::new("r"), prompt.into());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    let runtime = runtime.expect("a runtime starts");
    let serve = || runtime.block_on(host.serve(&pools, Job::new(ask.clone(), ())));

    let mut criterion = Criterion::default().configure_from_args();
    criterion.bench_function("whole_request", |bench| {
        bench.iter(|| {
            let mut guard = serve().expect("a worker is free").guard;
            guard.tokens_arrived();
            guard.complete();
        });
    });
    criterion.bench_function("one_chunk", |bench| {
        let (mut guard, mut total) = (serve().expect("a worker is free").guard, 0_u32);
        bench.iter(|| {
            total = total.saturating_add(1);
            guard.tokens_arrived();
            guard.output(0, total);
        });
    });
    criterion.final_summary();
}
