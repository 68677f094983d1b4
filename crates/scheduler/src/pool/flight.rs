//! A booking's life, from the decision to its end.

use std::time::Duration;

use warmlane_core::Slot;
use warmlane_ledger::{BookingId, Entry};

use super::decide::Choice;
use super::{Grant, Pool};
use crate::Ask;
use crate::caches::Claim;

/// How long `tokens` of prefill take on a worker whose speed is unknown.
pub(super) fn assumed_prefill_time(tokens: u64) -> Duration {
    Duration::from_micros(tokens.saturating_mul(100))
}

/// What the pool keeps of a booking beside the ledger's figures.
#[derive(Debug)]
pub(super) struct Flight {
    id: BookingId,
    claim: Claim,
    /// The engine is known to have got through the prompt.
    computed: bool,
    audited: bool,
    /// Its time in [`Pool::unseen_prefills`].
    assumed_done: Option<Duration>,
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
        if ask.pin.is_none() {
            self.cursor = Slot::new(slot.index() as u32 + 1);
        }
        let prefill = if self.is_load_only(ask) { 0 } else { self.policy.prefill_tokens(&winner) };
        let expected = ask.expected_output_tokens.filter(|_| self.config.track_output_blocks);
        let entry =
            Entry::new(slot, &view).prefill_tokens(prefill).expected_output_tokens(expected);
        let id = self.ledger.book(entry);

        let assumed_done = (!ask.streamed && prefill > 0).then(|| {
            now.saturating_add(assumed_prefill_time(self.ledger.load(slot).prefill_tokens))
        });
        if let Some(done) = assumed_done
            && let Some(place) = self.place_mut(slot)
        {
            place.unseen_prefills.push(id);
            self.unseen_prefills.insert((done, id));
        }

        let claim = self.caches.claim(slot, view, self.survey.sighting(layout));
        let confirmed_tokens = claim.confirmed_tokens();
        if self.flights.len() <= id.index() {
            self.flights.resize_with(id.index() + 1, || None);
        }
        self.flights[id.index()] =
            Some(Flight { id, claim, computed: false, audited: false, assumed_done });
        Grant { decision, booking: id, waited, confirmed_tokens }
    }

    /// A request's first token has come, so its prefill is done.
    pub fn first_token(&mut self, id: BookingId, _now: Duration) {
        if let Some(flight) = flight_mut(&mut self.flights, id) {
            flight.computed = true;
            self.release_prefill(id);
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
            self.free(id, now);
        }
    }

    /// Frees a request that failed or was cancelled.
    pub fn free(&mut self, id: BookingId, now: Duration) {
        self.release_prefill(id);
        let held = self.flights.get_mut(id.index());
        let Some(flight) = held.and_then(|held| held.take_if(|flight| flight.id == id)) else {
            return;
        };
        self.ledger.free(id);
        if self.place(flight.claim.slot).is_some() {
            self.caches.settle(flight.claim, flight.computed, now);
        }
    }

    /// Releases the unseen prefills whose prompts a member's events now show.
    pub(super) fn release_stored_prefills(&mut self, slot: Slot) {
        let stored = |id: &BookingId| {
            self.flights[id.index()].as_ref().is_some_and(|Flight { claim, .. }| {
                !claim.view.hashes().is_empty() && self.caches.confirms(slot, &claim.view)
            })
        };
        let unseen = self.place(slot).into_iter().flat_map(|place| &place.unseen_prefills);
        for id in unseen.copied().filter(stored).collect::<Vec<_>>() {
            self.release_prefill(id);
        }
    }

    /// Releases the unseen prefills whose time has passed.
    pub(super) fn release_overdue_prefills(&mut self, now: Duration) {
        while let Some(&(done, id)) = self.unseen_prefills.first()
            && done <= now
        {
            self.release_prefill(id);
        }
    }

    fn release_prefill(&mut self, id: BookingId) {
        let Some(flight) = flight_mut(&mut self.flights, id) else { return };
        if let Some(done) = flight.assumed_done.take() {
            self.unseen_prefills.remove(&(done, id));
            if let Some(place) = &mut self.places[flight.claim.slot.index()] {
                place.unseen_prefills.retain(|&other| other != id);
            }
        }
        self.ledger.release_prefill(id);
        self.eased = true;
    }
}

fn flight_mut(flights: &mut [Option<Flight>], id: BookingId) -> Option<&mut Flight> {
    flights.get_mut(id.index())?.as_mut().filter(|flight| flight.id == id)
}
