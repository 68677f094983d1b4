//! Holding a request in the router while the worker that suits it is still prefilling.
//!
//! It would wait in the engine otherwise, first come first served. Here a shorter prompt can
//! overtake it, and it can still go elsewhere. A hold has a limit, and never ends in a refusal.

use std::time::Duration;

use warmlane_core::Slot;
use warmlane_selector::Candidate;

use super::{Pool, available};
use crate::Ask;
use crate::pace::{Pace, after};

/// No hold outlasts the prefill of this many tokens, so none can cap a worker's throughput.
const LONGEST_HOLD_TOKENS: f64 = 65_536.0;
/// A prefill shorter than this many engine steps delays nobody much, and is not held.
const SLIGHT_STEPS: f64 = 3.0;
/// A new request pauses for this part of its prefill, unless that is under this many seconds.
const PAUSE: f64 = 0.01;
const SHORTEST_PAUSE: f64 = 1e-3;

/// When a waiting request is next worth a decision.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hold {
    /// From then on it goes to the best worker, ready or not.
    until: Duration,
    /// Before then it is left alone, unless something happens on the worker that it waits for.
    review_at: Duration,
    awaited: Option<(Slot, u64)>,
}

impl Hold {
    /// No hold at all.
    pub(crate) const NONE: Self =
        Self { until: Duration::ZERO, review_at: Duration::ZERO, awaited: None };

    pub(super) fn is_over(&self, now: Duration) -> bool {
        self.until <= now
    }

    pub(super) fn needs_review(&self, pace: &Pace, now: Duration) -> bool {
        let changed = |(slot, changes)| pace.outlook(slot).changes != changes;
        self.review_at <= now || self.awaited.is_some_and(changed)
    }

    /// The next moment at which either of those may become true of itself.
    pub(super) fn next_after(&self, now: Duration) -> Option<Duration> {
        [self.until, self.review_at].into_iter().filter(|&moment| moment > now).min()
    }
}

impl Pool {
    /// The hold that a new request may be put under.
    pub(super) fn new_hold(&self, ask: &Ask, now: Duration) -> Hold {
        if !self.habits.hold || !self.pace.is_known() || self.is_load_only(ask) {
            return Hold::NONE;
        }
        let longest = after(Duration::ZERO, self.pace.timing().prefill(0.0, LONGEST_HOLD_TOKENS));
        let until = now.saturating_add(longest.min(self.config.queue.longest_wait(ask)));
        Hold { until, review_at: now, awaited: None }
    }

    /// Whether a new request that has `winner` should wait under `hold` all the same.
    pub(super) fn holds_arrival(
        &self,
        ask: &Ask,
        winner: &Candidate,
        hold: &mut Hold,
        now: Duration,
    ) -> bool {
        if hold.is_over(now) {
            return false;
        }
        let timing = self.pace.timing();
        let prefill = timing.prefill(winner.device_tokens.into(), winner.prompt_tokens.into());
        // Under the operator's limits, places are scarce and go strictly in the queue's order.
        if self.queue.is_empty() || !self.config.queue.has_busy_limit() {
            let late = self.pace.outlook(winner.slot).lateness(now.as_secs_f64()) > 0.0;
            if prefill < SLIGHT_STEPS * timing.step(winner.active_tokens) && !late {
                return false;
            }
            // Requests come in bursts. A moment's delay lets the shorter ones of a burst go first.
            let pause = PAUSE * prefill;
            if pause >= SHORTEST_PAUSE && winner.requests > 0 && ask.priority <= 0 {
                hold.review_at = after(now, pause);
                return true;
            }
        }
        self.holds(winner.slot, hold, now)
    }

    /// Whether a request that has chosen `slot` should go on waiting, and if so for what.
    pub(super) fn holds(&self, slot: Slot, hold: &mut Hold, now: Duration) -> bool {
        let outlook = self.pace.outlook(slot);
        let wait = outlook.until_ready(now.as_secs_f64());
        if wait <= 0.0 || hold.is_over(now) {
            return false;
        }
        (hold.review_at, hold.awaited) = match self.next_ready(now) {
            // It prefers this worker to one that is ready, so only news of this one matters.
            Some(ready) if ready == now => (soon_after(now, wait), Some((slot, outlook.changes))),
            _ => (now, None),
        };
        true
    }

    /// When a member that is not busy will next be ready for a prompt: `now` if one is.
    pub(super) fn next_ready(&self, now: Duration) -> Option<Duration> {
        let clock = now.as_secs_f64();
        let open = available(&self.places).filter(|&(slot, place)| !self.is_busy(slot, place));
        let on_time =
            open.map(|(slot, _)| self.pace.outlook(slot)).filter(|one| one.lateness(clock) == 0.0);
        let wait = on_time.map(|one| one.until_ready(clock)).reduce(f64::min)?;
        Some(if wait > 0.0 { soon_after(now, wait) } else { now })
    }
}

/// Just over `seconds` after `now`, so that rounding cannot make a timer fire too early.
fn soon_after(now: Duration, seconds: f64) -> Duration {
    after(now, seconds + 1e-4)
}
