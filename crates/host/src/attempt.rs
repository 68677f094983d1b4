//! One attempt at a request: on one worker, or on a prefill and a decode worker.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use warmlane_core::{Decision, PoolRole, Target};
use warmlane_fleet::{Attempt, Pools};
use warmlane_observe::{CachedTokens, Decided, Observation, Pin, Wait};
use warmlane_scheduler::{Ask, Placement, Refusal, Schedule};

use crate::backend::{Backend, FailureKind, Handshake};
use crate::guard::{Booked, RequestGuard};
use crate::handoff::{Handoff, PrefillLeg};
use crate::order::Order;
use crate::sender::Sender;
use crate::serve::{Job, ServeError};

type Outcome<T, B> = Result<T, ServeError<<B as Backend>::Answer>>;

/// What lasts from one attempt at a request to the next.
pub(crate) struct Attempts<'a, B: Backend> {
    sender: &'a Sender<B>,
    pools: Cow<'a, Pools>,
    job: Job<B::Request>,
    guard: &'a mut RequestGuard,
    /// Blocks that a prefill worker holds and that no decode worker has been told of yet.
    handoff: Option<Handoff<B>>,
    retrying: bool,
    /// Routing time counts from the request's arrival, but only for its first decision.
    routing_since: Option<Instant>,
}

impl<'a, B: Backend> Attempts<'a, B> {
    pub(crate) fn new(
        sender: &'a Sender<B>,
        pools: &'a Pools,
        job: Job<B::Request>,
        guard: &'a mut RequestGuard,
    ) -> Self {
        let (pools, routing_since) = (Cow::Borrowed(pools), job.received.checked_add(job.waited));
        Self { sender, pools, job, guard, handoff: None, retrying: false, routing_since }
    }

    pub(crate) fn ask(&mut self) -> &mut Ask {
        &mut self.job.ask
    }

    pub(crate) fn serial(&self) -> u64 {
        self.job.serial
    }

    pub(crate) fn observe(&self, observation: Observation) {
        self.guard.observe(observation);
    }

    /// Goes on in the model's present pools, and says whether those are new to this request.
    pub(crate) fn follow_fleet(&mut self) -> bool {
        let Some(successor) = self.pools.successor() else { return false };
        self.pools = Cow::Owned(successor);
        true
    }

    pub(crate) fn give_up_booking(&mut self) {
        self.guard.release();
        self.retrying = true;
        self.job.ask.was_admitted = true;
    }

    pub(crate) async fn next(&mut self) -> Outcome<(B::Reply, Target), B> {
        let split = self.sender.splits(&self.pools, &self.job);
        let role = if split { PoolRole::Decode } else { PoolRole::Aggregated };
        let decision = self.book_for_reply(role).await?;
        if std::mem::take(&mut self.retrying) {
            self.observe(Observation::Retried);
        }
        let (reply, remote_prefill) = if split {
            // Unboxed, this would enlarge every request's future.
            Box::pin(self.split(&decision)).await?
        } else {
            (self.send(decision.winner(), None).await?, None)
        };
        self.guard.answered(remote_prefill);
        Ok((reply, decision.winner().clone()))
    }

    /// Books all that one attempt would, and sends nothing. The guard holds the booking of the worker
    /// that is to reply. This gives that decision, and the prefill worker's booking if there is one.
    pub(crate) async fn reserve(&mut self) -> Result<(Arc<Decision>, Option<Booked>), Refusal> {
        if !self.sender.splits(&self.pools, &self.job) {
            return Ok((self.book_for_reply(PoolRole::Aggregated).await?, None));
        }
        loop {
            let decision = self.book_for_reply(PoolRole::Decode).await?;
            let prefill = self.book_prefill(&decision).await?;
            // The wait for a prefill worker can be long, and whoever sends has no second attempt.
            if prefill.is_none() || self.job.is_pinned() || self.still_decodes(decision.winner()) {
                return Ok((decision, prefill));
            }
            self.job.ask.avoid.push(decision.winner().worker().into());
            self.guard.release();
        }
    }

    fn still_decodes(&self, target: &Target) -> bool {
        let mut ask = self.job.ask_for(PoolRole::Decode);
        ask.pin = Some(target.worker().into());
        self.pools.get(PoolRole::Decode).is_some_and(|pool| pool.query(&ask).is_ok())
    }

    /// Books the worker that is to reply, and has the guard hold that booking.
    async fn book_for_reply(&mut self, role: PoolRole) -> Result<Arc<Decision>, Refusal> {
        let mut ask = self.job.ask_for(role);
        ask.local_prefill =
            role == PoolRole::Decode && self.handoff.is_none() && !self.wants_prefill_pool();
        let booked = self.book(role, &ask).await?;
        let decision = booked.decision.clone();
        self.guard.hold(booked);
        Ok(decision)
    }

    fn pinned_to_prefill(&self) -> bool {
        self.job.is_pinned() && self.job.pinned_role == PoolRole::Prefill
    }

    fn wants_prefill_pool(&self) -> bool {
        self.job.splittable && (self.pools.has(PoolRole::Prefill) || self.pinned_to_prefill())
    }

    async fn book(&mut self, role: PoolRole, ask: &Ask) -> Result<Booked, Refusal> {
        let since = self.routing_since.take().unwrap_or_else(Instant::now);
        let pool = self.pools.get(role).ok_or(Refusal::NoWorker)?;
        self.observe(Observation::Waiting(Wait::Pool(role)));
        let (placement, avoided) = self.schedule(pool, ask).await?;
        // The client's longest wait is for all attempts and pools together.
        if let Some(left) = &mut self.job.ask.deadline {
            *left = left.saturating_sub(placement.waited);
        }
        Ok(record(placement, since, pin_of(ask), avoided, self.guard))
    }

    /// Books a worker that is not under suspicion, or else one that is under less, or else any.
    /// The request waits for the better workers, but is not refused while a worse one has room.
    /// This also gives the number of workers that were left out for their failures.
    async fn schedule(&self, pool: &dyn Schedule, ask: &Ask) -> Result<(Placement, u32), Refusal> {
        let cautions: &[Attempt] = if ask.pin.is_some() || ask.home.is_some() {
            &[]
        } else if ask.avoid.is_empty() {
            &[Attempt::First]
        } else {
            &[Attempt::Retry, Attempt::First]
        };
        let mut ask = Cow::Borrowed(ask);
        let mut waited = Duration::ZERO;
        let mut overloaded = None;
        for &attempt in cautions {
            let suspects = self.sender.reporters.monitor.workers_to_avoid(attempt);
            if suspects.is_empty() {
                break;
            }
            let mut cautious = Ask::clone(&ask);
            cautious.avoid.extend(suspects);
            let began = Instant::now();
            match pool.schedule(&cautious).await {
                Err(Refusal::NoWorker) => {}
                Err(refusal @ Refusal::Overloaded(_)) => {
                    waited += began.elapsed();
                    ask.to_mut().deadline = Some(Duration::ZERO);
                    overloaded.get_or_insert(refusal);
                }
                placed => return finish(placed, &cautious, waited, overloaded),
            }
        }
        finish(pool.schedule(&ask).await, &ask, waited, overloaded)
    }

    async fn send(&self, target: &Target, ticket: Option<&B::Ticket>) -> Outcome<B::Reply, B> {
        let sent = self.sender.backend.send(&self.job.request, target, ticket).await;
        sent.map_err(|failure| ServeError::Failed { target: target.clone(), failure })
    }

    async fn split(&mut self, decode: &Decision) -> Outcome<(B::Reply, Option<CachedTokens>), B> {
        let target = decode.winner();
        let (mut reply, cached) = match self.handoff.take() {
            Some(handoff) => self.collect(target, handoff).await?,
            None => match self.book_prefill(decode).await? {
                Some(prefill) => self.both_legs(prefill, target).await?,
                None => return Ok((self.send(target, None).await?, None)),
            },
        };
        // Some engines report no cached tokens at all on a miss.
        self.sender.backend.credit_prefill(&mut reply, cached.delivered.unwrap_or(0));
        Ok((reply, Some(cached)))
    }

    /// The prefill worker's booking, or `None` if the decode worker is to serve alone.
    async fn book_prefill(&mut self, decode: &Decision) -> Result<Option<Booked>, Refusal> {
        let may_go_alone =
            self.sender.backend.serves_alone(decode.winner()) && !self.pinned_to_prefill();
        let skip = if may_go_alone { self.sender.skip } else { None };
        let booked = match Order::after(decode, self.wants_prefill_pool(), skip) {
            Order::DecodeAlone => Err(Refusal::NoWorker),
            Order::RemotePrefill => {
                self.book(PoolRole::Prefill, &self.job.ask_for(PoolRole::Prefill)).await
            }
        };
        match booked {
            Ok(booked) => Ok(Some(booked)),
            Err(Refusal::NoWorker) if may_go_alone => Ok(None),
            Err(refusal) => {
                self.guard.release();
                Err(refusal)
            }
        }
    }

    async fn both_legs(
        &mut self,
        prefill: Booked,
        decode: &Target,
    ) -> Outcome<(B::Reply, CachedTokens), B> {
        let handshake = self.sender.backend.handshake(prefill.decision.winner());
        let leg = PrefillLeg::new(self.sender, &self.pools, &self.job);
        match handshake {
            Handshake::Sequential => {
                let handoff = leg.run_detached(prefill).await?;
                self.collect(decode, handoff).await
            }
            Handshake::Concurrent(ticket) => {
                // Each engine waits minutes for the other, so the first failure drops its peer.
                let prefilled = leg.run(prefill, Some(&ticket));
                let (handoff, reply) =
                    tokio::try_join!(prefilled, self.send(decode, Some(&ticket)))?;
                Ok((reply, handoff.collected()))
            }
        }
    }

    /// Sends the request to `decode`, which fetches the prefilled blocks. If that worker never took
    /// the request, the blocks are kept for the next attempt.
    async fn collect(
        &mut self,
        decode: &Target,
        mut handoff: Handoff<B>,
    ) -> Outcome<(B::Reply, CachedTokens), B> {
        let error = match self.send(decode, handoff.ticket()).await {
            Ok(reply) => return Ok((reply, handoff.collected())),
            Err(error) => error,
        };
        if let ServeError::Failed { failure, .. } = &error {
            if failure.kind != FailureKind::Invalid {
                handoff.avoid(decode);
            }
            if matches!(failure.kind, FailureKind::Unreachable | FailureKind::Busy) {
                self.handoff = Some(handoff);
            }
        }
        Err(error)
    }
}

/// Reports a placement that was asked for at `since`, as a step of `guard`'s request.
pub(crate) fn record(
    placement: Placement,
    since: Instant,
    pin: Option<Pin>,
    avoided: u32,
    guard: &RequestGuard,
) -> Booked {
    guard.monitor().attempting(placement.decision.winner());
    let decision = Arc::new(placement.decision);
    let mut decided = Decided::new(decision.clone());
    decided.queued = placement.waited;
    decided.routing = since.elapsed().saturating_sub(placement.waited);
    decided.serial = Some(guard.serial());
    decided.pin = pin;
    decided.avoided = avoided;
    guard.observe(Observation::Decided(decided));
    Booked { booking: placement.booking, decision }
}

/// Why `ask` can go to one worker only, if that is so.
pub(crate) fn pin_of(ask: &Ask) -> Option<Pin> {
    if ask.already_sent {
        Some(Pin::Gateway)
    } else if ask.home.is_some() {
        Some(Pin::StoredResponse)
    } else {
        ask.pin.as_ref().map(|_| Pin::Header)
    }
}

/// Adds to a pool's last `answer` the time that the request had `waited` for better workers, and the
/// number of workers that `ask` avoids. A refusal gives way to the `first_refusal`, which names the
/// bound that was reached.
fn finish(
    answer: Result<Placement, Refusal>,
    ask: &Ask,
    waited: Duration,
    first_refusal: Option<Refusal>,
) -> Result<(Placement, u32), Refusal> {
    let mut placement = answer.map_err(|last| first_refusal.unwrap_or(last))?;
    placement.waited += waited;
    // A worker may be listed twice, and the suspects come from every pool of the fleet.
    let avoided = placement.decision.members_among(&ask.avoid);
    Ok((placement, avoided))
}
