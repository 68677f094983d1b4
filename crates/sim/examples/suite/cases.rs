//! The workloads of the suite, each with its fleet.

use std::time::Duration;

use fastrand::Rng;
use warmlane_core::BlockSize;
use warmlane_sim::{Profile, Replay, Workload};

use crate::recorded::Half;

/// A recorded id stands for 512 tokens, so smaller blocks would add little but running time.
const RECORDED_BLOCK: BlockSize = BlockSize::new(256).unwrap();
const GENERATED_BLOCK: BlockSize = BlockSize::new(64).unwrap();

#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    /// The chat trace, with its equal timestamps spread out.
    Chat,
    /// The chat trace, with its equal timestamps kept equal.
    ChatInBursts,
    ChatAsRecorded,
    Sessions(Half),
    BuiltIn(Workload),
}

#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) traffic: Traffic,
    pub(crate) fleet: Replay,
    /// The part of the operating point at which the case runs.
    pub(crate) load: f64,
}

impl Case {
    fn new(name: &str, traffic: Traffic, workers: usize, kv_tokens: u64) -> Self {
        let mut fleet = Replay::new(workers, kv_tokens);
        fleet.block_size =
            if let Traffic::BuiltIn(_) = traffic { GENERATED_BLOCK } else { RECORDED_BLOCK };
        Self { name: name.to_owned(), traffic, fleet, load: 1.0 }
    }

    fn built_in(workload: Workload) -> Self {
        Self::new(workload.as_str(), Traffic::BuiltIn(workload), 8, workload.kv_tokens())
    }

    fn variant(&self, suffix: &str, change: impl FnOnce(&mut Replay)) -> Self {
        let mut case = Self { name: format!("{}-{suffix}", self.name), ..self.clone() };
        change(&mut case.fleet);
        case
    }

    /// The fleet on which Dynamo's own replay was measured.
    pub(crate) fn calibration() -> Self {
        let mut case = Self::new("calibration", Traffic::ChatAsRecorded, 8, 16_384 * 64);
        case.fleet.block_size = GENERATED_BLOCK;
        case
    }

    /// A fleet drawn under `seed`, for the random workload of that seed.
    pub(crate) fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let workers = [2, 3, 4, 6, 8, 16][rng.usize(..6)];
        let kv_tokens = [125_000, 250_000, 450_000, 1_000_000][rng.usize(..4)];
        let mut case = Self::new("random", Traffic::BuiltIn(Workload::Random), workers, kv_tokens);
        let fleet = &mut case.fleet;
        fleet.slo_profile = Profile::default().faster([0.5, 1.0, 1.0, 2.0][rng.usize(..4)]);
        fleet.workers.fill(fleet.slo_profile);
        if rng.f64() < 0.2 {
            fleet.workers[..workers / 2].fill(fleet.slo_profile.faster(0.5));
        }
        fleet.streamed = rng.f64() < 0.8;
        fleet.cache_events = rng.f64() < 0.85;
        fleet.silent_share = if rng.f64() < 0.15 { 0.3 } else { 0.0 };
        fleet.uneven_steps = rng.f64() < 0.3;
        fleet.reply_delay = Duration::from_millis(if rng.bool() { 10 } else { 0 });
        Self { name: format!("random-{seed}"), ..case }
    }
}

/// The cases that run unless others are named.
pub(crate) fn published() -> Vec<Case> {
    let chat = Case::new("chat", Traffic::Chat, 8, 450_000);
    let agents = Case::built_in(Workload::Agents);
    let mut cases = vec![
        chat.clone(),
        Case::new("chat-8x2m", Traffic::Chat, 8, 2_000_000),
        Case::new("chat-32x450k", Traffic::Chat, 32, 450_000),
        Case::new("chat-in-bursts", Traffic::ChatInBursts, 8, 450_000),
        chat.variant("half-slow", |fleet| {
            fleet.workers[..4].fill(Profile::default().faster(1.0 / 3.0));
        }),
        chat.variant("unstreamed", |fleet| fleet.streamed = false),
        chat.variant("uneven", make_uneven),
    ];
    cases.extend(sessions("sessions", Half::HeldOut));
    cases.extend([
        agents.clone(),
        agents.variant("unstreamed", |fleet| fleet.streamed = false),
        agents.variant("silent", |fleet| fleet.silent_share = 0.5),
    ]);
    let others = [
        Workload::LongAgents,
        Workload::Bursts,
        Workload::Samples,
        Workload::Tenants,
        Workload::Unique,
    ];
    cases.extend(others.map(Case::built_in));
    // A busy fleet spreads a burst by itself. Only a quiet one lets it pile up on one worker.
    for workload in [Workload::Bursts, Workload::Samples] {
        cases.push(Case { load: 0.2, ..Case::built_in(workload).variant("quiet", |_| ()) });
    }
    cases
}

/// The cases on which to choose a policy's constants, in place of the recorded sessions above.
pub(crate) fn tuning() -> [Case; 3] {
    sessions("tuning", Half::Tuning)
}

fn sessions(name: &str, half: Half) -> [Case; 3] {
    let case = Case::new(name, Traffic::Sessions(half), 8, 450_000);
    let large = case.variant("8x1m", |fleet| fleet.kv_tokens = 1_000_000);
    let uneven = case.variant("uneven", make_uneven);
    [case, large, uneven]
}

/// An engine unlike the router's idea of one, whose events come before its first tokens.
fn make_uneven(fleet: &mut Replay) {
    fleet.uneven_steps = true;
    fleet.reply_delay = Duration::from_millis(10);
}
