//! Whether a worker is spared traffic because of how its requests have gone.
//!
//! ```text
//!           its results make it an outlier          its time is over
//!  Sound ─────────────────────────────────► Out ───────────────────────► On trial
//!    ▲                                       ▲    the trial request fails:   │ │
//!    │                                       └──── out for twice as long ────┘ │
//!    └───────────────────────── the trial request is served ───────────────────┘
//! ```
//!
//! Nothing here has a clock: the time is an argument.

use std::time::Duration;

use tokio::time::Instant;

use crate::fault::{Cause, Fault};
use crate::monitor::Attempt;
use crate::outlier::History;

/// The first ejection is short, as it may be chance. Each further one is twice as long.
const FIRST_EJECTION: Duration = Duration::from_secs(1);
/// So the longest ejection is 64 s.
const MAX_DOUBLINGS: u32 = 6;
/// Each such time without an ejection undoes one doubling.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);
/// How long a trial request may run, or be forgotten by its client, before another is let through.
const TRIAL_TIME: Duration = Duration::from_secs(10);
/// How long retries keep away from a worker whose last attempt failed.
const DOUBT_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(crate) struct Ejection {
    /// The results that peers are compared with. An ejection does not clear them, or a worker that
    /// had just come back would look flawless, and a fault of the whole fleet would eject the rest.
    history: History,
    /// The results that the worker itself is judged by, so that none ejects it twice.
    since_ejection: History,
    stage: Stage,
    /// When the last ejection ended, and how often the next one's time is doubled.
    last: Option<(Instant, u32)>,
    doubted_until: Option<Instant>,
    /// Faults from before this time have been paid for by time out of use, or were a former process's.
    counts_from: Option<Instant>,
}

#[derive(Debug, Default)]
enum Stage {
    #[default]
    Sound,
    Out {
        until: Instant,
        why: Fault,
    },
    OnTrial {
        /// When the next trial request may go.
        next: Instant,
    },
}

impl Ejection {
    /// The record of an engine process that starts after `now`.
    pub(crate) fn of_new_process(now: Instant) -> Self {
        Self { counts_from: Some(now), ..Self::default() }
    }

    pub(crate) fn history(&self) -> History {
        self.history
    }

    /// Why the worker is out, while it is.
    pub(crate) fn reason(&self, now: Instant) -> Option<&Fault> {
        match &self.stage {
            Stage::Out { until, why } if now < *until => Some(why),
            _ => None,
        }
    }

    /// Whether a request that has other workers to go to should keep away from this one.
    pub(crate) fn is_avoided(&self, attempt: Attempt, now: Instant) -> bool {
        let is_doubted =
            attempt == Attempt::Retry && self.doubted_until.is_some_and(|until| now < until);
        match self.stage {
            Stage::Sound => is_doubted,
            Stage::Out { until: time, .. } | Stage::OnTrial { next: time } => {
                now < time || is_doubted
            }
        }
    }

    /// Whether the worker will be avoided by nobody until it fails again.
    pub(crate) fn is_sound(&self, now: Instant) -> bool {
        matches!(self.stage, Stage::Sound) && !self.is_avoided(Attempt::Retry, now)
    }

    /// A request is on its way to the worker. After an ejection, that is its trial.
    pub(crate) fn attempting(&mut self, now: Instant) {
        if !matches!(self.stage, Stage::Sound) && self.reason(now).is_none() {
            self.stage = Stage::OnTrial { next: now + TRIAL_TIME };
        }
    }

    /// An attempt has failed, though it is not yet known whether the request was to blame.
    pub(crate) fn doubt(&mut self, now: Instant) {
        self.doubted_until = Some(now + DOUBT_TIME);
    }

    pub(crate) fn served(&mut self, now: Instant) {
        self.history.add_success();
        self.since_ejection.add_success();
        self.doubted_until = None;
        // A request that began before the ejection does not cut it short.
        if self.reason(now).is_none() {
            self.stage = Stage::Sound;
        }
    }

    /// Counts a failure against the worker, and ejects it if that sets it apart from `peers`, the
    /// other workers in use. The last worker in use is never ejected, or a few requests that fail on
    /// any engine would shut out all the rest.
    pub(crate) fn failed(&mut self, fault: &Fault, peers: &[History], now: Instant) {
        if self.counts_from.is_some_and(|time| fault.happened < time) {
            return;
        }
        self.doubt(now);
        self.history.add_failure();
        self.since_ejection.add_failure();
        if peers.is_empty() {
            self.stage = Stage::Sound;
            return;
        }
        let verb = if fault.cause() == Cause::Busy { "refused" } else { "failed" };
        let what = match (&self.stage, self.since_ejection.outlier_among(peers)) {
            (Stage::Sound, None) => return,
            (Stage::Sound, Some(outlier)) => format!(
                "it {verb} {} of its last {} requests, far more than its peers",
                outlier.failed, outlier.of
            ),
            _ => format!("it {verb} a trial request"),
        };
        let forgiven =
            |ended: Instant| now.duration_since(ended).as_secs() / FORGIVEN_AFTER.as_secs();
        let left = |(ended, doublings): (Instant, u32)| {
            u64::from(doublings).saturating_sub(forgiven(ended))
        };
        let doublings = self.last.map_or(0, left) as u32;
        let time = FIRST_EJECTION * (1 << doublings);
        let why = Fault::new(fault.cause(), format!("{what} ({fault}), and is out for {time:?}"));
        self.stage = Stage::Out { until: now + time, why };
        self.counts_from = Some(now + time);
        self.last = Some((now + time, (doublings + 1).min(MAX_DOUBLINGS)));
        self.since_ejection = History::default();
    }

    /// The worker is back in use. Earlier failures that are reported late no longer count.
    pub(crate) fn came_up(&mut self, now: Instant) {
        self.counts_from = self.counts_from.max(Some(now));
    }

    /// Lets a trial request go now, if the worker is out or has yet to pass one.
    pub(crate) fn bring_trial_forward(&mut self, now: Instant) {
        if !matches!(self.stage, Stage::Sound) {
            self.stage = Stage::OnTrial { next: now };
            self.counts_from = Some(now);
        }
    }

    /// Ends an ejection early, because no other worker is in use.
    pub(crate) fn end(&mut self, now: Instant) {
        self.counts_from = self.counts_from.min(Some(now));
        self.stage = Stage::Sound;
    }
}
