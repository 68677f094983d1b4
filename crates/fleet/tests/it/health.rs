use std::sync::Arc;
use std::time::Duration;

use warmlane_core::EngineKind;
use warmlane_fleet::{Facts, Fleet, ModelCard, Signal, State, Worker};
use warmlane_scheduler::{PoolConfig, Scheduler};
use warmlane_selector::{Settings, policy_named};

fn healthy<const N: usize>() -> (Fleet, [Arc<Worker>; N]) {
    let fleet = Fleet::new(|_, role| {
        Scheduler::new(PoolConfig::new(role), policy_named("linear", &Settings::default()).unwrap())
    });
    let workers = std::array::from_fn(|number| {
        let worker = fleet.add(format!("w{number}:1").parse().unwrap()).unwrap();
        fleet.enrol(&worker, Facts::new(EngineKind::Generic, vec![ModelCard::new("m")]));
        fleet.signal(&worker, Signal::ProbePassed);
        worker
    });
    (fleet, workers)
}

fn after(fleet: &Fleet, worker: &Worker, signals: &[Signal]) -> State {
    signals.iter().for_each(|signal| fleet.signal(worker, signal.clone()));
    worker.state()
}

fn failed() -> Signal {
    Signal::RequestFailed("500".into())
}

#[tokio::test(start_paused = true)]
async fn three_failures_in_a_row_take_a_worker_out_for_a_second() {
    let (fleet, [worker, _other]) = healthy();
    let broken_run = [failed(), failed(), Signal::RequestServed, failed(), failed()];
    assert_eq!(after(&fleet, &worker, &broken_run), State::Healthy);
    assert_eq!(after(&fleet, &worker, &[failed(), Signal::ProbePassed]), State::Down);
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(after(&fleet, &worker, &[Signal::ProbePassed]), State::Healthy);
}

#[tokio::test]
async fn the_last_worker_stays_while_its_probes_pass() {
    let (fleet, [worker]) = healthy();
    assert_eq!(after(&fleet, &worker, &vec![failed(); 10]), State::Healthy);
    let timed_out = Signal::ProbeFailed("timed out".into());
    assert_eq!(after(&fleet, &worker, &[timed_out.clone(), timed_out.clone()]), State::Healthy);
    assert_eq!(after(&fleet, &worker, &[timed_out]), State::Down);
    assert!(!fleet.route(Some("m")).unwrap().pools().can_serve());
}

#[tokio::test]
async fn a_restarted_worker_is_back_at_its_first_probe_but_a_drained_one_is_not() {
    let (fleet, [worker, _other]) = healthy();
    let crash = [failed(), failed(), failed(), Signal::Unreachable("refused".into())];
    assert_eq!(after(&fleet, &worker, &crash), State::Down);
    assert_eq!(after(&fleet, &worker, &[Signal::ProbePassed]), State::Healthy);
    worker.drain();
    assert_eq!(after(&fleet, &worker, &[Signal::ProbePassed]), State::Draining);
}
