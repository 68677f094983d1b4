//! One peer's bookings, each held as a booking in this router's own pools.

use std::collections::BTreeMap;
use std::sync::Arc;

use warmlane_core::{Fidelity, View};
use warmlane_scheduler::Booking;

use super::ranks::Ranks;
use crate::format::{Brief, Item, Prompt};

const MAX_BOOKINGS: usize = 1 << 17;
/// Past this many, a booking is kept without its hashes.
const MAX_HASHES: usize = 1 << 25;
const MAX_WANTS: usize = 4096;

#[derive(Default)]
pub(super) struct Mirror {
    bookings: BTreeMap<u64, Foreign>,
    hashes: usize,
    wants: Vec<u64>,
}

struct Foreign {
    brief: Brief,
    /// Unknown while only a roll has told of it.
    prompt: Option<Prompt>,
    /// With the serial number of its rank. `None` while this router has no such rank.
    booking: Option<(u64, Booking)>,
}

impl Mirror {
    pub(super) fn apply(&mut self, item: Item, ranks: &Ranks) {
        match item {
            Item::Booked { brief, prompt } => self.learn(brief, Some(prompt), ranks),
            Item::Prefilled { id } => self.bookings.get_mut(&id).map_or((), Foreign::prefilled),
            Item::Released { id, finished } => self.release(id, finished),
            Item::Roll { first, last, bookings } if first <= last => {
                self.call_roll(first, last, &bookings, ranks);
            }
            _ => {}
        }
    }

    /// Moves bookings to the ranks that now bear their names.
    pub(super) fn reseat(&mut self, ranks: &Ranks) {
        for foreign in self.bookings.values_mut() {
            let current = ranks.get(foreign.brief.rank).map(|attached| attached.serial);
            if current != foreign.booking.as_ref().map(|(serial, _)| *serial) {
                foreign.seat(ranks);
            }
        }
    }

    /// Up to `most` of the bookings whose prompts are to be asked for.
    pub(super) fn take_wants(&mut self, most: usize) -> Vec<u64> {
        self.wants.drain(..most.min(self.wants.len())).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.bookings.len()
    }

    /// How many are on ranks that this router does not have.
    pub(super) fn unmatched(&self) -> usize {
        self.bookings.values().filter(|foreign| foreign.booking.is_none()).count()
    }

    fn learn(&mut self, brief: Brief, prompt: Option<Prompt>, ranks: &Ranks) {
        let is_new = !self.bookings.contains_key(&brief.id);
        if is_new && self.bookings.len() >= MAX_BOOKINGS {
            return;
        }
        let foreign =
            self.bookings.entry(brief.id).or_insert(Foreign { brief, prompt: None, booking: None });
        if brief.prefilled {
            foreign.prefilled();
        }
        let prompt = prompt.filter(|_| foreign.prompt.is_none() && self.hashes < MAX_HASHES);
        if prompt.is_some() || is_new {
            foreign.prompt = prompt;
            self.hashes += foreign.hashes();
            foreign.seat(ranks);
        }
    }

    fn release(&mut self, id: u64, finished: bool) {
        let Some(foreign) = self.bookings.remove(&id) else { return };
        self.hashes -= foreign.hashes();
        if let Some((_, booking)) = foreign.booking.filter(|_| finished) {
            booking.finish(None);
        }
    }

    fn call_roll(&mut self, first: u64, last: u64, present: &[Brief], ranks: &Ranks) {
        // Additions come first, so that no waiting request is let onto a rank that is still full.
        for &brief in present {
            self.learn(brief, None, ranks);
        }
        let mut absent = Vec::new();
        for (&id, foreign) in self.bookings.range(first..=last) {
            if present.binary_search_by_key(&id, |brief| brief.id).is_err() {
                absent.push(id);
            } else if foreign.prompt.is_none()
                && self.wants.len() < MAX_WANTS
                && self.hashes < MAX_HASHES
            {
                self.wants.push(id);
            }
        }
        absent.into_iter().for_each(|id| self.release(id, false));
    }
}

impl Foreign {
    fn hashes(&self) -> usize {
        self.prompt.as_ref().map_or(0, |prompt| prompt.hashes.0.len())
    }

    fn prefilled(&mut self) {
        self.brief.prefilled = true;
        if let Some((_, booking)) = &mut self.booking {
            booking.first_token();
        }
    }

    /// Books it on its rank, and only then lets go of any earlier booking.
    fn seat(&mut self, ranks: &Ranks) {
        let Brief { rank, prompt_tokens, prefill_tokens, streamed, prefilled, .. } = self.brief;
        let prefill_tokens = if prefilled { 0 } else { prefill_tokens };
        self.booking = ranks.get(rank).map(|attached| {
            let layout = attached.rank.layout();
            let fits = |prompt: &&Prompt| prompt.block_size == layout.block_size().get();
            let prompt = self.prompt.as_ref().filter(fits);
            let hashes = prompt.map_or_else(Arc::default, |prompt| prompt.hashes.0.clone());
            let of_text = prompt.is_some_and(|prompt| prompt.of_text);
            let fidelity = if of_text { Fidelity::Text } else { Fidelity::Prefix };
            let view = View::new(layout, prompt_tokens, hashes, fidelity);
            (attached.serial, attached.rank.book(view, prefill_tokens, streamed))
        });
        if prefilled {
            self.prefilled();
        }
    }
}
