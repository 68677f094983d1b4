//! One peer's bookings, each held as a booking in this router's own pools.

use std::collections::BTreeMap;
use std::iter::Peekable;

use warmlane_scheduler::Booking;

use super::prompt::SharedPrompt;
use super::ranks::Ranks;
use crate::format::{Brief, Item};

const MAX_BOOKINGS: usize = 1 << 17;
/// Past this many, a booking is kept without its hashes.
const MAX_HASHES: usize = 1 << 25;
const MAX_WANTS: usize = 4096;

#[derive(Default)]
pub(super) struct Mirror {
    bookings: BTreeMap<u64, RemoteBooking>,
    hashes: usize,
    wants: Vec<u64>,
}

struct RemoteBooking {
    brief: Brief,
    /// Unknown while only a roll has told of it.
    prompt: Option<SharedPrompt>,
    /// With the serial number of its rank. `None` while this router has no such rank.
    booking: Option<(u64, Booking)>,
}

impl Mirror {
    /// Applies `item`, and takes from `following` the next item of its message if that belongs to
    /// it.
    pub(super) fn apply(
        &mut self,
        item: Item,
        following: &mut Peekable<impl Iterator<Item = Item>>,
        ranks: &Ranks,
    ) {
        match item {
            Item::Booked { brief, prompt } => {
                let prompt = SharedPrompt::read(brief.id, prompt, following);
                self.learn(brief, Some(prompt), ranks);
            }
            Item::Prefilled { id } => {
                if let Some(remote) = self.bookings.get_mut(&id) {
                    remote.prefilled();
                }
            }
            Item::Released { id, finished } => {
                if let Some(booking) = self.remove(id)
                    && finished
                {
                    booking.finish(None);
                }
            }
            Item::Roll { first, last, bookings } if first <= last => {
                self.apply_roll(first, last, &bookings, ranks);
            }
            _ => {}
        }
    }

    /// Moves bookings to the ranks that now bear their names.
    pub(super) fn rebook(&mut self, ranks: &Ranks) {
        for remote in self.bookings.values_mut() {
            let current = ranks.get(remote.brief.rank).map(|attached| attached.serial);
            if current != remote.booking.as_ref().map(|(serial, _)| *serial) {
                remote.book(ranks);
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
        self.bookings.values().filter(|remote| remote.booking.is_none()).count()
    }

    fn learn(&mut self, brief: Brief, prompt: Option<SharedPrompt>, ranks: &Ranks) {
        let is_new = !self.bookings.contains_key(&brief.id);
        if is_new && self.bookings.len() >= MAX_BOOKINGS {
            return;
        }
        let remote = self.bookings.entry(brief.id).or_insert(RemoteBooking {
            brief,
            prompt: None,
            booking: None,
        });
        if brief.prefilled {
            remote.prefilled();
        }
        let learns_prompt = prompt.is_some() && remote.prompt.is_none() && self.hashes < MAX_HASHES;
        if learns_prompt {
            remote.prompt = prompt;
            self.hashes += remote.hashes();
        }
        if learns_prompt || is_new {
            remote.book(ranks);
        }
    }

    /// Forgets a booking, and gives its load in the pool, which is freed when dropped.
    fn remove(&mut self, id: u64) -> Option<Booking> {
        let remote = self.bookings.remove(&id)?;
        self.hashes -= remote.hashes();
        remote.booking.map(|(_, booking)| booking)
    }

    fn apply_roll(&mut self, first: u64, last: u64, present: &[Brief], ranks: &Ranks) {
        // Additions come first, so that no waiting request is let onto a rank that is still full.
        for &brief in present {
            self.learn(brief, None, ranks);
        }
        let mut absent = Vec::new();
        for (&id, remote) in self.bookings.range(first..=last) {
            if present.binary_search_by_key(&id, |brief| brief.id).is_err() {
                absent.push(id);
            } else if remote.prompt.is_none()
                && self.wants.len() < MAX_WANTS
                && self.hashes < MAX_HASHES
            {
                self.wants.push(id);
            }
        }
        for id in absent {
            drop(self.remove(id));
        }
    }
}

impl RemoteBooking {
    fn hashes(&self) -> usize {
        self.prompt.as_ref().map_or(0, SharedPrompt::blocks)
    }

    fn prefilled(&mut self) {
        self.brief.prefilled = true;
        if let Some((_, booking)) = &mut self.booking {
            booking.first_token();
        }
    }

    /// Books the request on its rank, and only then lets go of any earlier booking.
    fn book(&mut self, ranks: &Ranks) {
        let Brief { rank, prompt_tokens, prefill_tokens, streamed, prefilled, .. } = self.brief;
        let prefill_tokens = if prefilled { 0 } else { prefill_tokens };
        self.booking = ranks.get(rank).map(|attached| {
            let prompt = self.prompt.clone().unwrap_or_default();
            let view = prompt.view(attached.rank.layout(), prompt_tokens);
            (attached.serial, attached.rank.book(view, prefill_tokens, streamed))
        });
        if prefilled {
            self.prefilled();
        }
    }
}
