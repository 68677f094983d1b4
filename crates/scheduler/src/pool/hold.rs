//! Holding a request in the router while the worker that suits it is still prefilling.
//!
//! The request would otherwise wait in the engine, first come first served. Here a shorter prompt
//! can overtake it, and it can still go elsewhere. A hold has a limit, and never ends in a refusal.
//!
//! ```text
//!  arrives --+-- its prefill is slight, or the queue is full ------------------------> sent
//!            +-- its prefill is long, and its winner is not idle --> paused             ^ ^
//!            |                                                         | 1% of it       | |
//!            v                                                         v                | |
//!            +----------------------------------------------------> decided --- winner -+ |
//!                                                                    |   ^      is ready  |
//!                                             winner is not ready    v   | review         |
//!                                                                     held --- limit -----+
//! ```
//!
//! A paused or held request is reviewed only while some member is ready. One that chose its winner
//! over a ready member is not reviewed until that winner has news, or should be ready.
//!
//! The constants were chosen on the simulated workloads of `docs/performance/routing.md`.

use std::time::Duration;

use warmlane_core::Slot;
use warmlane_selector::Candidate;

use super::members::available;
use super::state::Pool;
use crate::ask::Ask;
use crate::hold_timer::HoldTimer;
use crate::prefill::after;

/// No hold outlasts the prefill of this many tokens, so none can cap a worker's throughput.
const LONGEST_HOLD_TOKENS: f64 = 65_536.0;
/// A prefill shorter than this many engine steps delays nobody much, and is not held. Engines
/// compute many such prompts in one step, so letting them in one at a time would cap throughput.
const SLIGHT_STEPS: f64 = 10.0;
/// A new request pauses for this part of its own prefill.
const PAUSE_FRACTION: f64 = 0.01;
/// A pause of fewer seconds than this, which is the resolution of tokio's timers, is skipped.
const SHORTEST_PAUSE: f64 = 1e-3;
/// A timer is set this many seconds late, so that rounding cannot make it fire too early.
const TIMER_MARGIN: f64 = 1e-4;

impl Pool {
    /// The timer for a new request, in case it is held.
    pub(super) fn new_hold(&self, ask: &Ask, now: Duration) -> HoldTimer {
        // A request with a home is not held. It can go nowhere else, and its home may be draining,
        // so that nothing would call for its review.
        let exempt = self.is_load_only(ask) || ask.home.is_some();
        if !self.habits.hold || !self.prefills.speed_is_known() || exempt {
            return HoldTimer::EXPIRED;
        }
        let longest = self.prefills.timing().prefill(0.0, LONGEST_HOLD_TOKENS);
        let longest = after(Duration::ZERO, longest).min(self.config.queue.longest_wait(ask));
        HoldTimer { until: now.saturating_add(longest), review_at: now, awaited: None }
    }

    /// Whether a new request should wait although `winner` is not busy. If so, `hold` is set.
    pub(super) fn holds_arrival(
        &self,
        ask: &Ask,
        winner: &Candidate,
        hold: &mut HoldTimer,
        now: Duration,
    ) -> bool {
        if hold.is_over(now) {
            return false;
        }
        // While requests wait under a busy limit, places are scarce. Neither a slight prefill nor a
        // pause may then change the queue's order.
        let strict_order = !self.queue.is_empty() && self.config.queue.has_busy_limit();
        if !strict_order {
            let timing = self.prefills.timing();
            let prefill = timing.prefill(winner.device_tokens.into(), winner.prompt_tokens.into());
            if prefill < SLIGHT_STEPS * timing.step(winner.context_tokens) {
                return false;
            }
            // Requests come in bursts. A moment's delay lets the shorter ones of a burst go first.
            let pause = PAUSE_FRACTION * prefill;
            if pause >= SHORTEST_PAUSE && winner.requests > 0 && ask.priority <= 0 {
                hold.review_at = after(now, pause);
                return true;
            }
        }
        self.holds(winner.slot, hold, now)
    }

    /// Whether a request that has chosen `slot` should go on waiting. If so, `hold` is set.
    pub(super) fn holds(&self, slot: Slot, hold: &mut HoldTimer, now: Duration) -> bool {
        let forecast = self.prefills.forecast(slot);
        let wait = forecast.until_ready(now.as_secs_f64());
        if wait <= 0.0 || hold.is_over(now) {
            return false;
        }
        if self.next_ready(now) == Some(now) {
            // The request prefers this member to one that is ready, so only news of this one
            // matters.
            hold.review_at = after(now, wait + TIMER_MARGIN);
            hold.awaited = Some((slot, forecast.version));
        } else {
            // No member is ready, and the first that is may be the better choice by then.
            hold.review_at = now;
            hold.awaited = None;
        }
        true
    }

    /// Lengthens the backlog of each listed candidate that is not ready, for a request that has
    /// `waited` for such a member in place of a ready one. A backlog does not show the requests that
    /// will be sent there first, so a request that they have kept waiting expects as long again.
    pub(super) fn expect_overtaking(&mut self, waited: Duration, now: Duration) {
        for one in &mut self.candidate_set.candidates {
            if self.prefills.forecast(one.slot).until_ready(now.as_secs_f64()) > 0.0 {
                one.backlog_seconds += waited.as_secs_f64();
            }
        }
    }

    /// When a member that is not busy will next be ready for a prompt: `now` if one is.
    pub(super) fn next_ready(&self, now: Duration) -> Option<Duration> {
        let clock = now.as_secs_f64();
        let wait = available(&self.members)
            .filter(|&(slot, state)| !self.is_busy(slot, state))
            .map(|(slot, _)| self.prefills.forecast(slot).until_ready(clock))
            .reduce(f64::min)?;
        Some(if wait > 0.0 { after(now, wait + TIMER_MARGIN) } else { now })
    }
}
