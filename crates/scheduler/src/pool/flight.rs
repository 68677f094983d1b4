//! A booking's life, from the decision to its end.

use std::time::Duration;

use warmlane_core::{PoolRole, Slot, View};
use warmlane_ledger::{BookingId, Entry};

use warmlane_selector::Candidate;

use super::decide::Choice;
use super::{Grant, Pool};
use crate::Ask;
use crate::caches::Claim;
use crate::pace::after;
use crate::speed::Work;

/// The speed at which an unseen prefill is taken to go until speeds are known.
const ASSUMED_TOKENS_PER_SECOND: f64 = 10_000.0;

/// A member with less than this share of the recent requests is as good as unused.
const UNUSED_SHARE: f64 = 0.1;

/// What the pool keeps of a booking beside the ledger's figures.
#[derive(Debug)]
pub(super) struct Flight {
    id: BookingId,
    claim: Claim,
    /// The engine is known to have got through the prompt.
    computed: bool,
    audited: bool,
    /// Another router sent it, so its times are hearsay.
    elsewhere: bool,
    /// [`Pool::pace`] is waiting for the end of its prefill.
    paced: bool,
    /// Its time in [`Pool::unseen_prefills`].
    assumed_done: Option<Duration>,
}

impl Flight {
    fn new(id: BookingId, claim: Claim) -> Self {
        let (computed, audited, elsewhere, paced) = Default::default();
        Self { id, claim, computed, audited, elsewhere, paced, assumed_done: None }
    }
}

impl Pool {
    pub(super) fn book(
        &mut self,
        ask: &Ask,
        choice: Choice,
        waited: Duration,
        now: Duration,
    ) -> Grant {
        let Choice { decision, winner, layout, view } = choice;
        let slot = winner.slot;
        self.count_turn(ask, &winner);
        let prefill = if self.is_load_only(ask) { 0 } else { self.policy.prefill_tokens(&winner) };
        let expected = ask.expected_output_tokens.filter(|_| self.config.track_output_blocks);
        let entry =
            Entry::new(slot, &view).prefill_tokens(prefill).expected_output_tokens(expected);
        let id = self.ledger.book(entry);

        let claim = self.caches.claim(slot, view, self.survey.sighting(layout));
        let confirmed_tokens = claim.confirmed_tokens();
        let mut flight = Flight::new(id, claim);
        if !self.is_load_only(ask) {
            self.begin_prefill(&mut flight, prefill, winner.active_tokens, ask.streamed, now);
        }
        self.keep(flight);
        Grant { decision, booking: id, waited, confirmed_tokens, prefill_tokens: prefill }
    }

    /// Counts a request that another router has sent to a member, however busy that is. It takes no
    /// turn, and nothing is learned from its times. End it like any other booking.
    pub fn book_elsewhere(
        &mut self,
        slot: Slot,
        view: View,
        prefill_tokens: u32,
        streamed: bool,
        now: Duration,
    ) -> Option<BookingId> {
        let size = self.place(slot)?.member.block_size();
        let active_tokens = self.ledger.load(slot).blocks * f64::from(size);
        // Word of it can come long after its prefill, whose end no first token will report.
        let over = !streamed && !view.hashes().is_empty() && self.caches.confirms(slot, &view);
        let prefill = if over { 0 } else { prefill_tokens.min(view.tokens()) };
        let id = self.ledger.book(Entry::new(slot, &view).prefill_tokens(prefill));
        let mut flight = Flight::new(id, self.caches.claim_elsewhere(slot, view));
        flight.elsewhere = true;
        if prefill > 0 {
            self.begin_prefill(&mut flight, prefill, active_tokens, streamed, now);
        }
        self.keep(flight);
        Some(id)
    }

    fn begin_prefill(
        &mut self,
        flight: &mut Flight,
        tokens: u32,
        active_tokens: f64,
        streamed: bool,
        now: Duration,
    ) {
        let (id, slot, view) = (flight.id, flight.claim.slot, &flight.claim.view);
        let work = Work::new(tokens, view.tokens());
        let done = self.pace.sent((slot, id), work, active_tokens, streamed, now);
        flight.paced = true;
        if !streamed {
            let assumed = self.ledger.load(slot).prefill_tokens as f64 / ASSUMED_TOKENS_PER_SECOND;
            let done = if self.pace.is_known() { done } else { after(now, assumed) };
            flight.assumed_done = Some(done);
            self.unseen_prefills.insert((done, id));
            let announced = !self.caches.remembers(slot, view) && !self.caches.confirms(slot, view);
            if let Some(place) = self.place_mut(slot).filter(|_| announced) {
                place.unstreamed.push(id);
            }
        }
    }

    fn keep(&mut self, flight: Flight) {
        let index = flight.id.index();
        if self.flights.len() <= index {
            self.flights.resize_with(index + 1, || None);
        }
        self.flights[index] = Some(flight);
    }

    /// Counts a request towards the turns and shares of later decisions.
    fn count_turn(&mut self, ask: &Ask, winner: &Candidate) {
        if ask.pin.is_none() {
            self.cursor = Slot::new(winner.slot.index() as u32 + 1);
        }
        let members = self.lineup().available;
        self.spread.routed(winner.slot, winner.slowness, members);
        if let Some((fork, _)) = self.survey.fork {
            self.spread.branched(fork);
        }
        let other = Slot::new(self.rng.u32(..self.places.len() as u32));
        if self.spread.shares(members)(other) < UNUSED_SHARE {
            self.pace.fade(other);
        }
    }

    /// A request's first token has come, so its prefill is done.
    pub fn first_token(&mut self, id: BookingId, now: Duration) {
        if let Some(flight) = flight_mut(&mut self.flights, id) {
            flight.computed = true;
            // In a reply that is not streamed, the first token comes with the last.
            let seen = flight.assumed_done.is_none() || self.config.role == PoolRole::Prefill;
            self.end_prefill(id, seen, now);
        }
    }

    /// A request's output number `choice` now has `total_tokens` in all.
    pub fn output(&mut self, id: BookingId, choice: u32, total_tokens: u32) {
        if self.config.track_output_blocks {
            self.ledger.output(id, choice, total_tokens);
            // With decay, more output can be less load.
            self.eased |= self.config.queue.busy_kv_fraction.is_some();
        }
    }

    /// The engine says that it found `cached_tokens` of a request's prompt cached. If the index
    /// promised more, it is corrected. Only a request's first report counts.
    pub fn delivered(&mut self, id: BookingId, cached_tokens: u32, now: Duration) {
        let Some(flight) = flight_mut(&mut self.flights, id) else { return };
        flight.computed = true;
        let present = self.places[flight.claim.slot.index()].is_some();
        if !std::mem::replace(&mut flight.audited, true) && present {
            self.caches.audit(&flight.claim, cached_tokens, now);
        }
    }

    /// Frees a request that ended well.
    pub fn finish(&mut self, id: BookingId, _output_tokens: Option<u32>, now: Duration) {
        if let Some(flight) = flight_mut(&mut self.flights, id) {
            flight.computed = true;
            // A prefill worker's reply is its first token.
            self.end_prefill(id, self.config.role == PoolRole::Prefill, now);
            self.free(id, now);
        }
    }

    /// Frees a request that failed or was cancelled.
    pub fn free(&mut self, id: BookingId, now: Duration) {
        self.end_prefill(id, false, now);
        let held = self.flights.get_mut(id.index());
        let Some(flight) = held.and_then(|held| held.take_if(|flight| flight.id == id)) else {
            return;
        };
        self.ledger.free(id);
        if self.place(flight.claim.slot).is_some() {
            self.caches.settle(flight.claim, flight.computed, now);
        }
    }

    /// Ends the prefills without a first token whose prompts a member's events now show.
    pub(super) fn release_stored_prefills(&mut self, slot: Slot, now: Duration) {
        let stored = |id: &BookingId| {
            let flight = self.flights[id.index()].as_ref();
            flight.is_some_and(|flight| self.caches.confirms(slot, &flight.claim.view))
        };
        let unstreamed = self.place(slot).into_iter().flat_map(|place| &place.unstreamed);
        let done: Vec<_> = unstreamed.copied().filter(stored).collect();
        // A stream can keep its first token back, as while it parses a tool call.
        if let Some(id) = self.pace.late_prompt(slot, now).filter(stored) {
            self.pace.ended((slot, id), false, now);
            self.eased = true;
        }
        for id in done {
            self.end_prefill(id, true, now);
        }
    }

    /// Releases the prefills without a first token whose time has passed.
    pub(super) fn release_overdue_prefills(&mut self, now: Duration) {
        while let Some(&(done, id)) = self.unseen_prefills.first()
            && done <= now
        {
            self.unseen_prefills.pop_first();
            self.ledger.release_prefill(id);
            self.eased = true;
            // If its end may yet be seen, that will tell how slow the worker really is.
            let slot = flight_mut(&mut self.flights, id).map(|flight| flight.claim.slot);
            let watched = slot
                .and_then(|slot| self.place(slot))
                .is_some_and(|place| place.unstreamed.contains(&id));
            if !watched && self.config.role != PoolRole::Prefill {
                self.end_prefill(id, false, now);
            }
        }
    }

    /// Takes a prefill off the books. `seen` says whether it is known to have ended just now.
    fn end_prefill(&mut self, id: BookingId, seen: bool, now: Duration) {
        let Some(flight) = flight_mut(&mut self.flights, id) else { return };
        self.eased = true;
        if !std::mem::take(&mut flight.paced) {
            return;
        }
        let slot = flight.claim.slot;
        if let Some(done) = flight.assumed_done {
            self.unseen_prefills.remove(&(done, id));
            if let Some(place) = &mut self.places[slot.index()] {
                place.unstreamed.retain(|&other| other != id);
            }
        }
        self.ledger.release_prefill(id);
        self.pace.ended((slot, id), seen && !flight.elsewhere, now);
    }
}

fn flight_mut(flights: &mut [Option<Flight>], id: BookingId) -> Option<&mut Flight> {
    flights.get_mut(id.index())?.as_mut().filter(|flight| flight.id == id)
}
