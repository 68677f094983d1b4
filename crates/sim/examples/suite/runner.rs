//! Runs replays, and remembers those that cannot have changed.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use warmlane_scheduler::{Settings, policy_named};
use warmlane_sim::{Summary, Trace, TraceRequest, highest_speedup};

use crate::cases::{Case, Traffic};
use crate::figures::mean;
use crate::recorded::Recording;
use crate::{BASELINES, Result};

#[derive(Default)]
pub(crate) struct Runner {
    pub(crate) chat: Option<Recording>,
    pub(crate) sessions: Option<Recording>,
    /// The baselines' results.
    kept: BTreeMap<String, Summary>,
}

/// A case under one seed.
pub(crate) struct Trial<'a> {
    case: &'a Case,
    seed: u64,
    trace: Trace,
    kept: &'a mut BTreeMap<String, Summary>,
}

impl Runner {
    /// Takes on the results in `path`, if there is such a file.
    pub(crate) fn load(&mut self, path: &Path) -> Result<()> {
        match fs::read(path) {
            Ok(bytes) => self.kept = serde_json::from_slice(&bytes)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        Ok(fs::write(path, serde_json::to_vec(&self.kept)?)?)
    }

    /// `None` if the case needs a recording that was not given.
    pub(crate) fn trial<'a>(&'a mut self, case: &'a Case, seed: u64) -> Result<Option<Trial<'a>>> {
        let (chat, sessions) = (self.chat.as_ref(), self.sessions.as_ref());
        let trace = match case.traffic {
            Traffic::Chat => chat.map(|chat| chat.spread(seed)),
            Traffic::ChatInBursts => chat.map(|chat| chat.in_bursts(seed)),
            Traffic::ChatAsRecorded => chat.map(Recording::as_recorded),
            Traffic::Sessions(half) => sessions.map(|all| all.conversations(half, seed)),
            Traffic::BuiltIn(workload) => Some(Ok(workload.trace(seed))),
        };
        Ok(trace.transpose()?.map(|trace| Trial { case, seed, trace, kept: &mut self.kept }))
    }
}

impl Trial<'_> {
    /// Requests a second at `speedup`.
    pub(crate) fn rate(&self, speedup: f64) -> f64 {
        self.trace.rate().unwrap_or(f64::INFINITY) * speedup
    }

    /// The fleet and the traffic in a line, as a random case's name says nothing of them.
    pub(crate) fn describe(&self) -> String {
        let (fleet, requests) = (&self.case.fleet, self.trace.requests());
        let length = |of: fn(&TraceRequest) -> u32| mean(requests.iter().map(|one| of(one).into()));
        let traits = [
            (fleet.workers.iter().any(|one| *one != fleet.slo_profile), "some slow, "),
            (!fleet.cache_events, "no events, "),
            (!fleet.streamed, "unstreamed, "),
            (fleet.streamed && fleet.silent_share > 0.0, "some silent, "),
            (fleet.uneven_steps, "uneven steps, "),
        ];
        let traits: String = traits.iter().filter(|(has, _)| *has).map(|(_, text)| *text).collect();
        format!(
            "{} workers of {} tokens, {traits}{} conversations, prompts of {:.0}, replies of {:.0}",
            fleet.workers.len(),
            fleet.kv_tokens,
            self.trace.conversations().count(),
            length(TraceRequest::prompt_tokens),
            length(TraceRequest::output_tokens),
        )
    }

    pub(crate) fn run(&mut self, policy: &str, speedup: f64) -> Summary {
        let key = format!("{} {policy} seed {} x{speedup}", self.case.name, self.seed);
        if let Some(summary) = self.kept.get(&key) {
            return *summary;
        }
        let mut replay = self.case.fleet.clone();
        replay.seed = self.seed;
        replay.speedup = speedup;
        let make = || policy_named(policy, &Settings::default()).expect("the name is a policy's");
        let summary = replay.run(&self.trace, make).summary();
        if BASELINES.contains(&policy) {
            self.kept.insert(key, summary);
        }
        summary
    }

    /// The highest speed-up at which `policy` meets the SLO, if there is one.
    pub(crate) fn limit(&mut self, policy: &str, guess: f64) -> Option<f64> {
        highest_speedup(guess, |speedup| self.run(policy, speedup).slo_attainment)
    }
}
