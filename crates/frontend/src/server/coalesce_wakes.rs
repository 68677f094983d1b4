//! Lets a connection's task finish what it starts itself, without a trip through the runtime.
//!
//! hyper hands a request's body to its handler through a channel, and both live in one task. The
//! runtime takes a task that wakes itself for a busy one, and rouses another thread to share its
//! work: a needless context switch for each request.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;

/// After so many polls in a row, other tasks get their turn.
const MAX_POLLS: usize = 4;

struct WakeCoalescer {
    task: Waker,
    /// Whether the future has been woken during the present poll. This is `None` between polls.
    woken: Mutex<Option<bool>>,
}

impl Wake for WakeCoalescer {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if let Some(woken) = &mut *self.woken.lock() {
            *woken = true;
            return;
        }
        self.task.wake_by_ref();
    }
}

/// Runs `future`, which must stay in the task that first polls it.
pub(super) async fn coalesce_wakes<T>(future: impl Future<Output = T>) -> T {
    let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let coalescer = Arc::new(WakeCoalescer { task, woken: Mutex::new(None) });
    let (waker, mut future) = (Waker::from(coalescer.clone()), pin!(future));
    poll_fn(|cx| {
        for _ in 0..MAX_POLLS {
            *coalescer.woken.lock() = Some(false);
            let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
            if coalescer.woken.lock().take() == Some(false) || polled.is_ready() {
                return polled;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[derive(Default)]
    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    /// Polls once a future that wakes itself `times` times and then waits. Gives its polls, the
    /// wakes that reached the task, and those after one more from outside.
    fn after_self_wakes(times: usize) -> (usize, usize, usize) {
        let (count, wakers) = (Arc::<Count>::default(), Mutex::new(Vec::new()));
        let future = pin!(coalesce_wakes(poll_fn(|cx| {
            wakers.lock().push(cx.waker().clone());
            if wakers.lock().len() <= times {
                cx.waker().wake_by_ref();
            }
            Poll::<()>::Pending
        })));
        assert!(future.poll(&mut Context::from_waker(&count.clone().into())).is_pending());
        let (wakers, early) = (wakers.lock(), count.0.load(Relaxed));
        wakers[0].wake_by_ref();
        (wakers.len(), early, count.0.load(Relaxed))
    }

    #[test]
    fn only_a_wake_from_outside_reaches_the_task() {
        assert_eq!(after_self_wakes(2), (3, 0, 1));
    }

    #[test]
    fn a_future_that_never_rests_yields() {
        assert_eq!(after_self_wakes(usize::MAX), (MAX_POLLS, 1, 2));
    }
}
