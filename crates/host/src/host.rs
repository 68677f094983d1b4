//! The host, and its loop of attempts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use tokio::sync::Semaphore;
use warmlane_core::{PoolRole, Target};
use warmlane_fleet::{Monitor, Pools, Signal};
use warmlane_observe::{Decided, Observation, Observer, Outcome};
use warmlane_scheduler::{Ask, Refusal};

use crate::attempt::{Attempts, ask_for};
use crate::guard::Witnesses;
use crate::{Backend, FailureKind, Job, RequestGuard, Serve, ServeError, Served, SkipRule};

/// How many workers a request may find unreachable, beyond its retries.
const FREE_RETRIES: u32 = 8;
/// The most clean-ups of stranded KV blocks that run at once.
const MAX_CLEAN_UPS: usize = 1024;

/// Routes requests through schedulers to a [`Backend`].
pub struct Host<B> {
    pub(crate) backend: Arc<B>,
    pub(crate) witnesses: Witnesses,
    pub(crate) skip: Option<SkipRule>,
    pub(crate) clean_ups: Arc<Semaphore>,
    retries: u32,
    split_turn: AtomicBool,
}

impl<B: Backend> Host<B> {
    /// A host that retries twice, never skips remote prefill, and reports to nobody.
    pub fn new(backend: B) -> Self {
        Self {
            backend: Arc::new(backend),
            witnesses: Witnesses::default(),
            skip: None,
            clean_ups: Arc::new(Semaphore::new(MAX_CLEAN_UPS)),
            retries: 2,
            split_turn: AtomicBool::new(false),
        }
    }

    /// Reports decisions, timings and endings to `observer`.
    #[must_use]
    pub fn with_observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.witnesses.observer = observer;
        self
    }

    /// Reports how each worker fared to `monitor`.
    #[must_use]
    pub fn with_monitor(mut self, monitor: Arc<dyn Monitor>) -> Self {
        self.witnesses.monitor = monitor;
        self
    }

    /// Tries a failed request again up to `retries` times. With 0, nothing is tried again.
    #[must_use]
    pub fn with_retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// Lets a decode worker compute the prompt itself when `rule` holds.
    #[must_use]
    pub fn with_skip_rule(self, rule: Option<SkipRule>) -> Self {
        Self { skip: rule, ..self }
    }

    /// Whether `job` goes to the prefill and decode pools rather than to the aggregated one. Where a
    /// model has both, the one with more of the prompt cached wins, and they take turns on a tie.
    pub(crate) fn splits(&self, pools: &Pools, job: &Job<B::Request>, peek: bool) -> bool {
        if job.ask.pin.is_some() {
            return job.pinned_role != PoolRole::Aggregated;
        }
        if pools.get(PoolRole::Decode).is_none() {
            return false;
        }
        let cached = |role| Some(pools.get(role)?.query(&job.ask).ok()?.chosen_tokens());
        let Some(whole) = cached(PoolRole::Aggregated) else { return true };
        match cached(PoolRole::Decode).and(cached(PoolRole::Prefill)).filter(|_| job.splittable) {
            None => false,
            Some(split) if split != whole => split > whole,
            Some(_) => self.split_turn.fetch_xor(!peek, Ordering::Relaxed),
        }
    }

    async fn attempt_until_served(
        &self,
        attempts: &mut Attempts<'_, B>,
    ) -> Result<(B::Reply, Target), ServeError<B::Answer>> {
        let mut budget = Budget::new(self.retries);
        let mut last_failure = None;
        // An engine's own error may be the request's doing, which shows if the next gives one too.
        let mut suspects = Suspects { monitor: &*self.witnesses.monitor, accused: Vec::new() };
        loop {
            let (target, failure) = match attempts.next().await {
                Ok(served) => {
                    suspects.blame();
                    return Ok(served);
                }
                Err(ServeError::Failed { target, failure }) => (target, failure),
                Err(ServeError::Refused(Refusal::NoWorker)) if forgive(attempts.ask()) => continue,
                Err(refused @ ServeError::Refused(Refusal::Overloaded(_))) => return Err(refused),
                Err(refused) => return Err(last_failure.unwrap_or(refused)),
            };
            let why = failure.why.clone();
            match failure.kind {
                FailureKind::Invalid => return Err(ServeError::Failed { target, failure }),
                FailureKind::Busy => {}
                FailureKind::Faulted if failure.answer.is_some() => {
                    suspects.accused.push((target.clone(), why));
                }
                FailureKind::Faulted => {
                    suspects.monitor.failed(&target, Signal::RequestFailed(why))
                }
                FailureKind::Unreachable => {
                    suspects.monitor.failed(&target, Signal::Unreachable(why))
                }
            }
            let ask = attempts.ask();
            let (request_id, worker) = (ask.id.as_str(), target.worker());
            tracing::warn!(request_id, worker, why = failure.why, "attempt failed");
            if ask.pin.as_deref() == Some(worker) || !budget.spend(failure.kind) {
                return Err(ServeError::Failed { target, failure });
            }
            ask.avoid.push(worker.into());
            last_failure = Some(ServeError::Failed { target, failure });
            attempts.give_up_booking();
        }
    }
}

/// With nobody else left, a worker that failed this request earlier may be back by now.
fn forgive(ask: &mut Ask) -> bool {
    let earlier = ask.avoid.len().saturating_sub(1);
    ask.avoid.drain(..earlier);
    earlier > 0
}

/// The workers that answered one request with a server error. They are blamed if another served
/// it, or if it had only the one try.
struct Suspects<'a> {
    monitor: &'a dyn Monitor,
    accused: Vec<(Target, String)>,
}

impl Suspects<'_> {
    fn blame(&mut self) {
        for (target, why) in self.accused.drain(..) {
            self.monitor.failed(&target, Signal::RequestFailed(why));
        }
    }
}

impl Drop for Suspects<'_> {
    fn drop(&mut self) {
        if self.accused.len() == 1 {
            self.blame();
        }
    }
}

struct Budget {
    paid: u32,
    free: u32,
}

impl Budget {
    fn new(retries: u32) -> Self {
        Self { paid: retries, free: if retries == 0 { 0 } else { FREE_RETRIES } }
    }

    fn spend(&mut self, kind: FailureKind) -> bool {
        let is_free = kind == FailureKind::Unreachable && self.free > 0;
        let purse = if is_free { &mut self.free } else { &mut self.paid };
        purse.checked_sub(1).map(|left| *purse = left).is_some()
    }
}

#[async_trait]
impl<B: Backend> Serve for Host<B> {
    type Request = B::Request;
    type Reply = B::Reply;
    type Answer = B::Answer;

    async fn serve(
        &self,
        pools: &Pools,
        mut job: Job<B::Request>,
    ) -> Result<Served<B::Reply>, ServeError<B::Answer>> {
        let (witnesses, untokenized) = (self.witnesses.clone(), job.untokenized.take());
        let mut guard = RequestGuard::unbooked(witnesses, &job.ask, untokenized, job.received);
        let result =
            self.attempt_until_served(&mut Attempts::new(self, pools, job, &mut guard)).await;
        let error = match result {
            Ok((reply, target)) => return Ok(Served { reply, target, guard }),
            Err(error) => error,
        };
        guard.end(match &error {
            ServeError::Refused(refusal) => {
                self.witnesses.observer.observe(Observation::Rejected(reason(refusal)));
                Outcome::Rejected
            }
            ServeError::Failed { failure, .. } if failure.kind == FailureKind::Invalid => {
                Outcome::Invalid
            }
            ServeError::Failed { .. } => Outcome::Failed,
        });
        Err(error)
    }

    fn query(&self, pools: &Pools, job: &Job<B::Request>) -> Result<Decided, Refusal> {
        let role = if !self.splits(pools, job, true) {
            PoolRole::Aggregated
        } else if job.splittable && pools.has(PoolRole::Prefill) {
            PoolRole::Prefill
        } else {
            PoolRole::Decode
        };
        let mut ask = ask_for(role, job);
        ask.local_prefill = role == PoolRole::Decode;
        let decision = pools.get(role).ok_or(Refusal::NoWorker)?.query(&ask)?;
        let mut decided = Decided::new(Arc::new(decision));
        decided.query = true;
        self.witnesses.observer.observe(Observation::Decided(decided.clone()));
        Ok(decided)
    }
}

fn reason(refusal: &Refusal) -> &'static str {
    match refusal {
        Refusal::Overloaded(bound) => bound.as_str(),
        Refusal::PinnedUnavailable => "pinned_worker_unavailable",
        _ => "no_worker",
    }
}
