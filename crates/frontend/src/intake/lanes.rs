//! Where requests are parsed and tokenized.
//!
//! Light work is done at once. The rest goes off the runtime's threads, in lanes by its size. Each
//! lane has turns of its own, so that work waits only behind work that is about as large.
//!
//! Most of the time for a prompt goes into the part that the tokenizer has not seen before, and only
//! the tokenizer knows how much that is. So a prompt starts in the lightest lane that may read its
//! body, and moves on if it turns out to be too much for that one.

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use http::StatusCode;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use warmlane_prompt::Effort;

use crate::error::ApiError;

const ANY: usize = usize::MAX;
/// The most that each lane takes.
const LANES: [Bounds; 5] = [
    // This is done at once, and holds up its thread's other streams for a few milliseconds at worst.
    Bounds { body: 1 << 20, rendered: 128 << 10, objects: 256, new_text: 16 << 10 },
    // Ordinary turns, however long their conversations.
    Bounds { body: 1 << 20, rendered: ANY, objects: 4096, new_text: 128 << 10 },
    // Long conversations that are new to this router.
    Bounds { body: 1 << 20, rendered: ANY, objects: 4096, new_text: ANY },
    // Prompts that fill the longest contexts, or bring images.
    Bounds { body: 4 << 20, rendered: ANY, objects: ANY, new_text: ANY },
    Bounds { body: ANY, rendered: ANY, objects: ANY, new_text: ANY },
];
/// Each turn takes several times its body's size in memory.
const MAX_TURNS: usize = 8;
/// The most threads that share the tokenizing of one prompt.
const MAX_THREADS_A_TURN: usize = 4;

/// What the time for some work on a request grows with.
struct Bounds {
    /// The bytes that are checked and hashed.
    body: usize,
    /// The bytes that are parsed and rendered, which leaves out a history that can be skipped.
    rendered: usize,
    /// The objects among those. Some templates look through all messages from each one.
    objects: usize,
    /// The bytes of text that are not in the tokenizer's cache.
    new_text: usize,
}

/// A place in [`LANES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane(usize);

impl Lane {
    const AT_ONCE: Self = Self(0);

    /// The first lane that takes a body of so many `bytes`.
    pub(super) fn for_body(bytes: usize) -> Self {
        Self(LANES.partition_point(|most| bytes > most.body))
    }

    /// The lane for a prompt that was too much for this one. Nothing is too much for the last.
    pub(super) fn next(self) -> Option<Self> {
        Some(Self(self.0 + 1)).filter(|next| next.0 < LANES.len())
    }

    fn effort(self) -> Effort {
        let Bounds { rendered, objects, new_text, .. } = LANES[self.0];
        Effort::default().with_max_size(rendered, objects).with_max_new_bytes(new_text)
    }
}

/// The turns of each lane. They are made on first use, since a frontend may be built outside the
/// runtime that serves it.
pub(crate) struct Lanes {
    threads: Option<NonZeroUsize>,
    turns: [OnceLock<Arc<Semaphore>>; LANES.len()],
}

impl Lanes {
    pub(crate) fn new(threads: Option<NonZeroUsize>) -> Self {
        Self { threads, turns: Default::default() }
    }

    /// Runs `task` in `lane`, and tells it what a tokenizer may do there.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        task: impl FnOnce(Effort) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let effort = lane.effort();
        if lane == Lane::AT_ONCE {
            return Ok(task(effort));
        }
        let effort = effort.with_threads(self.threads().min(MAX_THREADS_A_TURN));
        let turn = self.turns_of(lane).clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            task(effort)
        });
        done.await.map_err(|_| {
            let message = "the router failed while reading the request";
            ApiError::rejection(StatusCode::INTERNAL_SERVER_ERROR, "internal", message)
        })
    }

    fn threads(&self) -> usize {
        self.threads.map_or_else(|| Handle::current().metrics().num_workers(), NonZeroUsize::get)
    }

    fn turns_of(&self, lane: Lane) -> &Arc<Semaphore> {
        let turns = || Arc::new(Semaphore::new((self.threads() / 2).clamp(1, MAX_TURNS)));
        self.turns[lane.0].get_or_init(turns)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// The clock is paused, so the timeout comes at once if the work is left to wait.
    #[tokio::test(start_paused = true)]
    async fn ordinary_work_goes_ahead_while_heavier_work_has_every_turn() {
        let lanes = Lanes::new(None);
        let heavier = [Lane(2), Lane::for_body(2 << 20), Lane::for_body(20 << 20)];
        let _turns = heavier.map(|lane| lanes.turns_of(lane).try_acquire());
        for lane in heavier {
            assert!(lanes.run(lane, drop).now_or_never().is_none());
            assert_eq!(lanes.turns_of(lane).available_permits(), 0);
        }
        for lane in [Lane::for_body(400_000), Lane(1)] {
            let done =
                tokio::time::timeout(std::time::Duration::from_secs(1), lanes.run(lane, drop));
            assert!(matches!(done.await, Ok(Ok(()))));
        }
    }

    #[test]
    fn the_turns_follow_the_given_threads_or_else_the_runtimes() {
        for (given, threads, turns) in [(0, 1, 1), (0, 6, 3), (0, 20, 8), (6, 1, 3)] {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            let runtime = builder.worker_threads(threads).build().unwrap();
            let _entered = runtime.enter();
            let lanes = Lanes::new(NonZeroUsize::new(given));
            assert_eq!(lanes.turns_of(Lane(1)).available_permits(), turns);
        }
    }
}
