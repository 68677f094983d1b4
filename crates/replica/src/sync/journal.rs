//! This replica's own bookings, and what it has yet to say of them.
//!
//! Nothing queues here that is not tied to a booking: one that ends before it was announced is never
//! mentioned, and one that was announced has two changes at most. So a transport that stalls costs
//! no memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::parcel::Parcel;
use crate::format::{Brief, Hashes, Item, Prompt};

/// What may be sent again for each roll, so that a new replica does not flood the others.
const RESEND_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Journal {
    bookings: BTreeMap<u64, (Brief, Prompt)>,
    /// Ids count from 1.
    last_id: u64,
    /// Bookings up to this id need no announcement.
    announced: u64,
    changes: VecDeque<Change>,
    /// Where an unfinished roll goes on.
    roll_from: Option<u64>,
    wanted: BTreeSet<u64>,
    resent_bytes: usize,
}

#[derive(Clone, Copy)]
enum Change {
    Prefilled(u64),
    Released(u64, bool),
}

impl Journal {
    /// Enters a booking under a new id, which it returns.
    pub(super) fn book(&mut self, brief: Brief, prompt: Prompt) -> u64 {
        self.last_id += 1;
        self.bookings.insert(self.last_id, (Brief { id: self.last_id, ..brief }, prompt));
        self.last_id
    }

    pub(super) fn prefilled(&mut self, id: u64) {
        if let Some((brief, _)) = self.bookings.get_mut(&id) {
            brief.prefilled = true;
            self.note(id, Change::Prefilled(id));
        }
    }

    pub(super) fn release(&mut self, id: u64, finished: bool) {
        self.bookings.remove(&id);
        self.wanted.remove(&id);
        self.note(id, Change::Released(id, finished));
    }

    /// A peer lacks these prompts.
    pub(super) fn want(&mut self, ids: &[u64]) {
        self.wanted.extend(ids.iter().filter(|id| self.bookings.contains_key(id)));
    }

    pub(super) fn begin_roll(&mut self) {
        self.roll_from.get_or_insert(0);
        self.resent_bytes = 0;
    }

    /// Leaves all that is unsaid to the next roll, which says it in far fewer bytes.
    pub(super) fn drop_backlog(&mut self) {
        self.announced = self.last_id;
        self.changes.clear();
        self.roll_from = None;
    }

    /// Adds what fits, most pressing first.
    pub(super) fn fill(&mut self, parcel: &mut Parcel) {
        while let Some(&change) = self.changes.front() {
            let item = match change {
                Change::Prefilled(id) => Item::Prefilled { id },
                Change::Released(id, finished) => Item::Released { id, finished },
            };
            if !parcel.add(item) {
                return;
            }
            self.changes.pop_front();
        }
        self.continue_roll(parcel);
        for (&id, booking) in self.bookings.range(self.announced + 1..) {
            if !parcel.add(announcement(booking, parcel)) {
                return;
            }
            self.announced = id;
        }
        while self.resent_bytes < RESEND_BYTES
            && let Some(booking) = self.wanted.first().and_then(|id| self.bookings.get(id))
        {
            let item = announcement(booking, parcel);
            let bytes = item.encoded_bytes();
            if !parcel.add(item) {
                return;
            }
            self.resent_bytes += bytes;
            self.wanted.pop_first();
        }
    }

    fn note(&mut self, id: u64, change: Change) {
        if id <= self.announced {
            self.changes.push_back(change);
        }
    }

    fn continue_roll(&mut self, parcel: &mut Parcel) {
        let room = parcel.room_for(Brief::BYTES);
        let Some(first) = self.roll_from.filter(|_| room > 0) else { return };
        let mut rest = self.bookings.range(first..=self.announced).map(|(_, (brief, _))| *brief);
        let bookings = rest.by_ref().take(room).collect();
        self.roll_from = rest.next().map(|brief| brief.id);
        let last = self.roll_from.map_or(self.announced, |next| next - 1);
        parcel.add(Item::Roll { first, last, bookings });
    }
}

/// Blocks past what one message holds go unnamed. Peers count them as shared with no other request.
fn announcement((brief, prompt): &(Brief, Prompt), parcel: &Parcel) -> Item {
    let mut prompt = prompt.clone();
    if prompt.hashes.0.len() > parcel.most_hashes() {
        prompt.hashes = Hashes(prompt.hashes.0[..parcel.most_hashes()].into());
    }
    Item::Booked { brief: *brief, prompt }
}
