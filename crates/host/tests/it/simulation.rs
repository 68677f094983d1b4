//! Random arrivals, cancellations, failures, restarts and chunkings, on virtual time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use warmlane_core::{PoolRole, Target};
use warmlane_host::{
    Backend, Failure, FailureKind, Handshake, Host, Job, Prefilled, Progress, Serve, ServeError,
    SkipRule, Usage, async_trait,
};
use warmlane_observe::{Observation, Observer, Outcome};
use warmlane_scheduler::{POLICY_NAMES, PoolConfig};

use crate::support::{Fleet, ask};

const REQUESTS: u32 = 150;
const CAP: u32 = 4;

/// The engines, and all that the host has said.
struct World {
    concurrent: bool,
    state: Mutex<State>,
}

struct State {
    rng: Rng,
    down: BTreeSet<String>,
    /// Blocks that prefill workers hold.
    tickets: BTreeSet<u64>,
    failed_clean_ups: usize,
    endings: BTreeMap<String, Vec<Outcome>>,
}

impl World {
    fn draw(&self, below: u64) -> u64 {
        self.state.lock().rng.u64(..below)
    }

    async fn pause(&self, most_ms: u64) {
        sleep(Duration::from_millis(self.draw(most_ms))).await;
    }

    async fn work(&self, target: &Target) -> Result<(), Failure<()>> {
        let is_down = || self.state.lock().down.contains(target.worker());
        if is_down() {
            return Err(Failure::new(FailureKind::Unreachable, "down"));
        }
        self.pause(120).await;
        match self.draw(25) {
            0 => Err(Failure::new(FailureKind::Invalid, "refused")),
            1 => Err(Failure::new(FailureKind::Busy, "busy")),
            roll if roll == 2 || is_down() => Err(Failure::new(FailureKind::Faulted, "crashed")),
            _ => Ok(()),
        }
    }
}

struct Engines(Arc<World>);

#[async_trait]
impl Backend for Engines {
    type Request = ();
    type Reply = ();
    type Answer = ();
    type Ticket = u64;

    async fn send(
        &self,
        (): &(),
        target: &Target,
        ticket: Option<&u64>,
    ) -> Result<(), Failure<()>> {
        self.0.work(target).await?;
        if let Some(ticket) = ticket.filter(|_| !self.0.concurrent) {
            assert!(self.0.state.lock().tickets.remove(ticket), "collected twice");
        }
        Ok(())
    }

    fn handshake(&self, _: &Target) -> Handshake<u64> {
        if self.0.concurrent { Handshake::Concurrent(0) } else { Handshake::Sequential }
    }

    async fn prefill(
        &self,
        (): &(),
        target: &Target,
        room: Option<&u64>,
    ) -> Result<Prefilled<u64>, Failure<()>> {
        self.0.work(target).await?;
        let ticket = room.is_none().then(|| self.0.draw(u64::MAX));
        self.0.state.lock().tickets.extend(ticket);
        Ok(Prefilled::new(ticket, Usage::default()))
    }

    async fn release(&self, (): &(), target: &Target, ticket: &u64) -> Result<(), Failure<()>> {
        self.send(&(), target, Some(ticket)).await
    }

    fn serves_alone(&self, _: &Target) -> bool {
        !self.0.concurrent
    }
}

impl Observer for World {
    fn observe(&self, observation: Observation) {
        let mut state = self.state.lock();
        match observation {
            Observation::Ended(ended) => {
                state.endings.entry(ended.request_id.to_string()).or_default().push(ended.outcome);
            }
            Observation::CleanedUp { freed: false } => state.failed_clean_ups += 1,
            _ => {}
        }
    }
}

/// One request, as far as its client stays. Gives the ending that the client saw.
async fn client(
    world: Arc<World>,
    fleet: Arc<Fleet>,
    host: Arc<Host<Engines>>,
    number: u32,
) -> Outcome {
    world.pause(4000).await;
    let mut job = Job::new(ask(&number.to_string(), number % 5, world.draw(3000) as u32), ());
    (job.ask.streamed, job.ask.priority) = (world.draw(4) > 0, world.draw(3) as i32);
    job.ask.expected_output_tokens = (world.draw(2) == 0).then_some(40);
    if world.draw(10) == 0 {
        let (name, _) = &fleet.seats[world.draw(fleet.seats.len() as u64) as usize];
        job.pinned_role = name.split('-').next().unwrap().parse().unwrap();
        job.ask.pin = Some(name.as_str().into());
    }
    let streamed = job.ask.streamed;
    let request = async {
        let mut served = match host.serve(&fleet.pools, job).await {
            Ok(served) => served,
            Err(ServeError::Refused(_)) => return Outcome::Rejected,
            Err(ServeError::Failed { failure, .. }) if failure.kind == FailureKind::Invalid => {
                return Outcome::Invalid;
            }
            Err(_) => return Outcome::Failed,
        };
        let mut total = 0;
        for _ in 0..if streamed { world.draw(12) } else { 0 } {
            total += 1 + world.draw(40) as u32;
            served.guard.tokens_arrived();
            served.guard.output(0, total);
            world.pause(60).await;
            if world.state.lock().down.contains(served.target.worker()) {
                served.guard.fail("crashed");
                return Outcome::Failed;
            }
        }
        served.guard.complete();
        Outcome::Completed
    };
    let patience = if world.draw(4) == 0 { world.draw(400) } else { 1_000_000 };
    timeout(Duration::from_millis(patience), request).await.unwrap_or(Outcome::Cancelled)
}

/// Crashes and restarts workers. The scheduler hears of each crash a little late, as it would.
async fn mischief(world: &World, fleet: &Fleet) {
    for _ in 0..12 {
        let (name, seat) = &fleet.seats[world.draw(fleet.seats.len() as u64) as usize];
        world.state.lock().down.insert(name.clone());
        world.pause(100).await;
        seat.set_available(false);
        world.pause(400).await;
        world.state.lock().down.remove(name);
        seat.forget_cache();
        seat.set_available(true);
        world.pause(200).await;
        assert!(fleet.seats.iter().all(|(_, seat)| seat.load().active_requests <= CAP));
    }
}

fn fleet_for(seed: u64) -> Fleet {
    let (policy, mut fleet) = (POLICY_NAMES[seed as usize % POLICY_NAMES.len()], Fleet::default());
    let shapes: [&[(PoolRole, usize)]; 3] = [
        &[(PoolRole::Aggregated, 3)],
        &[(PoolRole::Prefill, 1), (PoolRole::Decode, 3)],
        &[(PoolRole::Prefill, 2), (PoolRole::Decode, 2), (PoolRole::Aggregated, 1)],
    ];
    for &(role, workers) in shapes[seed as usize % 3] {
        let mut config = PoolConfig::new(role);
        (config.seed, config.track_output_blocks) = (seed, true);
        (config.queue.max_concurrency, config.queue.max_depth) = (Some(CAP), 12);
        config.queue.max_wait = Duration::from_millis(800);
        fleet = fleet.with(config, policy, workers);
    }
    fleet
}

#[tokio::test(start_paused = true)]
async fn each_request_ends_exactly_once_and_all_load_returns_to_zero() {
    let mut outcomes_seen = BTreeSet::new();
    for seed in 0..42 {
        let state = State {
            rng: Rng::with_seed(seed),
            down: BTreeSet::new(),
            tickets: BTreeSet::new(),
            failed_clean_ups: 0,
            endings: BTreeMap::new(),
        };
        let world = Arc::new(World { concurrent: seed % 2 == 0, state: Mutex::new(state) });
        let fleet = Arc::new(fleet_for(seed));
        let host = Host::new(Engines(world.clone())).with_observer(world.clone());
        let host = Arc::new(host.with_skip_rule((seed % 5 == 0).then(SkipRule::default)));

        let mut clients = JoinSet::new();
        for number in 0..REQUESTS {
            let client = client(world.clone(), fleet.clone(), host.clone(), number);
            clients.spawn(async move { (number.to_string(), vec![client.await]) });
        }
        let (seen, ()) = tokio::join!(clients.join_all(), mischief(&world, &fleet));
        sleep(Duration::from_secs(1)).await;

        let state = world.state.lock();
        assert_eq!(state.endings, BTreeMap::from_iter(seen), "seed {seed}");
        assert_eq!(fleet.load(), (0, 0.0, 0), "seed {seed}");
        assert!(fleet.schedulers.iter().all(|pool| pool.queue_depth() == 0), "seed {seed}");
        assert_eq!(state.tickets.len(), state.failed_clean_ups, "seed {seed}: stranded in silence");
        outcomes_seen.extend(state.endings.values().map(|outcomes| outcomes[0].as_str()));
    }
    assert_eq!(outcomes_seen.len(), 5, "{outcomes_seen:?}");
}
