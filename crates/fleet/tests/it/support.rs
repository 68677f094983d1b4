use std::sync::Arc;

use warmlane_core::EngineKind;
use warmlane_fleet::{Facts, Fleet, ModelCard, Worker};
use warmlane_scheduler::{PoolConfig, Scheduler};
use warmlane_selector::{Settings, policy_named};

pub(crate) fn fleet() -> Fleet {
    Fleet::new(|_, role| {
        Scheduler::new(PoolConfig::new(role), policy_named("linear", &Settings::default()).unwrap())
    })
}

pub(crate) fn join(fleet: &Fleet, name: &str, facts: Facts) -> Arc<Worker> {
    let worker = fleet.add(format!("{name}:1,name={name}").parse().unwrap()).unwrap();
    fleet.enrol(&worker, facts);
    fleet.probed(&worker, Ok(()));
    worker
}

/// A fleet of engines without events, all healthy.
pub(crate) fn healthy<const N: usize>() -> (Fleet, [Arc<Worker>; N]) {
    let (fleet, facts) = (fleet(), Facts::new(EngineKind::Generic, vec![ModelCard::new("m")]));
    let workers = std::array::from_fn(|number| join(&fleet, &format!("w{number}"), facts.clone()));
    (fleet, workers)
}
