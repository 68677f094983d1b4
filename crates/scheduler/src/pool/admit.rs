//! Who goes at once, who waits, and who is refused.

use std::time::Duration;

use warmlane_core::Decision;
use warmlane_ledger::BookingId;
use warmlane_selector::{Filter, QueueOrder};

use super::decide::{Busy, is_busy};
use super::flight::assumed_prefill_time;
use super::{Place, Pool, available};
use crate::{Ask, Bound, Refusal, Ticket};

/// Under shortest-first, a request yields to those that come within this many of its own prefills.
const AGEING: u32 = 4;

/// What became of a request that was not refused.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "the large variant is the usual one")]
pub enum Admission {
    /// It is booked.
    Placed(Grant),
    /// It waits. [`Pool::poll`] will give its answer under this ticket.
    Queued(Ticket),
}

/// A booked request. End it with [`Pool::finish`] or [`Pool::free`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Grant {
    /// Where it goes, and why.
    pub decision: Decision,
    /// Names it in later calls.
    pub booking: BookingId,
    /// Its time in the queue.
    pub waited: Duration,
    /// The cached tokens that the winner's events have confirmed.
    pub confirmed_tokens: u32,
}

impl Pool {
    /// Selects and books a worker for `ask`, or queues it while all that it may use are busy.
    pub fn submit(&mut self, ask: &Ask, now: Duration) -> Result<Admission, Refusal> {
        // Whoever still waits after this cannot move, so a request that can overtakes nobody.
        self.advance(now);
        if let Some(grant) = self.place_now(ask, now, now) {
            return Ok(Admission::Placed(grant));
        }
        if !self.survey.any_eligible {
            return Err(ask.stranded());
        }
        if let Some(bound) = self.queue.bound_in_the_way(ask, &self.config.queue) {
            return Err(Refusal::Overloaded(bound));
        }
        let uncached = ask.prompt.tokens().saturating_sub(self.survey.best_cached_tokens);
        let handicap = match self.habits.order {
            QueueOrder::ShortestFirst => assumed_prefill_time(uncached.into()) * AGEING,
            _ => Duration::ZERO,
        };
        Ok(Admission::Queued(self.queue.push(ask, &self.config.queue, handicap, now)))
    }

    /// Withdraws a request that [`poll`](Self::poll) has not answered yet.
    pub fn cancel(&mut self, ticket: Ticket, now: Duration) {
        if self.queue.remove(ticket).is_none()
            && let Some(place) = self.answers.iter().position(|(answered, _)| *answered == ticket)
            && let Some((_, Ok(grant))) = self.answers.remove(place)
        {
            self.free(grant.booking, now);
        }
    }

    /// Lets time pass, and gives the next answer to a request that waited.
    pub fn poll(&mut self, now: Duration) -> Option<(Ticket, Result<Grant, Refusal>)> {
        self.advance(now);
        self.answers.pop_front()
    }

    /// When time alone may next answer a waiting request. `None` while nobody waits.
    pub fn next_deadline(&self) -> Option<Duration> {
        let (timeout, _) = self.queue.earliest_deadline()?;
        Some(self.unseen_prefills.first().map_or(timeout, |&(done, _)| done.min(timeout)))
    }

    /// Does all that is due at `now`.
    pub(super) fn advance(&mut self, now: Duration) {
        self.caches.expire(now);
        self.release_overdue_prefills(now);
        if std::mem::take(&mut self.eased) && !self.queue.is_empty() {
            self.serve_queue(now);
        }
        while let Some((deadline, ticket)) = self.queue.earliest_deadline()
            && deadline <= now
        {
            self.queue.remove(ticket);
            self.answers.push_back((ticket, Err(Refusal::Overloaded(Bound::Wait))));
        }
    }

    /// Refuses the waiting requests that have no eligible member left.
    pub(super) fn refuse_stranded(&mut self) {
        while let Some(ticket) = self
            .queue
            .next(|filter| !available(&self.places).any(|(_, place)| admits(filter, place)))
            && let Some(waiter) = self.queue.remove(ticket)
        {
            self.answers.push_back((ticket, Err(waiter.ask.stranded())));
        }
    }

    fn serve_queue(&mut self, now: Duration) {
        while let Some(ticket) = self.next_to_go()
            && let Some(waiter) = self.queue.remove(ticket)
        {
            let grant = self.place_now(&waiter.ask, waiter.since, now);
            if let Some(Grant { decision, .. }) = &grant {
                self.queue.charge(&waiter, decision.prompt_tokens() - decision.chosen_tokens());
            }
            self.answers.push_back((ticket, grant.ok_or(waiter.ask.stranded())));
        }
    }

    fn next_to_go(&self) -> Option<Ticket> {
        let open: Vec<&Place> = available(&self.places)
            .filter(|&(slot, place)| {
                !is_busy(&self.config.queue, &place.member, self.ledger.load(slot))
            })
            .map(|(_, place)| place)
            .collect();
        if open.is_empty() {
            return None;
        }
        self.queue.next(|filter| open.iter().any(|place| admits(filter, place)))
    }

    /// Books the best member that is not busy, if there is one.
    fn place_now(&mut self, ask: &Ask, since: Duration, now: Duration) -> Option<Grant> {
        self.survey(ask, Busy::Excluded);
        let draw = self.rng.f64();
        let choice = self.choose(ask, draw)?;
        Some(self.book(ask, choice, now.saturating_sub(since), now))
    }
}

fn admits(filter: &Filter, place: &Place) -> bool {
    filter.admits(place.member.target.worker())
}
