//! Decisions and endings as the admin API shows them.

use std::time::UNIX_EPOCH;

use serde::ser::{Serialize, SerializeMap, Serializer};
use warmlane_core::{Decision, Row, Target};

use crate::observer::millis;
use crate::{Decided, Ended};

/// Serializes a decision whole, or without its candidates for a list.
#[derive(Clone, Copy, Debug)]
pub struct DecisionJson<'a> {
    decided: &'a Decided,
    with_candidates: bool,
}

impl<'a> DecisionJson<'a> {
    /// With every candidate's terms.
    pub fn whole(decided: &'a Decided) -> Self {
        Self { decided, with_candidates: true }
    }

    /// Without the candidates.
    pub fn brief(decided: &'a Decided) -> Self {
        Self { decided, with_candidates: false }
    }
}

impl Serialize for DecisionJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Decided { decision, decision_id, at, queued, query, .. } = self.decided;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("request_id", decision.request_id().as_str())?;
        map.serialize_entry("worker_type", decision.role().as_str())?;
        map.serialize_entry("decision_id", decision_id)?;
        let since_epoch = at.duration_since(UNIX_EPOCH).unwrap_or_default();
        map.serialize_entry("unix_ms", &(since_epoch.as_millis() as u64))?;
        map.serialize_entry("query", query)?;
        map.serialize_entry("policy", decision.scorecard().policy())?;
        map.serialize_entry("prompt_tokens", &decision.prompt_tokens())?;
        map.serialize_entry("available_tokens", &decision.available_tokens())?;
        map.serialize_entry("chosen_tokens", &decision.chosen_tokens())?;
        map.serialize_entry("queued_ms", &millis(*queued))?;
        map.serialize_entry("winner", &Candidate(decision.winner(), None))?;
        if self.with_candidates {
            map.serialize_entry("candidates", &Candidates(decision))?;
        }
        map.end()
    }
}

struct Candidates<'a>(&'a Decision);

impl Serialize for Candidates<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.candidates().map(|(who, row)| Candidate(who, Some(row))))
    }
}

struct Candidate<'a>(&'a Target, Option<Row<'a>>);

impl Serialize for Candidate<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("worker", self.0.worker())?;
        map.serialize_entry("dp_rank", &self.0.dp_rank())?;
        if let Some(row) = self.1 {
            for (name, value) in row.terms() {
                map.serialize_entry(name, &value)?;
            }
            map.serialize_entry("logit", &row.logit())?;
        }
        map.end()
    }
}

impl Serialize for Ended {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("request_id", self.request_id.as_str())?;
        map.serialize_entry("outcome", self.outcome.as_str())?;
        map.serialize_entry("worker", &self.target.as_ref().map(Target::worker))?;
        map.serialize_entry("ttft_ms", &self.ttft.map(millis))?;
        map.serialize_entry("duration_ms", &millis(self.duration))?;
        map.serialize_entry("delivered_tokens", &self.cached.and_then(|cached| cached.delivered))?;
        map.end()
    }
}
