use std::sync::Arc;

use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, PoolRole, RequestId, Target, View};
use warmlane_host::{Backend, Failure, Pools, async_trait};
use warmlane_scheduler::{Ask, Member, PoolConfig, Scheduler, Seat};
use warmlane_selector::{Settings, policy_named};

pub(crate) const LAYOUT: Layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);

/// Pools, and their members by name: `decode-0`, `decode-1`, …
#[derive(Default)]
pub(crate) struct Fleet {
    pub(crate) pools: Pools,
    pub(crate) schedulers: Vec<Scheduler>,
    pub(crate) seats: Vec<(String, Seat)>,
}

impl Fleet {
    pub(crate) fn with(mut self, config: PoolConfig, policy: &str, workers: usize) -> Self {
        let role = config.role;
        let scheduler = Scheduler::new(config, policy_named(policy, &Settings::default()).unwrap());
        for name in (0..workers).map(|number| format!("{role}-{number}")) {
            let seat = scheduler.join(Member::new(Target::new(name.clone(), 0), LAYOUT));
            seat.set_available(true);
            self.seats.push((name, seat));
        }
        self.pools = self.pools.with(role, Arc::new(scheduler.clone()));
        self.schedulers.push(scheduler);
        self
    }

    pub(crate) fn of_one(track_output_blocks: bool) -> Self {
        let mut config = PoolConfig::new(PoolRole::Aggregated);
        config.track_output_blocks = track_output_blocks;
        Self::default().with(config, "linear", 1)
    }

    /// Requests, blocks and prefill tokens, over all members.
    pub(crate) fn load(&self) -> (u32, f64, u64) {
        self.seats.iter().map(|(_, seat)| seat.load()).fold((0, 0.0, 0), |sum, load| {
            (sum.0 + load.active_requests, sum.1 + load.active_blocks, sum.2 + load.prefill_tokens)
        })
    }
}

/// A prompt of `tokens` tokens, which shares its prefix with others of the same `family`.
pub(crate) fn ask(id: &str, family: u32, tokens: u32) -> Ask {
    let view = View::of_tokens(LAYOUT, &vec![family; tokens as usize], Namespace::BASE);
    Ask::new(RequestId::new(id), view.into())
}

/// Takes every request, after letting other tasks run.
pub(crate) struct Willing;

#[async_trait]
impl Backend for Willing {
    type Request = ();
    type Reply = ();
    type Answer = ();
    type Ticket = ();

    async fn send(&self, (): &(), _: &Target, _: Option<&()>) -> Result<(), Failure<()>> {
        tokio::task::yield_now().await;
        Ok(())
    }
}
