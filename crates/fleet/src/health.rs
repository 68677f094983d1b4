//! A worker's health, from probes and from traffic.

use std::time::Duration;

use tokio::time::Instant;

/// Failures in a row, of probes or of requests, that take a worker out of use.
const STRIKES: u32 = 3;
/// How long a worker that fails requests stays out, though its probes pass. It fails fast and so
/// looks idle; let back at once, it would draw every first attempt.
const COOL_DOWN: Duration = Duration::from_secs(1);

/// Whether a worker gets new requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It has not answered yet.
    Starting,
    /// It gets requests.
    Healthy,
    /// It finishes what it has and gets nothing new.
    Draining,
    /// It has stopped answering.
    Down,
}

impl State {
    /// Its name in the admin API.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Draining => "draining",
            Self::Down => "down",
        }
    }
}

/// Something that bears on a worker's health. A client's mistake or departure never does.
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

#[derive(Debug, Default)]
pub(crate) struct Health {
    up: bool,
    has_been_up: bool,
    draining: bool,
    failed_probes: u32,
    failed_requests: u32,
    out_until: Option<Instant>,
    complaint: Option<String>,
}

impl Health {
    pub(crate) fn state(&self) -> State {
        match (self.draining, self.up, self.has_been_up) {
            (true, ..) => State::Draining,
            (_, true, _) => State::Healthy,
            (_, _, true) => State::Down,
            _ => State::Starting,
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.up
    }

    /// Why it is not up.
    pub(crate) fn complaint(&self) -> Option<&str> {
        self.complaint.as_deref()
    }

    pub(crate) fn drain(&mut self) {
        self.draining = true;
    }

    /// `replaceable` says that another worker can take its requests. Without one it stays in use
    /// while its probes pass, or a few requests that crash any engine would shut out all the rest.
    pub(crate) fn observe(&mut self, signal: Signal, replaceable: bool, now: Instant) {
        match signal {
            Signal::ProbePassed => {
                self.failed_probes = 0;
                if self.out_until.is_none_or(|until| now >= until || !replaceable) {
                    (self.up, self.has_been_up) = (true, true);
                    (self.out_until, self.complaint) = (None, None);
                }
            }
            Signal::ProbeFailed(why) => {
                self.failed_probes = self.failed_probes.saturating_add(1);
                if self.failed_probes >= STRIKES || !self.up {
                    self.fall(why);
                }
            }
            Signal::Unreachable(why) => {
                // Whatever answers next is a new process, with a clean record.
                (self.failed_requests, self.out_until) = (0, None);
                self.fall(why);
            }
            Signal::RequestFailed(why) if self.up => {
                self.failed_requests = self.failed_requests.saturating_add(1);
                if self.failed_requests >= STRIKES && replaceable {
                    self.out_until = Some(now + COOL_DOWN);
                    self.fall(format!("{} requests in a row failed: {why}", self.failed_requests));
                }
            }
            Signal::RequestFailed(_) => {}
            Signal::RequestServed => self.failed_requests = 0,
        }
    }

    fn fall(&mut self, why: String) {
        self.up = false;
        self.complaint = Some(why);
    }
}
