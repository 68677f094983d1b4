//! Routers with real schedulers, on a virtual clock and a network that can misbehave.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, PoolRole, RequestId, Target, View};
use warmlane_replica::{Attachment, LocalRank, Replica};
use warmlane_scheduler::{
    Ask, Booking, Member, Placement, PoolConfig, Schedule, Scheduler, Seat, Settings, policy_named,
};

pub(crate) const LAYOUT: Layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
const STEP: Duration = Duration::from_millis(25);

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A prompt whose first 32 tokens are the same for each `topic`.
pub(crate) fn ask(topic: u32, tokens: u32) -> Ask {
    let ids: Vec<u32> = (0..tokens).map(|at| if at < 32 { at } else { at + topic }).collect();
    Ask::new(RequestId::anonymous(), View::of_tokens(LAYOUT, &ids, Namespace::BASE).into())
}

pub(crate) struct Rank {
    member: Member,
    pub(crate) seat: Seat,
}

impl LocalRank for Rank {
    fn target(&self) -> &Target {
        &self.member.target
    }

    fn layout(&self) -> Layout {
        self.member.layout
    }

    fn book(&self, view: View, prefill_tokens: u32, streamed: bool) -> Booking {
        self.seat.book_elsewhere(view, prefill_tokens, streamed)
    }
}

pub(crate) struct Router {
    pub(crate) replica: Replica,
    scheduler: Scheduler,
    pub(crate) pool: Arc<dyn Schedule>,
    pub(crate) ranks: BTreeMap<String, (Arc<Rank>, Attachment)>,
    /// Each has a clock of its own.
    clock_offset: Duration,
    pub(crate) online: bool,
}

impl Router {
    pub(crate) fn new(id: u64, workers: usize, policy: &str) -> Self {
        let mut config = PoolConfig::new(PoolRole::Aggregated);
        (config.seed, config.track_output_blocks) = (id, true);
        Self::with_config(id, workers, policy, config)
    }

    pub(crate) fn with_config(id: u64, workers: usize, policy: &str, config: PoolConfig) -> Self {
        let scheduler = Scheduler::new(config, policy_named(policy, &Settings::default()).unwrap());
        let replica = Replica::with_id(id);
        let pool = replica.share(Arc::new(scheduler.clone()));
        let (ranks, clock_offset) = (BTreeMap::new(), Duration::from_secs(id % 7 * 1000));
        let mut router = Self { replica, scheduler, pool, ranks, clock_offset, online: true };
        (0..workers).for_each(|worker| router.join(&format!("w{worker}"), 0, LAYOUT));
        router
    }

    pub(crate) fn join(&mut self, worker: &str, dp_rank: u32, layout: Layout) {
        let member = Member::new(Target::new(worker, dp_rank), layout);
        let seat = self.scheduler.join(member.clone());
        seat.set_available(true);
        let rank = Arc::new(Rank { member, seat });
        self.ranks.insert(worker.to_owned(), (rank.clone(), self.replica.attach(rank)));
    }

    pub(crate) fn route(&self, ask: &Ask) -> Placement {
        self.pool.schedule(ask).now_or_never().expect("it need not wait").unwrap()
    }

    /// Requests, blocks and prefill tokens of each worker.
    pub(crate) fn loads(&self) -> Vec<(u32, f64, u64)> {
        let loads = self.ranks.values().map(|(rank, _)| rank.seat.load());
        loads.map(|load| (load.active_requests, load.active_blocks, load.prefill_tokens)).collect()
    }

    pub(crate) fn requests(&self) -> u32 {
        self.loads().iter().map(|load| load.0).sum()
    }
}

/// When the copies of one message reach one router.
type Delays = Box<dyn FnMut() -> Vec<Duration>>;

pub(crate) struct Cluster {
    pub(crate) routers: BTreeMap<u64, Router>,
    pub(crate) delays: Delays,
    pub(crate) max_bytes: usize,
    pub(crate) now: Duration,
    pub(crate) sent_bytes: usize,
    in_flight: Vec<(Duration, u64, Arc<[u8]>)>,
}

impl Cluster {
    /// Routers `0..routers`, which have met.
    pub(crate) fn new(routers: u64, workers: usize, policy: &str) -> Self {
        let mut cluster = Self {
            routers: (0..routers).map(|id| (id, Router::new(id, workers, policy))).collect(),
            delays: Box::new(|| vec![Duration::ZERO]),
            max_bytes: 1 << 20,
            now: Duration::ZERO,
            sent_bytes: 0,
            in_flight: Vec::new(),
        };
        cluster.run(ms(200));
        cluster
    }

    pub(crate) fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now += STEP;
            for id in Vec::from_iter(self.routers.keys().copied()) {
                for message in self.messages_of(id) {
                    self.broadcast(id, message.into());
                }
            }
            let now = self.now;
            for (_, id, message) in Vec::from_iter(self.in_flight.extract_if(.., |m| m.0 <= now)) {
                self.deliver(id, &message);
            }
        }
    }

    /// What a router has to say now, which goes nowhere unless the caller delivers it.
    pub(crate) fn messages_of(&self, id: u64) -> Vec<Vec<u8>> {
        let router = &self.routers[&id];
        std::iter::from_fn(|| {
            router.replica.transmit(self.max_bytes, self.now + router.clock_offset)
        })
        .collect()
    }

    pub(crate) fn deliver(&self, id: u64, message: &[u8]) {
        if let Some(router) = self.routers.get(&id).filter(|router| router.online) {
            router.replica.receive(message, self.now + router.clock_offset).unwrap();
        }
    }

    fn broadcast(&mut self, from: u64, message: Arc<[u8]>) {
        assert!(message.len() <= self.max_bytes);
        self.sent_bytes += message.len();
        for &to in self.routers.keys().filter(|_| self.routers[&from].online) {
            let copies = (self.delays)().into_iter();
            self.in_flight.extend(copies.map(|delay| (self.now + delay, to, message.clone())));
        }
    }
}
