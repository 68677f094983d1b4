//! Writes a router's record of a request as the rows that its log would hold at DEBUG. One reader
//! then serves both. A record also has the status and the code that the client got, which a log lacks.

use std::time::{Duration, UNIX_EPOCH};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::text::time;

type Fields = Map<String, Value>;

/// The last time that RFC 3339 can write.
const END_OF_9999: Duration = Duration::from_secs(253_402_300_799);

/// A request as `/admin/requests` lists it. Fields that a row has under the same name stay in `rest`.
#[derive(Deserialize)]
pub(super) struct Record {
    request_id: String,
    serial: u64,
    tenant: Option<String>,
    unix_ms: f64,
    state: String,
    waits_for: Option<String>,
    duration_ms: f64,
    attempts: Vec<Attempt>,
    #[serde(flatten)]
    rest: Fields,
}

#[derive(Deserialize)]
struct Attempt {
    outcome: String,
    why: Option<String>,
    duration_ms: Option<f64>,
    decision: Decision,
}

#[derive(Deserialize)]
struct Decision {
    worker_type: String,
    decision_id: u64,
    unix_ms: f64,
    winner: Rank,
    candidates: Vec<Fields>,
    #[serde(flatten)]
    rest: Fields,
}

#[derive(Deserialize)]
struct Rank {
    worker: String,
    dp_rank: u64,
}

impl Record {
    pub(super) fn rows(&self) -> Vec<Value> {
        let (mut rows, mut times) = (Vec::new(), Vec::new());
        for Attempt { outcome, why, duration_ms, decision } in &self.attempts {
            // A decision's time comes cut to the millisecond, which could put it before what led to it.
            let in_order = times.iter().copied().filter(|&at| at < decision.unix_ms + 1.0);
            let began = in_order.fold(decision.unix_ms, f64::max);
            rows.extend(self.rows_of(decision, began));
            times.push(began);
            let message = match outcome.as_str() {
                "failed" => "attempt failed",
                "broke" => "reply broke",
                _ => continue,
            };
            let ended = began + duration_ms.unwrap_or(0.0);
            let fields = json!({"level": "WARN", "worker": decision.winner.worker, "why": why});
            rows.push(self.row(ended, message, fields, &Fields::new()));
            times.push(ended);
        }
        rows.extend(
            self.last_row(times.into_iter().fold(self.unix_ms + self.duration_ms, f64::max)),
        );
        rows
    }

    fn rows_of(&self, decision: &Decision, at: f64) -> impl Iterator<Item = Value> {
        let Decision { worker_type, decision_id, winner, candidates, rest, .. } = decision;
        let identity = json!({"worker_type": worker_type, "decision_id": decision_id});
        let mut selected = identity.clone();
        selected["worker"] = winner.worker.as_str().into();
        selected["dp_rank"] = winner.dp_rank.into();
        selected["candidates"] = candidates.len().into();
        let candidate = move |terms| self.row(at, "candidate", identity.clone(), terms);
        candidates.iter().map(candidate).chain([self.row(at, "selected", selected, rest)])
    }

    /// How the request ended, or else where it is now.
    fn last_row(&self, at: f64) -> Option<Value> {
        let replies = |attempt: &&Attempt| attempt.decision.worker_type != "prefill";
        // A worker that failed is named only if its failure is what ended the request.
        let why = self.rest.get("why").and_then(Value::as_str);
        let had_the_last_word = |it: &&Attempt| it.outcome != "failed" || it.why.as_deref() == why;
        let last = self.attempts.iter().rfind(replies).filter(had_the_last_word);
        let worker = last.map(|it| &it.decision.winner.worker);
        let place = match (self.state.as_str(), self.waits_for.as_deref(), worker) {
            ("query", ..) => return None,
            ("waiting", Some("cold_start"), _) => {
                "waiting for its model to have a worker".to_owned()
            }
            ("waiting", Some(pool), _) => format!("waiting for a place in the {pool} pool"),
            ("running", _, Some(worker)) => format!("running on {worker}"),
            (open @ ("waiting" | "running"), ..) => open.to_owned(),
            (outcome, ..) => {
                let fields =
                    json!({"outcome": outcome, "worker": worker, "duration_ms": self.duration_ms});
                return Some(self.row(at, "finished", fields, &self.rest));
            }
        };
        let message = format!("still {place}, after {}", time(self.duration_ms));
        Some(self.row(at, &message, json!({"level": "WARN"}), &Fields::new()))
    }

    fn row(&self, unix_ms: f64, message: &str, mut row: Value, more: &Fields) -> Value {
        for (name, value) in more {
            row[name] = value.clone();
        }
        let at = humantime::format_rfc3339_micros(UNIX_EPOCH + since_epoch(unix_ms));
        row["timestamp"] = at.to_string().into();
        row["message"] = message.into();
        row["request_id"] = self.request_id.as_str().into();
        row["serial"] = self.serial.into();
        row["tenant"] = self.tenant.as_deref().into();
        row
    }
}

/// A time from the admin API, brought within those that can be written.
pub(super) fn since_epoch(unix_ms: f64) -> Duration {
    Duration::from_micros((1e3 * unix_ms).round() as u64).min(END_OF_9999)
}
