//! A worker's health, from probes and from traffic.
//!
//! ```text
//!             probe passes               never reached, or three probes or requests fail
//!  Starting ───────────────► Healthy ───────────────────────────────────────────────────► Down
//!                               ▲                  probe passes, after any ejection        │
//!                               └──────────────────────────────────────────────────────────┘
//! ```
//!
//! Two switches lie over that: the operator's drain, and the readiness that the worker's source
//! reports. Each keeps new requests away while probes and events go on, so either can be undone
//! without losing the index.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Cause, Fault};

/// Failures in a row, of probes or of requests, that take a worker out of use. One or two can be
/// chance on a busy engine.
const MAX_FAILURES: u32 = 3;
/// How long a worker that fails requests stays out, though its probes pass. Such a worker fails
/// fast and so looks idle; if it were let back at once, it would draw every first attempt.
const EJECTION_TIME: Duration = Duration::from_secs(1);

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
    /// The worker has stopped answering.
    Down,
    /// The source that lists the worker, such as an orchestrator, says that it is not ready.
    NotReady,
}

impl State {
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

/// Whether another healthy worker of the same pool could take a worker's requests. The last one
/// stays in use while its probes pass, or a few requests that crash any engine would shut out all
/// the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peers {
    Some,
    None,
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    pub(crate) draining: bool,
    pub(crate) not_ready: bool,
    up: bool,
    has_been_up: bool,
    failed_probes: u32,
    failed_requests: u32,
    ejected_until: Option<Instant>,
    last_fault: Option<Fault>,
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
    pub(crate) fn fault(&self) -> Option<&Fault> {
        self.last_fault.as_ref()
    }

    pub(crate) fn record(&mut self, outcome: Outcome, peers: Peers, now: Instant) {
        match outcome {
            Outcome::Probe(Ok(())) => self.probe_passed(peers, now),
            Outcome::Request(Ok(())) => self.failed_requests = 0,
            // Whatever keeps a worker from coming up is shown, even if it is the router's own doing.
            Outcome::Probe(Err(fault)) if !self.up && fault.cause() != Cause::Refused => {
                self.mark_down(fault);
            }
            Outcome::Probe(Err(fault)) | Outcome::Request(Err(fault))
                if !fault.cause().blames_worker() => {}
            Outcome::Probe(Err(fault)) | Outcome::Request(Err(fault))
                if !fault.cause().was_sent() =>
            {
                self.not_reached(fault);
            }
            Outcome::Probe(Err(fault)) => self.probe_failed(fault),
            Outcome::Request(Err(fault)) => self.request_failed(&fault, peers, now),
        }
    }

    fn probe_passed(&mut self, peers: Peers, now: Instant) {
        self.failed_probes = 0;
        let is_ejected = self.ejected_until.is_some_and(|until| now < until);
        if !is_ejected || peers == Peers::None {
            self.up = true;
            self.has_been_up = true;
            self.ejected_until = None;
            self.last_fault = None;
        }
    }

    fn not_reached(&mut self, fault: Fault) {
        if fault.cause() == Cause::Refused {
            // Whatever answers next is a new process, with a clean record.
            self.failed_requests = 0;
            self.ejected_until = None;
        }
        self.mark_down(fault);
    }

    fn probe_failed(&mut self, fault: Fault) {
        self.failed_probes = self.failed_probes.saturating_add(1);
        if self.failed_probes >= MAX_FAILURES {
            self.mark_down(fault);
        }
    }

    fn request_failed(&mut self, fault: &Fault, peers: Peers, now: Instant) {
        if !self.up {
            return;
        }
        self.failed_requests = self.failed_requests.saturating_add(1);
        if self.failed_requests >= MAX_FAILURES && peers == Peers::Some {
            self.ejected_until = Some(now + EJECTION_TIME);
            let message = format!("{} requests in a row failed: {fault}", self.failed_requests);
            self.mark_down(Fault::new(fault.cause(), message));
        }
    }

    fn mark_down(&mut self, fault: Fault) {
        self.up = false;
        self.last_fault = Some(fault);
    }
}
