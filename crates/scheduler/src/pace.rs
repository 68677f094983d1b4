//! Each member's prefill as the router can see it: what was sent, when it should be done, and how
//! long it really took.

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

/// What a decision reads of each member. Times are in seconds on the pool's clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outlook {
    pub(crate) slowness: f64,
    /// When its prefill should be done.
    free_at: f64,
    /// `free_at`, or earlier if too little is ahead to be worth waiting for.
    ready_at: f64,
    /// When its oldest prompt's first token should have come.
    late_at: f64,
    /// What its prompts take beside their prefill. Any of them may also turn out to be stuck.
    steps: f64,
    /// Counts the prompts sent and ended.
    pub(crate) changes: u64,
}

impl Outlook {
    const IDLE: Self = Self {
        slowness: 1.0,
        free_at: 0.0,
        ready_at: 0.0,
        late_at: f64::INFINITY,
        changes: 0,
        steps: 0.0,
    };

    /// How long a new prompt would wait there. A worker that is late, perhaps for want of memory,
    /// is taken to need as long again.
    #[inline]
    pub(crate) fn backlog(&self, now: f64) -> f64 {
        (self.free_at - now).max(0.0) + self.lateness(now) + self.steps
    }

    #[inline]
    pub(crate) fn lateness(&self, now: f64) -> f64 {
        (now - self.late_at).max(0.0)
    }

    /// How long until it may be ready for another prompt; 0 if it is.
    #[inline]
    pub(crate) fn until_ready(&self, now: f64) -> f64 {
        (self.ready_at - now).max(self.lateness(now))
    }

    fn follow(&mut self, line: &Line, timing: &Timing) {
        let oldest = line.sent.front().filter(|oldest| oldest.streamed);
        self.late_at = oldest.map_or(f64::INFINITY, |oldest| oldest.late_at);
        self.steps = 2.0 * timing.overhead * line.sent.len() as f64;
        self.changes += 1;
    }
}

#[derive(Debug)]
struct Sent {
    id: BookingId,
    work: Work,
    late_at: f64,
    /// Only a streamed prompt can be seen to be late.
    streamed: bool,
}

/// The prompts that one member has been sent and not finished computing, and the sample in the
/// making. Engines batch prompts, so only the time for all of them together can be measured.
#[derive(Debug, Default)]
struct Line {
    speed: WorkerSpeed,
    sent: VecDeque<Sent>,
    left: Work,
    since: f64,
    active_tokens: f64,
    done: Work,
    done_prompts: u32,
    /// Some prompt's end was not seen, so the sample is void.
    spoiled: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Pace {
    speed: PoolSpeed,
    outlooks: Vec<Outlook>,
    lines: Vec<Line>,
}

impl Pace {
    pub(crate) fn timing(&self) -> &Timing {
        &self.speed.timing
    }

    pub(crate) fn is_known(&self) -> bool {
        self.speed.is_known()
    }

    #[inline]
    pub(crate) fn outlook(&self, slot: Slot) -> &Outlook {
        &self.outlooks[slot.index()]
    }

    /// The prompt that makes a member late, if it is.
    pub(crate) fn late_prompt(&self, slot: Slot, now: Duration) -> Option<BookingId> {
        let oldest = self.lines[slot.index()].sent.front()?;
        (self.outlook(slot).lateness(now.as_secs_f64()) > 0.0).then_some(oldest.id)
    }

    /// Starts a new member as a typical one.
    pub(crate) fn join(&mut self, slot: Slot) {
        if self.lines.len() <= slot.index() {
            self.lines.resize_with(slot.index() + 1, Line::default);
            self.outlooks.resize(slot.index() + 1, Outlook::IDLE);
        }
        (self.lines[slot.index()], self.outlooks[slot.index()]) = (Line::default(), Outlook::IDLE);
    }

    /// Lets what was learned of a member that gets no requests fade.
    pub(crate) fn fade(&mut self, slot: Slot) {
        let speed = &mut self.lines[slot.index()].speed;
        speed.fade();
        self.outlooks[slot.index()].slowness = speed.slowness();
    }

    /// Notes a prompt sent to a member that runs `active_tokens`, and says when it should be
    /// computed.
    pub(crate) fn sent(
        &mut self,
        (slot, id): (Slot, BookingId),
        work: Work,
        active_tokens: f64,
        streamed: bool,
        now: Duration,
    ) -> Duration {
        let (line, outlook) = (&mut self.lines[slot.index()], &mut self.outlooks[slot.index()]);
        let (timing, clock) = (&self.speed.timing, now.as_secs_f64());
        let ahead = (outlook.free_at - clock).max(0.0) + outlook.slowness * work.seconds(timing);
        outlook.free_at = clock + ahead;
        let noticeable = (outlook.slowness * timing.step(active_tokens)).max(SHORTEST_WAIT);
        if ahead > noticeable {
            outlook.ready_at = outlook.free_at;
        }
        let late_at = outlook.free_at + noticeable;
        if line.sent.is_empty() {
            (line.since, line.active_tokens) = (clock, active_tokens);
        }
        line.left.add(work, 1.0);
        line.sent.push_back(Sent { id, work, late_at, streamed });
        outlook.follow(line, timing);
        after(now, ahead)
    }

    /// Notes that a prompt is no longer being computed, and whether it was `seen` to end just now.
    pub(crate) fn ended(&mut self, (slot, id): (Slot, BookingId), seen: bool, now: Duration) {
        let (line, outlook) = (&mut self.lines[slot.index()], &mut self.outlooks[slot.index()]);
        let Some(place) = line.sent.iter().position(|sent| sent.id == id) else { return };
        let Some(Sent { work, .. }) = line.sent.remove(place) else { return };
        let now = now.as_secs_f64();
        // A late prompt that has been passed counts as done: its reply may just be silent.
        for _ in 0..if seen { place } else { 0 } {
            let Some(passed) = line.sent.pop_front_if(|sent| sent.late_at < now) else { break };
            line.left.add(passed.work, -1.0);
            line.done.add(passed.work, 1.0);
        }
        line.left.add(work, -1.0);
        line.done.add(work, 1.0);
        line.done_prompts += 1;
        line.spoiled |= !seen;

        if line.sent.is_empty() {
            line.left = Work::default();
        }
        if line.sent.is_empty() || line.done_prompts == PROMPTS_PER_SAMPLE {
            let seconds = now - std::mem::replace(&mut line.since, now);
            let work = std::mem::take(&mut line.done);
            line.done_prompts = 0;
            if !std::mem::take(&mut line.spoiled) && seconds > 0.0 {
                let sample = Sample { seconds, work, active_tokens: line.active_tokens };
                self.speed.learn(&mut line.speed, sample);
                outlook.slowness = line.speed.slowness();
            }
        }

        let left = outlook.slowness * line.left.seconds(&self.speed.timing);
        outlook.free_at = now + left;
        outlook.ready_at = if left > SHORTEST_WAIT { outlook.free_at } else { now };
        outlook.follow(line, &self.speed.timing);
    }
}

/// `seconds` after `now`, or never.
pub(crate) fn after(now: Duration, seconds: f64) -> Duration {
    now.saturating_add(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
