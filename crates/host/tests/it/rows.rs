//! Log rows join by identity, however they interleave.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinSet;
use tracing::{Dispatch, Instrument, Level};
use warmlane_core::PoolRole;
use warmlane_host::{Host, Job, Serve};
use warmlane_observe::{Recorder, log_decision};
use warmlane_scheduler::PoolConfig;

use crate::support::{Fleet, Willing, ask};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn logging(level: Level) -> (Log, Dispatch) {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().json().flatten_event(true).with_max_level(level);
    (log, subscriber.with_writer(move || writer.clone()).finish().into())
}

/// One subscriber serves the whole test program, as one serves a router. The other tests here make
/// their decisions without an observer, and the ids that this one looks for are its own.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_thousand_requests_in_two_pools_are_all_rebuilt_from_their_rows() {
    let (log, dispatch) = logging(Level::DEBUG);
    tracing::dispatcher::set_global_default(dispatch).unwrap();
    let capped = |role| {
        let mut config = PoolConfig::new(role);
        config.queue.max_concurrency = Some(20);
        config
    };
    let fleet = Fleet::default().with(capped(PoolRole::Prefill), "linear", 3);
    let fleet = Arc::new(fleet.with(capped(PoolRole::Decode), "linear", 5));
    let recorder = Arc::new(Recorder::new());
    let host = Arc::new(Host::new(Willing).with_observer(recorder.clone()));

    let mut requests = JoinSet::new();
    for number in 0..1000 {
        let (id, fleet, host) = (format!("joined-{number}"), fleet.clone(), host.clone());
        let mut job = Job::new(ask(&id, number % 7, 16 + number), ());
        if number % 10 == 0 {
            (job.ask.pin, job.pinned_role) = (Some("prefill-1".into()), PoolRole::Prefill);
        }
        let request = async move { host.serve(&fleet.pools, job).await.map(drop).unwrap() };
        requests.spawn(request.instrument(tracing::info_span!("request", id)));
    }
    requests.join_all().await;

    type Told = (BTreeSet<(String, String)>, Vec<String>);
    let mut from_rows: BTreeMap<(String, String), Told> = BTreeMap::new();
    let written = String::from_utf8(log.0.lock().clone()).unwrap();
    for row in written.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let text = |key: &str| row[key].as_str().unwrap().to_owned();
        if row["target"] == "warmlane::decision" {
            assert_eq!(row["span"]["id"], row["request_id"], "{row}");
            let told = from_rows.entry((text("request_id"), text("worker_type"))).or_default();
            match &*text("message") {
                "candidate" => assert!(told.0.insert((text("worker"), row["logit"].to_string()))),
                _ => told.1.push(text("worker")),
            }
        }
    }
    let decided = recorder.store().latest(usize::MAX, |_| true).decisions;
    let made = BTreeMap::from_iter(decided.iter().map(|decided| {
        let decision = &decided.decision;
        let candidates = decision.candidates();
        let candidates = candidates
            .map(|(who, row)| (who.worker().into(), Value::from(row.logit()).to_string()));
        let key = (decision.request_id().to_string(), decision.role().to_string());
        (key, (candidates.collect(), vec![decision.winner().worker().to_owned()]))
    }));
    assert_eq!(made.len(), 2000);
    assert_eq!(from_rows, made);
}

#[tokio::test]
async fn with_debug_off_more_candidates_cost_no_more_allocations_and_no_rows() {
    let (log, dispatch) = logging(Level::INFO);
    let allocations = |workers| {
        let fleet = Fleet::default().with(PoolConfig::new(PoolRole::Aggregated), "linear", workers);
        let decided =
            Host::new(Willing).query(&fleet.pools, &Job::new(ask("-", 1, 64), ())).unwrap();
        tracing::dispatcher::with_default(&dispatch, || {
            log_decision(&decided);
            log.0.lock().clear();
            allocation_counter::measure(|| log_decision(&decided)).count_total
        })
    };
    assert_eq!(allocations(500), allocations(1));
    let written = String::from_utf8(log.0.lock().clone()).unwrap();
    assert!(written.lines().count() == 1 && written.contains(r#""request_id":"-""#), "{written}");
}
