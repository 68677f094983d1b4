//! The lock, the waiters and the timer around a pool, and the books that free themselves.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::RwLock;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};
use warmlane_core::Layout;
use warmlane_ledger::BookingId;

use super::lock::{LockHolds, TimedGuard, TimedMutex};
use crate::ask::{Ask, Refusal};
use crate::pool::{Admission, Grant, Pool};
use crate::queue::Ticket;
use crate::schedule::{Booking, Books, Placement};

type Answer = Result<Placement, Refusal>;

pub(super) struct Shared {
    state: TimedMutex<State>,
    start: Instant,
    /// A copy of the pool's setting, so that output that is not tracked takes no lock.
    tracks_output: bool,
    /// A copy of the members' layouts, so that a prompt is tokenized without a wait for the pool. It is
    /// set and cleared only under the pool's lock.
    layouts: RwLock<Option<Arc<[Layout]>>>,
    /// Tells the timer that its alarm is no longer the right one.
    rearm: Notify,
}

pub(super) struct State {
    pub(super) pool: Pool,
    /// Whether a thread is freeing the memory of dropped indexes.
    pub(super) reclaiming: bool,
    waiters: HashMap<Ticket, oneshot::Sender<Answer>>,
    /// When the timer task will wake. `None` if there is no such task, as while nobody waits.
    alarm: Option<Duration>,
}

impl Shared {
    pub(super) fn new(mut pool: Pool) -> Arc<Self> {
        pool.caches.reclaim_later();
        let tracks_output = pool.tracks_output();
        let state = TimedMutex::new(State {
            pool,
            reclaiming: false,
            waiters: HashMap::default(),
            alarm: None,
        });
        Arc::new(Self {
            state,
            start: Instant::now(),
            tracks_output,
            layouts: RwLock::default(),
            rearm: Notify::new(),
        })
    }

    /// Reads something that the passing of time does not change.
    pub(super) fn read<T>(&self, read: impl FnOnce(&mut Pool) -> T) -> T {
        read(&mut self.state.lock().pool)
    }

    /// Reads after doing all that is due.
    pub(super) fn read_fresh<T>(self: &Arc<Self>, read: impl FnOnce(&mut Pool) -> T) -> T {
        self.with(|pool, now| {
            pool.advance(now);
            read(pool)
        })
    }

    /// Changes the pool, and answers the waiters whom that concerns.
    pub(super) fn with<T>(self: &Arc<Self>, change: impl FnOnce(&mut Pool, Duration) -> T) -> T {
        self.with_state(|state, now| change(&mut state.pool, now))
    }

    /// Like [`with`](Self::with), for a change that may add or remove a layout.
    pub(super) fn with_members<T>(self: &Arc<Self>, change: impl FnOnce(&mut Pool) -> T) -> T {
        self.with(|pool, _| {
            *self.layouts.write() = None;
            change(pool)
        })
    }

    pub(super) fn layouts(&self) -> Arc<[Layout]> {
        let known = self.layouts.read().clone();
        known.unwrap_or_else(|| {
            self.read(|pool| self.layouts.write().insert(pool.layouts()).clone())
        })
    }

    /// Like [`with`](Self::with), for a caller that may come straight back: whoever waits for the
    /// lock gets it first.
    pub(super) fn with_fairly<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Pool, Duration) -> T,
    ) -> T {
        self.change(self.state.lock_fairly(), |state, now| change(&mut state.pool, now))
    }

    /// Does one slice of long work, which must concern no waiter.
    pub(super) fn slice<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let result = work(&mut self.state.lock_fairly());
        // A thread that never yields is preempted instead, and most likely while it has the lock.
        std::thread::yield_now();
        result
    }

    pub(super) fn lock_holds(&self) -> LockHolds {
        self.state.holds()
    }

    fn with_state<T>(self: &Arc<Self>, change: impl FnOnce(&mut State, Duration) -> T) -> T {
        self.change(self.state.lock(), change)
    }

    fn change<T>(
        self: &Arc<Self>,
        mut state: TimedGuard<'_, State>,
        change: impl FnOnce(&mut State, Duration) -> T,
    ) -> T {
        let now = self.start.elapsed();
        let result = change(&mut state, now);
        let mut answers = Vec::new();
        while let Some((ticket, answer)) = state.pool.poll(now) {
            answers.push((state.waiters.remove(&ticket), answer));
        }
        let next = state.pool.next_deadline();
        let stale = state.alarm.is_some_and(|alarm| next.is_none_or(|next| next < alarm));
        let needs_reclaiming = !state.reclaiming && state.pool.caches.index().can_reclaim();
        state.reclaiming |= needs_reclaiming;
        drop(state);

        if stale {
            self.rearm.notify_one();
        }
        for (waiter, answer) in answers {
            // If the waiter has just gone, the placement is dropped here, which frees its booking.
            let answer = answer.map(|grant| self.placement(grant));
            if let Some(waiter) = waiter {
                drop(waiter.send(answer));
            }
        }
        if needs_reclaiming {
            self.start_reclaiming();
        }
        result
    }

    pub(super) async fn schedule(self: &Arc<Self>, ask: &Ask) -> Answer {
        // The waiter is registered under the lock that queued it, so that no answer can be missed.
        let mut answer = None;
        let mut needs_timer = false;
        let admission = self.with_state(|state, now| {
            let admission = state.pool.submit(ask, now);
            if let Ok(Admission::Queued(ticket)) = admission {
                let (sender, receiver) = oneshot::channel();
                state.waiters.insert(ticket, sender);
                answer = Some(receiver);
                if state.alarm.is_none() {
                    state.alarm = Some(now);
                    needs_timer = true;
                }
            }
            admission
        })?;
        let mut wait = match admission {
            Admission::Placed(grant) => return Ok(self.placement(grant)),
            Admission::Queued(ticket) => Wait { shared: self, ticket: Some(ticket) },
        };
        if needs_timer {
            tokio::spawn(Timer { shared: Some(Arc::clone(self)) }.run());
        }
        let answer = answer.as_mut().ok_or(Refusal::NoWorker)?.await;
        wait.ticket = None;
        answer.unwrap_or(Err(Refusal::NoWorker))
    }

    fn placement(self: &Arc<Self>, grant: Grant) -> Placement {
        let Grant { decision, booking: id, waited, confirmed_tokens, prefill_tokens } = grant;
        Placement::new(decision, self.booking(id, confirmed_tokens, prefill_tokens), waited)
    }

    pub(super) fn booking(
        self: &Arc<Self>,
        id: BookingId,
        confirmed_tokens: u32,
        prefill_tokens: u32,
    ) -> Booking {
        let shared = Arc::clone(self);
        Booking::new(PoolBooks {
            shared,
            id,
            confirmed_tokens,
            prefill_tokens,
            output_tokens: None,
            output_events: 0,
            finished: false,
        })
    }
}

/// A request's place in the queue, which it leaves when this is dropped.
struct Wait<'a> {
    shared: &'a Arc<Shared>,
    ticket: Option<Ticket>,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.shared.with_state(|state, now| {
                state.pool.cancel(ticket, now);
                state.waiters.remove(&ticket)
            });
        }
    }
}

/// The task that lets time pass while somebody waits.
struct Timer {
    /// `None` once the task has ended because nobody waits.
    shared: Option<Arc<Shared>>,
}

impl Timer {
    async fn run(mut self) {
        while let Some(shared) = &self.shared {
            shared.with(|_, _| ());
            let alarm = {
                let mut state = shared.state.lock();
                state.alarm = state.pool.next_deadline();
                state.alarm
            };
            match alarm.map(|alarm| alarm.saturating_sub(shared.start.elapsed())) {
                Some(sleep) => drop(timeout(sleep, shared.rearm.notified()).await),
                None => self.shared = None,
            }
        }
    }
}

impl Drop for Timer {
    /// If its runtime has shut down under it, the next request to wait starts another.
    fn drop(&mut self) {
        if let Some(shared) = &self.shared {
            shared.state.lock().alarm = None;
        }
    }
}

struct PoolBooks {
    shared: Arc<Shared>,
    id: BookingId,
    confirmed_tokens: u32,
    prefill_tokens: u32,
    /// The longest output so far, for a reply that ends without a count of its own.
    output_tokens: Option<u32>,
    output_events: u32,
    finished: bool,
}

impl PoolBooks {
    /// Stands in for a count of the output, in a reply that ends without one.
    fn estimate_output(&self, pool: &mut Pool) {
        if self.output_events > 0 {
            pool.note_output(self.id, self.output_events);
        }
    }
}

impl Books for PoolBooks {
    fn first_token(&mut self) {
        self.shared.with(|pool, now| pool.first_token(self.id, now));
    }

    fn output(&mut self, choice: u32, total_tokens: u32) {
        self.output_tokens = self.output_tokens.max(Some(total_tokens));
        if self.shared.tracks_output {
            self.shared.with(|pool, _| pool.output(self.id, choice, total_tokens));
        }
    }

    fn output_events(&mut self, total: u32) {
        self.output_events = total;
    }

    fn delivered(&mut self, cached_tokens: u32) {
        self.shared.with(|pool, now| pool.delivered(self.id, cached_tokens, now));
    }

    fn finish(&mut self, output_tokens: Option<u32>) {
        self.finish_with_cached(None, output_tokens);
    }

    fn finish_with_cached(&mut self, cached_tokens: Option<u32>, output_tokens: Option<u32>) {
        let output_tokens = output_tokens.or(self.output_tokens);
        self.shared.with(|pool, now| {
            if let Some(tokens) = cached_tokens {
                pool.delivered(self.id, tokens, now);
            }
            if output_tokens.is_none() {
                self.estimate_output(pool);
            }
            pool.finish(self.id, output_tokens, now);
        });
        self.finished = true;
    }

    fn confirmed_tokens(&self) -> u32 {
        self.confirmed_tokens
    }

    fn prefill_tokens(&self) -> u32 {
        self.prefill_tokens
    }
}

impl Drop for PoolBooks {
    fn drop(&mut self) {
        if !self.finished {
            self.shared.with(|pool, now| {
                self.estimate_output(pool);
                pool.free(self.id, now);
            });
        }
    }
}
