//! Who goes at once, who waits, and who is refused.

use std::sync::Arc;
use std::time::Duration;

use warmlane_core::Decision;
use warmlane_ledger::BookingId;
use warmlane_selector::{Filter, QueueOrder};

use super::decide::{Busy, Choice};
use super::{Hold, Place, Pool, available};
use crate::pace::after;
use crate::queue::Waiter;
use crate::{Ask, Bound, Refusal, Ticket};

/// Under shortest-first, a request yields to those that come within this many of its own prefills.
const AGEING: f64 = 4.0;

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
    /// The prefill that was booked.
    pub prefill_tokens: u32,
}

impl Pool {
    /// Selects and books a worker for `ask`, or queues it while all that it may use are busy.
    pub fn submit(&mut self, ask: &Ask, now: Duration) -> Result<Admission, Refusal> {
        // Whoever still waits after this cannot move, so a request that can overtakes nobody.
        self.advance(now);
        let bound = self.queue.bound_in_the_way(ask, &self.config.queue);
        let mut hold = self.new_hold(ask, now);
        match (self.decide(ask, now), bound) {
            (Some(choice), _) => {
                if bound.is_some() || !self.holds_arrival(ask, &choice.winner, &mut hold, now) {
                    return Ok(Admission::Placed(self.book(ask, choice, Duration::ZERO, now)));
                }
                self.eased = true;
            }
            (None, _) if !self.survey.any_eligible => return Err(ask.stranded()),
            (None, Some(bound)) => return Err(Refusal::Overloaded(bound)),
            (None, None) => {}
        }
        let (cached, tokens) = (self.survey.best_cached_tokens, ask.prompt.tokens());
        let prefill = self.pace.timing().prefill(cached.min(tokens).into(), tokens.into());
        let handicap = match self.habits.order {
            QueueOrder::ShortestFirst => after(Duration::ZERO, prefill * AGEING),
            _ => Duration::ZERO,
        };
        Ok(Admission::Queued(self.queue.push(ask, &self.config.queue, handicap, hold, now)))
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
        let prefill_done = self.unseen_prefills.first().map(|&(done, _)| done);
        [Some(timeout), prefill_done, self.review_at].into_iter().flatten().min()
    }

    /// Does all that is due at `now`.
    pub(super) fn advance(&mut self, now: Duration) {
        self.caches.expire(now);
        self.release_overdue_prefills(now);
        let review = self.review_at.take_if(|moment| *moment <= now).is_some();
        if (std::mem::take(&mut self.eased) || review) && !self.queue.is_empty() {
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
        let stranded =
            |filter: &Filter| !available(&self.places).any(|(_, place)| place.meets(filter));
        while let Some((ticket, waiter, _)) = self.queue.next(stranded, |_| true) {
            self.answers.push_back((ticket, Err(waiter.ask.stranded())));
            self.queue.remove(ticket);
        }
    }

    fn serve_queue(&mut self, now: Duration) {
        while let Some((ticket, waiter, mut hold)) = self.next_to_go(now) {
            let (ask, waited) = (Arc::clone(&waiter.ask), now.saturating_sub(waiter.since));
            let choice = self.decide(&ask, now);
            if choice.as_ref().is_some_and(|choice| self.holds(choice.winner.slot, &mut hold, now))
                && let Some(kept) = self.queue.hold_mut(ticket)
            {
                *kept = hold;
                continue;
            }
            let grant = choice.map(|choice| self.book(&ask, choice, waited, now));
            if let Some((waiter, Grant { decision, .. })) =
                self.queue.remove(ticket).zip(grant.as_ref())
            {
                self.queue.charge(&waiter, decision.prompt_tokens() - decision.chosen_tokens());
            }
            self.answers.push_back((ticket, grant.ok_or(ask.stranded())));
        }
        if self.habits.hold {
            let holds = self.queue.holds().filter_map(|hold| hold.next_after(now));
            self.review_at = holds.chain(self.next_ready(now).filter(|&ready| ready > now)).min();
        }
    }

    fn next_to_go(&self, now: Duration) -> Option<(Ticket, &Waiter, Hold)> {
        let open = available(&self.places).filter(|&(slot, place)| !self.is_busy(slot, place));
        let open: Vec<&Place> = open.map(|(_, place)| place).collect();
        if open.is_empty() {
            return None;
        }
        let one_is_ready = self.next_ready(now) == Some(now);
        self.queue.next(
            |filter| open.iter().any(|place| place.meets(filter)),
            |hold| hold.is_over(now) || (one_is_ready && hold.needs_review(&self.pace, now)),
        )
    }

    /// The best member that is not busy, if there is one.
    fn decide(&mut self, ask: &Ask, now: Duration) -> Option<Choice> {
        self.survey(ask, Busy::Excluded, now);
        let draw = self.rng.f64();
        self.choose(ask, draw)
    }
}
