//! Holding a future still from another thread, without parking the thread that runs it.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use tokio::sync::{Mutex, MutexGuard};

/// A lock that is held for each poll of one future, and by whoever wants that future to stand still.
#[derive(Default)]
pub(super) struct Pause(Mutex<()>);

impl Pause {
    /// Runs `future`, except while it is paused.
    pub(super) async fn run<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            let turn = self.0.lock().await;
            let polled = poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await;
            drop(turn);
            match polled {
                Poll::Ready(output) => return output,
                Poll::Pending => next_wake().await,
            }
        }
    }

    /// Waits for any poll to end, and allows no other until the guard is dropped. This is for a
    /// thread that may block.
    pub(super) fn hold(&self) -> MutexGuard<'_, ()> {
        self.0.blocking_lock()
    }
}

/// Completes when the task is next woken, which the future that it has just polled will see to.
async fn next_wake() {
    let mut has_waited = false;
    poll_fn(
        |_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending },
    )
    .await;
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::sync::oneshot;
    use tokio::task::{spawn_blocking, yield_now};

    use super::*;

    /// The runtime has one thread, so this would never end if the paused future parked it.
    #[tokio::test]
    async fn a_paused_future_waits_without_its_thread_and_misses_no_wake() {
        let pause = Arc::new(Pause::default());
        let (send_event, event) = oneshot::channel();
        let following = pause.clone();
        let follower = tokio::spawn(async move { following.run(event).await });
        yield_now().await;

        let ((say_held, held), (release, released)) = (oneshot::channel(), oneshot::channel());
        spawn_blocking(move || {
            let _paused = pause.hold();
            say_held.send(()).unwrap();
            released.blocking_recv()
        });
        held.await.unwrap();
        send_event.send(7).unwrap();
        for _ in 0..10 {
            yield_now().await;
        }
        assert!(!follower.is_finished());
        release.send(()).unwrap();
        assert_eq!(follower.await.unwrap(), Ok(7));
    }
}
