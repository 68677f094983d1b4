//! This replica's own bookings, and what it has yet to say of them.
//!
//! Nothing queues here that is not tied to a booking: one that ends before it was announced is
//! never mentioned, and one that was announced has two changes at most. So a transport that stalls
//! costs no memory.
//!
//! A *roll* lists all running bookings without their prompts. One follows each heartbeat, and makes
//! up for lost messages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::builder::MessageBuilder;
use super::prompt::SharedPrompt;
use crate::format::{Brief, Item};

/// What may be sent again for each roll, so that a new replica does not flood the others.
const RESEND_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Journal {
    bookings: BTreeMap<u64, (Brief, SharedPrompt)>,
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
    Released(u64, Ending),
}

/// How a booking ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Finished,
    /// By an error or a cancellation.
    Abandoned,
}

impl Journal {
    /// Enters a booking under a new id, which it returns.
    pub(super) fn book(&mut self, brief: Brief, prompt: SharedPrompt) -> u64 {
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

    pub(super) fn release(&mut self, id: u64, ending: Ending) {
        self.bookings.remove(&id);
        self.wanted.remove(&id);
        self.note(id, Change::Released(id, ending));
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
    pub(super) fn fill(&mut self, builder: &mut MessageBuilder) {
        while let Some(&change) = self.changes.front() {
            let item = match change {
                Change::Prefilled(id) => Item::Prefilled { id },
                Change::Released(id, ending) => {
                    Item::Released { id, finished: ending == Ending::Finished }
                }
            };
            if !builder.add(item) {
                return;
            }
            self.changes.pop_front();
        }
        self.continue_roll(builder);
        for (&id, (brief, prompt)) in self.bookings.range(self.announced + 1..) {
            if !builder.add_all(prompt.items(*brief, builder.most_hashes())) {
                return;
            }
            self.announced = id;
        }
        while self.resent_bytes < RESEND_BYTES
            && let Some((brief, prompt)) = self.wanted.first().and_then(|id| self.bookings.get(id))
        {
            let items = prompt.items(*brief, builder.most_hashes());
            let bytes: usize = items.iter().map(Item::encoded_bytes).sum();
            if !builder.add_all(items) {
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

    fn continue_roll(&mut self, builder: &mut MessageBuilder) {
        let room = builder.room_for(Brief::BYTES);
        let Some(first) = self.roll_from else { return };
        if room == 0 {
            return;
        }
        let mut rest = self.bookings.range(first..=self.announced).map(|(_, (brief, _))| *brief);
        let bookings = rest.by_ref().take(room).collect();
        self.roll_from = rest.next().map(|brief| brief.id);
        let last = self.roll_from.map_or(self.announced, |next| next - 1);
        builder.add(Item::Roll { first, last, bookings });
    }
}
