use std::time::Duration;

use warmlane_core::Target;
use warmlane_fleet::{Cause, Fault, Fleet, Monitor, Signal, State, Worker};

use crate::support::healthy;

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
    fleet.faulted(&Target::new("w0", 0), &Fault::new(Cause::Unreachable, "connecting timed out"));
    assert_eq!(worker.state(), State::Healthy);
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

#[tokio::test]
async fn each_cause_costs_a_worker_only_what_it_shows() {
    for (cause, failures_to_go_down, forgets_its_cache) in [
        (Cause::Refused, Some(1), true),
        (Cause::Unreachable, Some(1), false),
        (Cause::Broken, Some(3), false),
        (Cause::TimedOut, Some(3), false),
        (Cause::ServerError, Some(3), false),
        (Cause::Shortage, None, false),
        (Cause::Busy, None, false),
        (Cause::ClientError, None, false),
    ] {
        let (fleet, [requested, probed, _other]) = healthy();
        let fault = Fault::new(cause, "what was seen");
        let by_requests = (1..=10).find(|_| {
            fleet.faulted(&Target::new("w0", 0), &fault);
            requested.state() == State::Down
        });
        let by_probes = (1..=10).find(|_| {
            fleet.probed(&probed, Err(fault.clone()));
            probed.state() == State::Down
        });
        assert_eq!([by_requests, by_probes], [failures_to_go_down; 2], "{cause:?}");
        for report in [requested.report(), probed.report()] {
            assert_eq!(report.events.resets == 1, forgets_its_cache, "{cause:?}");
            let is_named =
                report.problems.iter().any(|one| one.message().contains("what was seen"));
            let refuses_requests = cause == Cause::Busy && &*report.name == "w0";
            assert_eq!(is_named, failures_to_go_down.is_some() || refuses_requests, "{cause:?}");
        }
    }
}

#[tokio::test]
async fn a_late_probe_of_a_former_address_is_not_held_against_the_new_one() {
    let (fleet, [before]) = healthy();
    let after = fleet.reconfigure("elsewhere:1,name=w0".parse().unwrap()).unwrap();
    fleet.probed(&before, Err(Fault::new(Cause::Refused, "refused")));
    assert_eq!(after.state(), State::Healthy);
}

#[test]
fn a_monitor_that_knows_only_signals_still_hears_of_the_workers_faults() {
    #[derive(Default)]
    struct Signals(parking_lot::Mutex<Vec<Signal>>);
    impl Monitor for Signals {
        fn failed(&self, _: &Target, signal: Signal) {
            self.0.lock().push(signal);
        }
        fn served(&self, _: &Target, _: warmlane_fleet::Evidence<'_>) {}
    }
    let signals = Signals::default();
    for cause in [Cause::Refused, Cause::Busy, Cause::Shortage, Cause::ClientError, Cause::Broken] {
        signals.faulted(&Target::new("w", 0), &Fault::new(cause, "why"));
    }
    let wanted = [Signal::Unreachable("why".into()), Signal::RequestFailed("why".into())];
    assert_eq!(*signals.0.lock(), wanted);
}
