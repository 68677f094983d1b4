//! A worker's health, from probes and from traffic.
//!
//! ```text
//!             probe passes          never reached, stalled, three probes fail, or ejected
//!  Starting ───────────────► Healthy ───────────────────────────────────────────────────► Down
//!                               ▲                  probe passes, after any ejection        │
//!                               └──────────────────────────────────────────────────────────┘
//! ```
//!
//! Two switches lie over that: the operator's drain, and the readiness that the worker's source
//! reports. Each keeps new requests away while probes and events go on, so either can be undone
//! without losing the index.

use tokio::time::Instant;

use crate::ejection::Ejection;
use crate::fault::{Cause, Fault};
use crate::outlier::History;

/// Failed probes in a row that take a worker out of use. One or two can be chance on a busy engine.
const MAX_FAILED_PROBES: u32 = 3;

/// Whether a worker gets new requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// The worker has not answered yet.
    Starting,
    /// The worker gets requests.
    Healthy,
    /// The operator has drained the worker: it finishes what it has and gets nothing new.
    Draining,
    /// The worker has stopped answering, or has been ejected for failing requests.
    Down,
    /// The source that lists the worker, such as an orchestrator, says that it is not ready.
    NotReady,
}

impl State {
    /// Every state.
    pub const ALL: &[Self] =
        &[Self::Starting, Self::Healthy, Self::Draining, Self::Down, Self::NotReady];

    /// The name of the state in the admin API.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Draining => "draining",
            Self::Down => "down",
            Self::NotReady => "not_ready",
        }
    }
}

/// Something that bears on a worker's health, for callers that know no [`Cause`]. Those that do
/// give a [`Fault`] to [`Fleet::probed`](crate::Fleet::probed) or
/// [`Monitor::faulted`](crate::Monitor::faulted).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// A health probe passed.
    ProbePassed,
    /// A health probe timed out or was answered with an error.
    ProbeFailed(String),
    /// No connection could be made.
    Unreachable(String),
    /// A request was answered with a server error, or its connection broke.
    RequestFailed(String),
    /// A request was served.
    RequestServed,
}

/// How one probe or one request went.
#[derive(Debug)]
pub(crate) enum Outcome {
    Probe(Result<(), Fault>),
    Request(Result<(), Fault>),
}

impl Outcome {
    pub(crate) fn cause(&self) -> Option<Cause> {
        let (Self::Probe(result) | Self::Request(result)) = self;
        result.as_ref().err().map(Fault::cause)
    }
}

impl From<Signal> for Outcome {
    fn from(signal: Signal) -> Self {
        match signal {
            Signal::ProbePassed => Self::Probe(Ok(())),
            Signal::ProbeFailed(why) => Self::Probe(Err(Fault::new(Cause::ServerError, why))),
            Signal::Unreachable(why) => Self::Probe(Err(Fault::new(Cause::Refused, why))),
            Signal::RequestFailed(why) => Self::Request(Err(Fault::new(Cause::Broken, why))),
            Signal::RequestServed => Self::Request(Ok(())),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    pub(crate) draining: bool,
    pub(crate) not_ready: bool,
    pub(crate) ejection: Ejection,
    up: bool,
    has_been_up: bool,
    failed_probes: u32,
    down_for: Option<DownFor>,
}

/// Why a worker is not up.
#[derive(Debug)]
pub(crate) enum DownFor {
    /// The worker cannot be reached, or fails its probes.
    NoAnswer(Fault),
    /// The worker passes its probes, and has been ejected for failing requests.
    Ejected(Fault),
}

impl Health {
    pub(crate) fn state(&self) -> State {
        if self.draining {
            State::Draining
        } else if self.not_ready {
            State::NotReady
        } else if self.up {
            State::Healthy
        } else if self.has_been_up {
            State::Down
        } else {
            State::Starting
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.up
    }

    /// Why the worker is not up, once a probe or a request has shown why.
    pub(crate) fn down_for(&self) -> Option<&DownFor> {
        self.down_for.as_ref()
    }

    /// `peers` are the results of the other workers in use in the same pool.
    pub(crate) fn record(&mut self, outcome: Outcome, peers: &[History], now: Instant) {
        match outcome {
            Outcome::Probe(Ok(())) => self.probe_passed(peers, now),
            Outcome::Request(Ok(())) => self.ejection.served(now),
            Outcome::Probe(Err(fault)) | Outcome::Request(Err(fault))
                if fault.cause() == Cause::Refused =>
            {
                // Whatever answers next is a new process, with a clean record.
                self.ejection = Ejection::of_new_process(now);
                self.mark_down(DownFor::NoAnswer(fault));
            }
            // One lost connection may be the network's doing, so it is not worth the last worker.
            Outcome::Probe(Err(fault)) | Outcome::Request(Err(fault))
                if fault.cause() == Cause::Unreachable && !peers.is_empty() =>
            {
                self.mark_down(DownFor::NoAnswer(fault));
            }
            Outcome::Probe(Err(fault)) => self.probe_failed(fault),
            Outcome::Request(Err(fault)) => self.request_failed(&fault, peers, now),
        }
    }

    fn probe_passed(&mut self, peers: &[History], now: Instant) {
        self.failed_probes = 0;
        if self.up {
            return;
        }
        if peers.is_empty() {
            self.ejection.end(now);
        }
        match self.ejection.reason(now) {
            Some(why) if why.cause() != Cause::Busy => {
                self.mark_down(DownFor::Ejected(why.clone()))
            }
            _ => {
                // A lost connection takes a worker away for a moment, which pays for nothing.
                let was_brief = matches!(
                    &self.down_for,
                    Some(DownFor::NoAnswer(why)) if why.cause() == Cause::Unreachable
                );
                if !was_brief {
                    self.ejection.came_up(now);
                }
                self.up = true;
                self.has_been_up = true;
                self.down_for = None;
            }
        }
    }

    fn probe_failed(&mut self, fault: Fault) {
        if fault.cause().blames_worker() {
            self.failed_probes = self.failed_probes.saturating_add(1);
        }
        // Whatever keeps a worker from coming up is shown, even if it is the router's own doing.
        // A stall is found only after a long wait, so it needs no second look.
        if !self.up || self.failed_probes >= MAX_FAILED_PROBES || fault.cause() == Cause::Stalled {
            self.mark_down(DownFor::NoAnswer(fault));
        }
    }

    fn request_failed(&mut self, fault: &Fault, peers: &[History], now: Instant) {
        if !self.up || matches!(fault.cause(), Cause::Shortage | Cause::ClientError) {
            return;
        }
        self.ejection.failed(fault, peers, now);
        // A full engine is not broken. It stays up, and is only avoided while others can serve.
        if let Some(why) = self.ejection.reason(now).filter(|why| why.cause() != Cause::Busy) {
            self.mark_down(DownFor::Ejected(why.clone()));
        }
    }

    fn mark_down(&mut self, why: DownFor) {
        self.up = false;
        self.down_for = Some(why);
    }
}
