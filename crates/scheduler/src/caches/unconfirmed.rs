//! Finished prompts that count as cached while their events are on the way.

use std::collections::VecDeque;
use std::time::Duration;

use warmlane_core::{BlockHash, Slot, View};
use warmlane_ledger::{BookingId, Entry, Ledger};

/// How long a finished prompt counts as cached without an event that confirms it.
const EVENT_WAIT: Duration = Duration::from_secs(2);
/// The most prompts that wait, over all members. A further one pushes out the oldest.
const MAX_PROMPTS: usize = 1024;

struct Finished {
    until: Duration,
    slot: Slot,
    view: View,
    id: BookingId,
}

#[derive(Default)]
pub(super) struct UnconfirmedPrompts {
    oldest_first: VecDeque<Finished>,
    /// The same prompts, in a form that can be searched by prefix.
    prefixes: Ledger,
}

impl UnconfirmedPrompts {
    pub(super) fn insert(&mut self, slot: Slot, view: View, now: Duration) {
        if self.oldest_first.len() == MAX_PROMPTS {
            self.remove_oldest();
        }
        let id = self.prefixes.book(Entry::new(slot, &view));
        let until = now.saturating_add(EVENT_WAIT);
        self.oldest_first.push_back(Finished { until, slot, view, id });
    }

    /// Raises each slot's entry of `blocks` to the leading blocks of `hashes` that wait here.
    pub(super) fn raise_to_match(&self, hashes: &[BlockHash], blocks: &mut [u32]) {
        self.prefixes.shared(hashes, blocks);
    }

    /// Removes the prompts that have waited long enough.
    pub(super) fn expire(&mut self, now: Duration) {
        while self.oldest_first.front().is_some_and(|oldest| oldest.until <= now) {
            self.remove_oldest();
        }
    }

    /// Removes those of `slot`'s prompts that `is_removed` picks.
    pub(super) fn remove_if(&mut self, slot: Slot, is_removed: impl Fn(&View) -> bool) {
        self.oldest_first.retain(|prompt| {
            let removed = prompt.slot == slot && is_removed(&prompt.view);
            if removed {
                self.prefixes.free(prompt.id);
            }
            !removed
        });
    }

    fn remove_oldest(&mut self) {
        if let Some(oldest) = self.oldest_first.pop_front() {
            self.prefixes.free(oldest.id);
        }
    }
}
