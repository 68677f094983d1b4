//! Each member's prefill as the router can see it: what was sent, when it should be done, and how
//! long it really took.
//!
//! A member's [`PrefillForecast`] goes through these states:
//!
//! ```text
//!         a prompt of noticeable                    the oldest streamed prompt's
//!         length is sent                            first token is overdue
//!  ready ------------------------> prefilling ------------------------------------> late
//!   ^  ^                             |    ^                                         |  |
//!   |  +-- the predicted end comes, -+    +------ that prompt ends, with more ------+  |
//!   |      or the prompts end early               prefill behind it                    |
//!   +---------------------- that prompt ends, with little behind it -------------------+
//! ```
//!
//! Requests are held back only from a member that is not ready. A member that was sent only short
//! prompts is ready throughout, unless one of them is overdue.
//!
//! Engines batch prompts, so only the time for several together can be measured. A speed sample
//! begins when a prompt is sent to a member without any, and ends when the member has none again,
//! or after [`PROMPTS_PER_SAMPLE`] prompts.

use std::collections::VecDeque;
use std::time::Duration;

use warmlane_core::Slot;
use warmlane_ledger::BookingId;
use warmlane_selector::Timing;

use crate::speed::{PoolSpeed, Sample, Work, WorkerSpeed};

/// A worker that never runs out of prefill still gives a sample after this many prompts.
const PROMPTS_PER_SAMPLE: u32 = 16;

/// Less than this many seconds of prefill is not waited for, and less delay is not lateness.
const SHORTEST_WAIT: f64 = 0.02;

/// Beside its prefill, a prompt sits out the engine step that is under way, and then its own. The
/// `latency` policy counts the same two steps for the request that it prices.
const STEPS_PER_PROMPT: f64 = 2.0;

/// What a decision reads of each member. Times are in seconds on the pool's clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PrefillForecast {
    pub(crate) slowness: f64,
    /// When the member's prefill should be done.
    free_at: f64,
    /// `free_at`, or earlier if too little is ahead to be worth waiting for.
    ready_at: f64,
    /// When the first token of the member's oldest prompt should have come.
    late_at: f64,
    /// The engine steps that the member's prompts take beside their prefill, in seconds.
    step_seconds: f64,
    /// Rises whenever a prompt is sent or ends, so that a held request can tell that there is news.
    pub(crate) version: u64,
}

impl PrefillForecast {
    const IDLE: Self = Self {
        slowness: 1.0,
        free_at: 0.0,
        ready_at: 0.0,
        late_at: f64::INFINITY,
        step_seconds: 0.0,
        version: 0,
    };

    /// How long a new prompt would wait there. A worker that is late, perhaps for want of memory,
    /// is taken to need as long again.
    #[inline]
    pub(crate) fn backlog(&self, now: f64) -> f64 {
        (self.free_at - now).max(0.0) + self.lateness(now) + self.step_seconds
    }

    #[inline]
    pub(crate) fn lateness(&self, now: f64) -> f64 {
        (now - self.late_at).max(0.0)
    }

    /// How long until the member may be ready for another prompt; 0 if it is.
    #[inline]
    pub(crate) fn until_ready(&self, now: f64) -> f64 {
        (self.ready_at - now).max(self.lateness(now))
    }

    fn refresh(&mut self, queue: &PrefillQueue, timing: &Timing) {
        self.late_at = match queue.sent.front() {
            Some(oldest) if oldest.first_token == FirstToken::Visible => oldest.late_at,
            _ => f64::INFINITY,
        };
        self.step_seconds = STEPS_PER_PROMPT * timing.overhead * queue.sent.len() as f64;
        self.version += 1;
    }
}

/// Whether the router will see a request's first token when it comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FirstToken {
    /// The reply is streamed. Only such a prompt can be seen to be late.
    Visible,
    /// The reply comes whole, at its end.
    Hidden,
}

/// How the router learned that a prefill is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PrefillEnd {
    /// The prefill was seen to end just now, so its time says how fast the worker is.
    Observed,
    /// The prefill ended at an unknown time, or was abandoned.
    Unobserved,
}

#[derive(Debug)]
struct SentPrompt {
    id: BookingId,
    work: Work,
    late_at: f64,
    first_token: FirstToken,
}

/// The prompts that one member has been sent and not finished computing, and the speed sample that
/// is being taken of them.
#[derive(Debug, Default)]
struct PrefillQueue {
    speed: WorkerSpeed,
    sent: VecDeque<SentPrompt>,
    /// The sum of the work in `sent`.
    left: Work,
    sample_start: f64,
    /// The KV of the member's running requests when it was last without prompts.
    active_tokens: f64,
    sample_work: Work,
    sample_prompts: u32,
    /// Some prompt's end was not observed, so the sample says nothing.
    sample_void: bool,
}

impl PrefillQueue {
    fn count_as_done(&mut self, work: Work) {
        self.left.subtract(work);
        self.sample_work.add(work);
    }

    /// Begins the next sample, and gives the one that ends unless it is void.
    fn take_sample(&mut self, now: f64) -> Option<Sample> {
        let seconds = now - std::mem::replace(&mut self.sample_start, now);
        let work = std::mem::take(&mut self.sample_work);
        let void = std::mem::take(&mut self.sample_void);
        self.sample_prompts = 0;
        if void || seconds <= 0.0 {
            return None;
        }
        Some(Sample { seconds, work, active_tokens: self.active_tokens })
    }
}

/// Every member's prefill, and the speeds learned from it.
#[derive(Debug, Default)]
pub(crate) struct PrefillTracker {
    speed: PoolSpeed,
    /// By slot, and apart from `queues`, so that a decision reads little memory.
    forecasts: Vec<PrefillForecast>,
    queues: Vec<PrefillQueue>,
}

impl PrefillTracker {
    pub(crate) fn timing(&self) -> &Timing {
        &self.speed.timing
    }

    pub(crate) fn speed_is_known(&self) -> bool {
        self.speed.is_known()
    }

    #[inline]
    pub(crate) fn forecast(&self, slot: Slot) -> &PrefillForecast {
        &self.forecasts[slot.index()]
    }

    /// The prompt that makes a member late, if it is.
    pub(crate) fn late_prompt(&self, slot: Slot, now: Duration) -> Option<BookingId> {
        let oldest = self.queues[slot.index()].sent.front()?;
        (self.forecast(slot).lateness(now.as_secs_f64()) > 0.0).then_some(oldest.id)
    }

    /// Starts a new member as a typical one.
    pub(crate) fn join(&mut self, slot: Slot) {
        if self.queues.len() <= slot.index() {
            self.queues.resize_with(slot.index() + 1, PrefillQueue::default);
            self.forecasts.resize(slot.index() + 1, PrefillForecast::IDLE);
        }
        self.queues[slot.index()] = PrefillQueue::default();
        self.forecasts[slot.index()] = PrefillForecast::IDLE;
    }

    /// Lets what was learned of a member that gets no requests fade.
    pub(crate) fn fade(&mut self, slot: Slot) {
        let speed = &mut self.queues[slot.index()].speed;
        speed.fade();
        self.forecasts[slot.index()].slowness = speed.slowness();
    }

    /// Notes a prompt sent to a member that runs `active_tokens`, and says when it should be
    /// computed.
    pub(crate) fn sent(
        &mut self,
        slot: Slot,
        id: BookingId,
        work: Work,
        active_tokens: f64,
        first_token: FirstToken,
        now: Duration,
    ) -> Duration {
        let queue = &mut self.queues[slot.index()];
        let forecast = &mut self.forecasts[slot.index()];
        let timing = &self.speed.timing;
        let clock = now.as_secs_f64();

        let ahead = (forecast.free_at - clock).max(0.0) + forecast.slowness * work.seconds(timing);
        forecast.free_at = clock + ahead;
        let noticeable = (forecast.slowness * timing.step(active_tokens)).max(SHORTEST_WAIT);
        if ahead > noticeable {
            forecast.ready_at = forecast.free_at;
        }
        if queue.sent.is_empty() {
            queue.sample_start = clock;
            queue.active_tokens = active_tokens;
        }
        queue.left.add(work);
        let late_at = forecast.free_at + noticeable;
        queue.sent.push_back(SentPrompt { id, work, late_at, first_token });
        forecast.refresh(queue, timing);
        after(now, ahead)
    }

    /// Notes that a prompt is no longer being computed.
    pub(crate) fn ended(&mut self, slot: Slot, id: BookingId, end: PrefillEnd, now: Duration) {
        let queue = &mut self.queues[slot.index()];
        let forecast = &mut self.forecasts[slot.index()];
        let Some(position) = queue.sent.iter().position(|sent| sent.id == id) else { return };
        let Some(SentPrompt { work, .. }) = queue.sent.remove(position) else { return };
        let now = now.as_secs_f64();
        match end {
            // An overdue prompt that this one has overtaken counts as done too. Its stream is more
            // likely silent, as while the engine parses a tool call, than stuck.
            PrefillEnd::Observed => {
                for _ in 0..position {
                    let overdue = queue.sent.pop_front_if(|sent| sent.late_at < now);
                    let Some(overdue) = overdue else { break };
                    queue.count_as_done(overdue.work);
                }
            }
            PrefillEnd::Unobserved => queue.sample_void = true,
        }
        queue.count_as_done(work);
        queue.sample_prompts += 1;

        if queue.sent.is_empty() {
            // Rounding errors must not add up.
            queue.left = Work::default();
        }
        let sample_is_over = queue.sent.is_empty() || queue.sample_prompts == PROMPTS_PER_SAMPLE;
        if sample_is_over && let Some(sample) = queue.take_sample(now) {
            self.speed.learn(&mut queue.speed, sample);
            forecast.slowness = queue.speed.slowness();
        }

        let left = forecast.slowness * queue.left.seconds(&self.speed.timing);
        forecast.free_at = now + left;
        forecast.ready_at = if left > SHORTEST_WAIT { forecast.free_at } else { now };
        forecast.refresh(queue, &self.speed.timing);
    }
}

/// `seconds` after `now`, or never.
pub(crate) fn after(now: Duration, seconds: f64) -> Duration {
    now.saturating_add(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
