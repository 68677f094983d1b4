//! Where requests are parsed and tokenized.
//!
//! Light work is done at once. The rest goes off the runtime's threads, in lanes by its size. Each
//! lane has turns of its own, so that work waits only behind work that is about as large.
//!
//! Most of the time for a prompt goes into the text that the tokenizer has not seen before, and only
//! the tokenizer knows how much that is. So a prompt that turns out to have too much for its lane
//! moves on to the next.

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use http::StatusCode;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use warmlane_engines::Call;
use warmlane_prompt::Effort;

use crate::error::ApiError;

const ANY: usize = usize::MAX;
/// The most that each lane takes.
const LANES: [Bounds; 5] = [
    // This is done at once, and holds up its thread's other streams for a few milliseconds at worst.
    Bounds { bytes: 128 << 10, objects: 256, new_bytes: 16 << 10 },
    // Ordinary turns, however long their conversations.
    Bounds { bytes: 1 << 20, objects: 4096, new_bytes: 128 << 10 },
    // Long conversations that are new to this router.
    Bounds { bytes: 1 << 20, objects: 4096, new_bytes: ANY },
    // Prompts that fill the longest contexts, or bring images.
    Bounds { bytes: 4 << 20, objects: ANY, new_bytes: ANY },
    Bounds { bytes: ANY, objects: ANY, new_bytes: ANY },
];
/// Each turn takes several times its body's size in memory.
const MAX_TURNS: usize = 8;
/// The most threads that share the tokenizing of one prompt.
const MAX_THREADS_A_TURN: usize = 4;

/// What the time for some work on a request grows with.
struct Bounds {
    bytes: usize,
    /// The objects in a conversation and its tools. Some templates look through all messages from each one.
    objects: usize,
    /// The text that is not in the tokenizer's cache.
    new_bytes: usize,
}

/// A place in [`LANES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane(usize);

impl Lane {
    const AT_ONCE: Self = Self(0);

    pub(super) fn to_parse(bytes: usize) -> Self {
        Self::first_for(bytes, 0)
    }

    pub(super) fn to_tokenize(call: &Call) -> Self {
        let by_size = Self::to_parse(call.body_len());
        // Counting takes time too.
        if LANES[by_size.0].objects == ANY {
            return by_size;
        }
        let lists = ["messages", "input", "tools"].map(|key| call.body().get(key));
        Self::first_for(call.body_len(), lists.into_iter().flatten().map(count_objects).sum())
    }

    /// The lane for a prompt that has too much new text for this one. The last takes any.
    pub(super) fn next(self) -> Option<Self> {
        (LANES[self.0].new_bytes != ANY).then_some(Self(self.0 + 1))
    }

    fn first_for(bytes: usize, objects: usize) -> Self {
        Self(LANES.partition_point(|most| bytes > most.bytes || objects > most.objects))
    }
}

/// Counts the braces that a key follows. Within a string, a quote has a backslash before it.
fn count_objects(json: &str) -> usize {
    let opens_object = |&brace: &usize| json[brace + 1..].trim_ascii_start().starts_with('"');
    memchr::memchr_iter(b'{', json.as_bytes()).filter(opens_object).count()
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
        let effort = Effort::default().with_max_new_bytes(LANES[lane.0].new_bytes);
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
    use http::HeaderMap;
    use serde_json::json;
    use warmlane_engines::Api;

    use super::*;

    fn chat(messages: usize, bytes_each: usize) -> Lane {
        let message = json!({"role": "user", "content": "a".repeat(bytes_each)});
        let body = json!({"messages": vec![message; messages]}).to_string();
        Lane::to_tokenize(&Call::new(Api::Chat, HeaderMap::new(), body.into()).unwrap())
    }

    /// The clock is paused, so the timeout comes at once if the work is left to wait.
    #[tokio::test(start_paused = true)]
    async fn ordinary_work_goes_ahead_while_heavier_work_has_every_turn() {
        let lanes = Lanes::new(None);
        let cold = chat(1, 400_000).next().unwrap();
        let heavier = [Lane::to_parse(20 << 20), Lane::to_parse(2 << 20), chat(5000, 1), cold];
        let _turns = heavier.map(|lane| lanes.turns_of(lane).try_acquire());
        for lane in heavier {
            assert!(lanes.run(lane, drop).now_or_never().is_none());
            assert_eq!(lanes.turns_of(lane).available_permits(), 0);
            assert_eq!(lane.next(), None);
        }
        for lane in [chat(1, 10), chat(1, 400_000), chat(2000, 100)] {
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
