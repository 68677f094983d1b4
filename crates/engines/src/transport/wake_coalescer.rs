//! Keeps a task from waking itself.
//!
//! hyper's connection and its body talk through channels. With both in one task, each chunk would
//! wake the task that is already running, and the runtime would poll it again and rouse another
//! thread for it. Wakes that come during a poll are absorbed here, and answered by polling again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;
/// After this many rounds the wake is passed on, so that the runtime can make the task yield.
const MAX_ROUNDS: usize = 4;

pub(super) struct WakeCoalescer {
    shared: Arc<Shared>,
    waker: Waker,
}

#[derive(Default)]
struct Shared {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let absorb = |state| (state != IDLE).then_some(WOKEN);
        if self.state.fetch_update(Ordering::AcqRel, Ordering::Acquire, absorb).is_err() {
            self.task.wake();
        }
    }
}

impl WakeCoalescer {
    pub(super) fn new() -> Self {
        let shared = Arc::<Shared>::default();
        Self { waker: shared.clone().into(), shared }
    }

    /// Runs `step` until it is ready, or pending with no wake in between.
    pub(super) fn poll<T>(
        &self,
        task: &Waker,
        mut step: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.shared.task.register(task);
        for _ in 0..MAX_ROUNDS {
            self.shared.state.store(POLLING, Ordering::Release);
            let polled = step(&mut Context::from_waker(&self.waker));
            if self.shared.state.swap(IDLE, Ordering::AcqRel) != WOKEN || polled.is_ready() {
                return polled;
            }
        }
        task.wake_by_ref();
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[derive(Default)]
    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn a_wake_during_a_poll_is_answered_by_polling_again_and_no_other_is_lost() {
        for (self_wakes, polls_wanted, passed_on) in [(0, 1, 0), (2, 3, 0), (99, MAX_ROUNDS, 1)] {
            let (coalescer, task, mut polls) = (WakeCoalescer::new(), Arc::<Count>::default(), 0);
            let polled = coalescer.poll(&task.clone().into(), |cx| {
                polls += 1;
                if polls <= self_wakes {
                    cx.waker().wake_by_ref();
                }
                Poll::<()>::Pending
            });
            assert!(polled.is_pending());
            assert_eq!((polls, task.0.load(Ordering::Relaxed)), (polls_wanted, passed_on));
            coalescer.waker.wake_by_ref();
            assert_eq!(task.0.load(Ordering::Relaxed), passed_on + 1);
        }
    }
}
