//! Finds the waiting requests whose holds have come due, without looking at the others.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use warmlane_core::Slot;

use super::{Due, Ticket};
use crate::hold_timer::HoldTimer;

/// Each alarm goes off once. What it announces stays true until the request's hold is set again.
#[derive(Debug, Default)]
pub(super) struct Alarms {
    timers: BTreeSet<(Duration, Ticket, Due)>,
    /// The requests that wait for a member's forecast to leave a version.
    awaiting: BTreeMap<(Slot, u64), BTreeSet<Ticket>>,
}

impl Alarms {
    pub(super) fn set(&mut self, ticket: Ticket, hold: &HoldTimer) {
        self.timers.insert((hold.until, ticket, Due::Over));
        self.timers.insert((hold.review_at, ticket, Due::Review));
        if let Some(awaited) = hold.awaited {
            self.awaiting.entry(awaited).or_default().insert(ticket);
        }
    }

    /// Removes whichever of the alarms that were set for `hold` have not gone off.
    pub(super) fn clear(&mut self, ticket: Ticket, hold: &HoldTimer) {
        self.timers.remove(&(hold.until, ticket, Due::Over));
        self.timers.remove(&(hold.review_at, ticket, Due::Review));
        if let Some(awaited) = hold.awaited
            && let Some(tickets) = self.awaiting.get_mut(&awaited)
        {
            tickets.remove(&ticket);
            if tickets.is_empty() {
                self.awaiting.remove(&awaited);
            }
        }
    }

    /// Takes the alarms that go off at `now`, given the `version` of each member's forecast.
    pub(super) fn take_due(
        &mut self,
        now: Duration,
        version: impl Fn(Slot) -> u64,
    ) -> Vec<(Ticket, Due)> {
        let mut due = Vec::new();
        while let Some(&(moment, ticket, what)) = self.timers.first()
            && moment <= now
        {
            self.timers.pop_first();
            due.push((ticket, what));
        }
        self.awaiting.retain(|&(slot, seen), tickets| {
            let has_news = version(slot) != seen;
            if has_news {
                due.extend(tickets.iter().map(|&ticket| (ticket, Due::Review)));
            }
            !has_news
        });
        due
    }

    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|&(moment, ..)| moment)
    }
}
