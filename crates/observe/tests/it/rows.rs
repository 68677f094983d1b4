//! Rows to read, and short ways to read them.

use serde_json::json;
use warmlane_observe::logs::{LoggedDecision, Reading, RequestSearch, Step, Summary, Survey};

/// The request, the pool and the decision's id.
pub(crate) type Identity<'a> = (&'a str, &'a str, Option<u64>);

pub(crate) fn candidate(identity: Identity<'_>, worker: &str, prefill: f64, load: f64) -> String {
    let fields = json!({"cost_prefill": prefill, "cost_load": load, "logit": prefill + load});
    row("candidate", identity, worker, fields)
}

pub(crate) fn selected(identity: Identity<'_>, worker: &str, candidates: usize) -> String {
    let fields = json!({"candidates": candidates, "prompt_tokens": 100, "chosen_tokens": 25});
    row("selected", identity, worker, fields)
}

fn row(message: &str, identity: Identity<'_>, worker: &str, mut row: serde_json::Value) -> String {
    row["message"] = message.into();
    row["request_id"] = identity.0.into();
    row["worker_type"] = identity.1.into();
    row["worker"] = worker.into();
    if let Some(id) = identity.2 {
        row["decision_id"] = id.into();
    }
    row.to_string()
}

pub(crate) fn decisions(log: impl AsRef<[u8]>, request_id: &str) -> Vec<LoggedDecision> {
    let mut search = RequestSearch::new(request_id);
    search.read(log.as_ref()).unwrap();
    let decision = |step| if let Step::Decision(decision) = step { Some(decision) } else { None };
    search.finish().steps.into_iter().filter_map(decision).collect()
}

pub(crate) fn survey(log: impl AsRef<[u8]>) -> (Summary, Reading) {
    let mut survey = Survey::new();
    let reading = survey.read(log.as_ref()).unwrap();
    (survey.finish(), reading)
}
