//! Whether a worker is alive: its health probes, and the watch on the replies that it owes.
//!
//! An engine that is paused or stuck passes `/health`. One that has hung, lost its machine, or
//! stopped all but its connections never closes them. One rule finds them all: an engine that owes
//! replies must show a sign of work now and then. Output and cache events are such signs, and an
//! engine that has given neither is asked for its `pulse`.

mod owed;
mod pulse;
mod watch;
mod watchdog;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use warmlane_fleet::{Cause, Facts, Fault, Signal};

use self::owed::Excuses;
pub(crate) use self::owed::Owed;
use self::pulse::Pulse;
use self::watch::{REVIEW_INTERVAL, Watch};
use crate::endpoint::Endpoint;
use crate::{DiscoveryError, TransportError};

/// vLLM says whether it sleeps between two steps. One that takes longer than this is not sleeping.
const SLEEP_QUESTION_TIMEOUT: Duration = Duration::from_secs(2);
/// SGLang fails `/health` at once while it drains, and only after 20 s when it is stuck.
const DRAINING_ANSWER_WITHIN: Duration = Duration::from_secs(5);

pub(crate) struct Liveness {
    timeout: Duration,
    /// The watches run in a task that must not keep the endpoint alive.
    endpoint: Weak<Endpoint>,
    start_watching: Once,
    /// One for each rank that has been sent a request, of which there are at most
    /// [`Facts::MAX_RANKS`].
    watches: Mutex<BTreeMap<u32, Arc<Watch>>>,
    known: Mutex<Known>,
}

/// What discovery, the last probe and the endpoint's owner have said.
#[derive(Default)]
struct Known {
    pulse: Pulse,
    has_events: bool,
    has_peers: bool,
    server: Server,
    lacks_sleep_route: bool,
}

/// How the engine's HTTP server took the last probe.
#[derive(Clone, Copy, Default)]
enum Server {
    #[default]
    Healthy,
    /// The server takes nothing new, in the way that it does while it finishes its requests.
    Draining,
    Failing,
}

impl Liveness {
    pub(crate) fn new(endpoint: Weak<Endpoint>, timeout: Duration) -> Self {
        let (watches, known) = Default::default();
        Self { timeout, endpoint, start_watching: Once::new(), watches, known }
    }

    pub(crate) fn adopt(&self, facts: &Facts) {
        let mut known = self.known.lock();
        known.pulse = Pulse::of(facts);
        known.has_events = facts.ranks.iter().all(|rank| rank.events.is_some());
        let is_rank = |dp_rank: &u32| facts.ranks.iter().any(|rank| rank.dp_rank == *dp_rank);
        self.watches
            .lock()
            .retain(|dp_rank, watch| is_rank(dp_rank) || Arc::strong_count(watch) > 1);
    }

    /// Nobody follows the engine's events any longer, so their absence means nothing.
    pub(crate) fn forget_events(&self) {
        self.known.lock().has_events = false;
    }

    fn watch(&self, dp_rank: u32) -> Arc<Watch> {
        let dp_rank = dp_rank.min(Facts::MAX_RANKS);
        let new = || Arc::new(Watch::new(dp_rank, self.timeout));
        self.watches.lock().entry(dp_rank).or_insert_with(new).clone()
    }

    fn watches(&self) -> Vec<Arc<Watch>> {
        self.watches.lock().values().cloned().collect()
    }

    /// How long a rank that owes these replies could give no sign while it works, if it owes any.
    fn excuse(&self, owed: &Excuses) -> Option<Duration> {
        let (longest, known) = (owed.longest()?, self.known.lock());
        let shows_work = known.has_events || known.pulse.shows_while_busy();
        Some(match known.server {
            Server::Healthy if shows_work => Duration::ZERO,
            // The engine may be full of other clients' requests. To give ours up would only fail them.
            Server::Healthy if !known.has_peers && !owed.any_has_begun() => Duration::MAX,
            Server::Healthy => longest,
            // The engine cannot be asked. But a stream that has begun would go on.
            Server::Draining if !owed.any_has_begun() => longest,
            Server::Draining | Server::Failing => Duration::ZERO,
        })
    }
}

impl Endpoint {
    /// Asks whether the worker is alive, and closes connections that have been idle too long.
    ///
    /// From the first call on, the worker is also watched: if one of its ranks owes replies and shows
    /// no sign of work for [`stall_timeout`](crate::EnginesConfig::stall_timeout), those requests are
    /// failed.
    ///
    /// # Errors
    /// If the worker does not answer, answers with a server error, refuses the router's key, sleeps,
    /// or has stalled on every rank.
    pub async fn check_health(&self) -> Result<(), Fault> {
        let liveness = &self.liveness;
        let start = || drop(tokio::spawn(watch::run(liveness.endpoint.clone())));
        liveness.start_watching.call_once(start);
        self.origin.sweep();
        let has_stalled = || self.stalled_ranks().len() >= self.dialect().ranks as usize;
        let stalled = || {
            let timeout = liveness.timeout;
            Fault::new(Cause::Stalled, format!("the engine has done no work for {timeout:?}"))
        };
        // SGLang's `/health` waits for a token, and would hold the news of a stall back.
        let overdue = async {
            sleep(REVIEW_INTERVAL).await;
            while !has_stalled() {
                sleep(REVIEW_INTERVAL).await;
            }
        };
        let result = tokio::select! {
            biased;
            result = self.ask_health() => result,
            () = overdue => Err(stalled()),
        };
        // `/health` needs no key, so it says nothing of one that has stopped working.
        if self.locked_out.load(Ordering::Relaxed)
            && let Err(error @ DiscoveryError::Unauthorized(_)) = self.list_models().await
        {
            return Err(error.into());
        }
        result?;
        if self.is_asleep().await {
            return Err(Fault::new(Cause::Stalled, "the engine says that it is asleep or paused"));
        }
        if has_stalled() { Err(stalled()) } else { Ok(()) }
    }

    /// [`check_health`](Self::check_health), as a [`Signal`].
    pub async fn probe(&self) -> Signal {
        match self.check_health().await {
            Ok(()) => Signal::ProbePassed,
            Err(fault) if matches!(fault.cause(), Cause::Refused | Cause::Unreachable) => {
                Signal::Unreachable(fault.to_string())
            }
            Err(fault) => Signal::ProbeFailed(fault.to_string()),
        }
    }

    /// The data-parallel ranks whose requests have been given up, and that have not worked since.
    pub fn stalled_ranks(&self) -> Vec<u32> {
        let watches = self.liveness.watches.lock();
        watches.values().filter(|watch| watch.stall.lasts()).map(|watch| watch.dp_rank).collect()
    }

    /// Records a sign that a rank works. Call this when it has published a stored block: in a long
    /// prefill it may give no other sign.
    pub fn note_work(&self, dp_rank: u32) {
        self.liveness.watch(dp_rank).note_work();
    }

    /// Records whether other workers could take this one's requests. Without any, requests that may be
    /// merely queued in the engine are left there.
    pub fn set_has_peers(&self, has_peers: bool) {
        self.liveness.known.lock().has_peers = has_peers;
    }

    async fn ask_health(&self) -> Result<(), Fault> {
        let began = Instant::now();
        let mut answer = self.ask("/health", None).await;
        // A dying engine cuts probes off, and its successor may be there before the next one. Only a
        // refusal shows that the process has gone, so that its failures are not held against that one.
        if answer.as_ref().is_err_and(TransportError::is_cut_off)
            && let Some(refusal) = self.origin.refusal().await
        {
            answer = Err(refusal);
        }
        let result = match answer {
            // A server without this route has still shown that it is there.
            Ok((status, _)) if !status.is_server_error() => Ok(()),
            Ok((status, _)) => {
                Err(Fault::new(Cause::ServerError, format!("/health answered {status}")))
            }
            Err(error) if !error.cause().was_sent() => Err(error.into()),
            Err(error) => Err(Fault::new(error.cause(), format!("/health failed: {error}"))),
        };
        let mut known = self.liveness.known.lock();
        let is_sglang = matches!(known.pulse, Pulse::HealthGenerate);
        known.server = match result.as_ref().map_err(Fault::cause) {
            Ok(()) => Server::Healthy,
            Err(Cause::Shortage) => return result,
            Err(Cause::ServerError) if is_sglang && began.elapsed() < DRAINING_ANSWER_WITHIN => {
                Server::Draining
            }
            // vLLM and SGLang close their listener last. Other servers may close it first.
            Err(Cause::Refused) if !known.pulse.shows_while_busy() => Server::Draining,
            Err(_) => Server::Failing,
        };
        // Whatever answers after a failure may have been started with other flags.
        known.lacks_sleep_route &= result.is_ok();
        result
    }

    /// vLLM has this route exactly when it has those that put it to sleep and pause it.
    async fn is_asleep(&self) -> bool {
        #[derive(Deserialize)]
        struct Sleep {
            is_sleeping: bool,
        }

        if self.liveness.known.lock().lacks_sleep_route {
            return false;
        }
        let asked = self.ask_within("/is_sleeping", None, None, SLEEP_QUESTION_TIMEOUT).await;
        let Ok((status, body)) = asked else { return false };
        let answer = serde_json::from_slice::<Sleep>(&body).ok();
        self.liveness.known.lock().lacks_sleep_route =
            answer.is_none() && !status.is_server_error();
        answer.is_some_and(|answer| answer.is_sleeping)
    }
}
