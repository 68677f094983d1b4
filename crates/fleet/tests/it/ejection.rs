//! Workers that pass their probes and fail their requests.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use warmlane_core::Target;
use warmlane_fleet::{
    Attempt, Cause, Evidence, Fault, Fleet, Monitor, State, StreamNews, Usage, Worker,
};

use crate::support::healthy;

fn target(worker: &Worker) -> Target {
    Target::new(worker.name().clone(), 0)
}

fn fail(fleet: &Fleet, worker: &Worker, cause: Cause) {
    fleet.faulted(&target(worker), &Fault::new(cause, "what was seen"));
}

fn serve(fleet: &Fleet, worker: &Worker) {
    fleet.served(&target(worker), Evidence::new(&[], Usage::default()));
}

fn avoided(fleet: &Fleet, attempt: Attempt) -> Vec<String> {
    fleet.workers_to_avoid(attempt).iter().map(ToString::to_string).collect()
}

fn problem(worker: &Worker) -> String {
    let problems = worker.review();
    problems.iter().map(|one| format!("{}: {}", one.code().as_str(), one.message())).collect()
}

/// Probes `worker` until it is in use again, and gives the seconds that this took.
async fn seconds_out(fleet: &Fleet, worker: &Worker) -> u64 {
    let began = Instant::now();
    while worker.state() != State::Healthy {
        sleep(Duration::from_millis(250)).await;
        fleet.probed(worker, Ok(()));
    }
    began.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn each_failed_trial_doubles_the_time_out_and_good_service_is_remembered_too() {
    let (fleet, [worker, _other]) = healthy();
    let three_failures = || (0..3).for_each(|_| fail(&fleet, &worker, Cause::Broken));
    three_failures();
    let named = problem(&worker);
    assert!(named.starts_with("failing_requests: it failed 3 of its last 3"), "{named}");
    assert!(named.contains("what was seen"), "{named}");
    let mut times = Vec::new();
    for _ in 0..8 {
        times.push(seconds_out(&fleet, &worker).await);
        assert_eq!(avoided(&fleet, Attempt::First), [""; 0]);
        fleet.attempting(&target(&worker));
        assert_eq!(avoided(&fleet, Attempt::First), ["w0"], "one trial at a time");
        fail(&fleet, &worker, Cause::Broken);
    }
    assert_eq!(times, [1, 2, 4, 8, 16, 32, 64, 64]);

    seconds_out(&fleet, &worker).await;
    fleet.attempting(&target(&worker));
    serve(&fleet, &worker);
    assert_eq!((avoided(&fleet, Attempt::Retry).len(), problem(&worker)), (0, String::new()));
    sleep(Duration::from_secs(600)).await;
    three_failures();
    assert_eq!(seconds_out(&fleet, &worker).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_full_engine_is_avoided_for_a_while_but_is_not_down() {
    let (fleet, [worker, _other]) = healthy();
    fail(&fleet, &worker, Cause::Busy);
    assert_eq!(
        (avoided(&fleet, Attempt::First).len(), avoided(&fleet, Attempt::Retry).len()),
        (0, 1)
    );
    fail(&fleet, &worker, Cause::Busy);
    fail(&fleet, &worker, Cause::Busy);
    assert_eq!(
        (worker.state(), avoided(&fleet, Attempt::First)),
        (State::Healthy, vec!["w0".into()])
    );
    assert!(problem(&worker).starts_with("overloaded: it refused 3"));
    sleep(Duration::from_secs(1)).await;
    assert_eq!((avoided(&fleet, Attempt::First).len(), problem(&worker)), (0, String::new()));
}

#[tokio::test(start_paused = true)]
async fn an_ejected_worker_is_back_at_once_when_its_last_peer_goes() {
    let (fleet, [worker, other]) = healthy();
    (0..3).for_each(|_| fail(&fleet, &worker, Cause::ServerError));
    fail(&fleet, &other, Cause::Refused);
    fleet.probed(&worker, Ok(()));
    assert_eq!(worker.state(), State::Healthy);
}

/// After sound service, sends rounds of one request to each worker in use, which fails at its own
/// rate. Gives the workers that were ejected.
fn ejected_at(rates: [f64; 8], rounds: u32, seed: u64) -> Vec<usize> {
    let ((fleet, workers), mut random) = (healthy::<8>(), fastrand::Rng::with_seed(seed));
    let is_in_use = |worker: &Arc<Worker>| worker.state() == State::Healthy;
    for round in 0..64 + rounds {
        for (worker, rate) in workers.iter().zip(rates).filter(|(worker, _)| is_in_use(worker)) {
            if round >= 64 && random.f64() < rate {
                fail(&fleet, worker, Cause::Broken);
            } else {
                serve(&fleet, worker);
            }
        }
    }
    (0..8).filter(|&index| !is_in_use(&workers[index])).collect()
}

#[tokio::test(start_paused = true)]
async fn the_workers_that_stand_out_are_ejected_and_a_fault_of_all_ejects_nobody() {
    for seed in 0..10 {
        assert_eq!(ejected_at([1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0], 3, seed), [0, 1, 2]);
        assert_eq!(
            ejected_at([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0], 64, seed),
            [0, 1, 2, 3, 4, 5, 6]
        );
        assert_eq!(ejected_at([0.3, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01], 100, seed), [0]);
        assert_eq!(ejected_at([1.0; 8], 200, seed), [0; 0]);
        assert_eq!(ejected_at([0.01; 8], 200, seed), [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_fault_of_some_requests_on_every_worker_leaves_the_fleet_in_use() {
    const ROUNDS: u32 = 1500;
    for rate in [0.1, 0.3, 0.5, 0.8] {
        let ((fleet, workers), mut random) = (healthy::<8>(), fastrand::Rng::with_seed(1));
        let mut turns_missed = 0;
        for round in 0..64 + ROUNDS {
            sleep(Duration::from_millis(400)).await;
            for worker in &workers {
                fleet.probed(worker, Ok(()));
                if worker.state() != State::Healthy {
                    turns_missed += 1;
                    continue;
                }
                fleet.attempting(&target(worker));
                if round >= 64 && random.f64() < rate {
                    fail(&fleet, worker, Cause::Broken);
                } else {
                    serve(&fleet, worker);
                }
            }
        }
        let mean_out = f64::from(turns_missed) / f64::from(ROUNDS);
        assert!(mean_out < 0.2, "{mean_out} workers were out on average at a rate of {rate}");
    }
}

#[tokio::test(start_paused = true)]
async fn failures_that_are_reported_late_do_not_count_twice_or_against_a_new_process() {
    for (ending, times) in [(Cause::Refused, 1), (Cause::Broken, 3)] {
        let (fleet, [worker, _other]) = healthy();
        let early = Fault::new(Cause::Broken, "the engine was killed");
        sleep(Duration::from_millis(1)).await;
        (0..times).for_each(|_| fail(&fleet, &worker, ending));
        seconds_out(&fleet, &worker).await;
        (0..100).for_each(|_| fleet.faulted(&target(&worker), &early));
        assert_eq!((worker.state(), avoided(&fleet, Attempt::First).len()), (State::Healthy, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn failures_from_a_workers_time_away_do_not_count_once_it_is_back() {
    for (cause, counts) in
        [(Cause::Refused, false), (Cause::Stalled, false), (Cause::Unreachable, true)]
    {
        let (fleet, [worker, _other]) = healthy();
        fleet.probed(&worker, Err(Fault::new(cause, "it is away")));
        sleep(Duration::from_millis(1)).await;
        let noticed_later = Fault::new(Cause::Broken, "the connection broke");
        seconds_out(&fleet, &worker).await;
        (0..100).for_each(|_| fleet.faulted(&target(&worker), &noticed_later));
        assert_eq!(worker.is_ejected(), counts, "{cause:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_end_of_the_connection_to_an_engines_events_earns_it_an_early_trial() {
    let (fleet, [worker, _other]) = healthy();
    let rank = worker.ranks().remove(0);
    let eject_and_disconnect = async || {
        (0..3).for_each(|_| fail(&fleet, &worker, Cause::Broken));
        rank.hear(StreamNews::Disconnected("closed".into()));
        let seconds = seconds_out(&fleet, &worker).await;
        serve(&fleet, &worker);
        seconds
    };
    // A socket that was never reached shows no restart.
    assert_eq!([eject_and_disconnect().await, eject_and_disconnect().await], [1, 2]);
    rank.hear(StreamNews::Connected);
    assert_eq!([eject_and_disconnect().await, eject_and_disconnect().await], [0, 8]);
}

#[tokio::test(start_paused = true)]
async fn a_restarted_engine_does_not_wait_for_its_predecessors_trial() {
    let (fleet, [worker, _other]) = healthy();
    (0..3).for_each(|_| fail(&fleet, &worker, Cause::Broken));
    seconds_out(&fleet, &worker).await;
    fleet.attempting(&target(&worker));
    assert_eq!(avoided(&fleet, Attempt::First), ["w0"]);
    for news in [StreamNews::Connected, StreamNews::Disconnected("closed".into())] {
        worker.ranks()[0].hear(news);
    }
    fleet.probed(&worker, Ok(()));
    assert!(avoided(&fleet, Attempt::First).is_empty());
}
