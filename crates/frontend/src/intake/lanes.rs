//! Where requests are parsed and tokenized.
//!
//! Light work is done at once. The rest goes off the runtime's threads, in lanes by its size. Each
//! lane has turns of its own, so that work waits only behind work that is about as large.

use std::sync::{Arc, OnceLock};

use http::StatusCode;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use warmlane_engines::Call;

use crate::error::ApiError;

/// More work than this could hold up other streams for several milliseconds.
const LIGHT: Work = Work { bytes: 128 << 10, objects: 256 };
/// The most work that each lane takes. The first is for ordinary prompts, however long their
/// conversations, and the second for those that fill the longest contexts or bring images.
const LANES: [Work; 3] = [
    Work { bytes: 1 << 20, objects: 4096 },
    Work { bytes: 4 << 20, objects: usize::MAX },
    Work { bytes: usize::MAX, objects: usize::MAX },
];
/// Each turn takes several times its body's size in memory.
const MAX_TURNS: usize = 8;

/// What the time for some work on a request grows with.
#[derive(Clone, Copy)]
pub(super) struct Work {
    bytes: usize,
    /// The objects in a conversation. Some templates look through all messages from each one.
    objects: usize,
}

impl Work {
    pub(super) fn to_parse(bytes: usize) -> Self {
        Self { bytes, objects: 0 }
    }

    pub(super) fn to_tokenize(call: &Call) -> Self {
        let mut work = Self::to_parse(call.body_len());
        // Counting takes time too, and changes nothing past the first lane.
        if work.is_within(LANES[0]) {
            let conversations = ["messages", "input"].map(|key| call.body().get(key));
            work.objects = conversations.into_iter().flatten().map(count_objects).sum();
        }
        work
    }

    fn is_within(self, most: Self) -> bool {
        self.bytes <= most.bytes && self.objects <= most.objects
    }
}

/// Counts the braces that a key follows. Within a string, a quote has a backslash before it.
fn count_objects(json: &str) -> usize {
    json.split('{').skip(1).filter(|rest| rest.trim_ascii_start().starts_with('"')).count()
}

/// The turns of each lane. They are made on first use, since a frontend may be built outside the
/// runtime that serves it.
#[derive(Default)]
pub(crate) struct Lanes([OnceLock<Arc<Semaphore>>; LANES.len()]);

impl Lanes {
    /// Runs `task`, which is so much `work`.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: Work,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        if work.is_within(LIGHT) {
            return Ok(task());
        }
        let turn = self.turns_for(work).clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            task()
        });
        done.await.map_err(|_| {
            let message = "the router failed while reading the request";
            ApiError::rejection(StatusCode::INTERNAL_SERVER_ERROR, "internal", message)
        })
    }

    fn turns_for(&self, work: Work) -> &Arc<Semaphore> {
        let lane = LANES.partition_point(|&most| !work.is_within(most));
        self.0[lane].get_or_init(|| {
            let threads = Handle::current().metrics().num_workers();
            Arc::new(Semaphore::new((threads / 2).clamp(1, MAX_TURNS)))
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use http::HeaderMap;
    use serde_json::json;
    use warmlane_engines::Api;

    use super::*;

    fn chat(messages: usize, bytes_each: usize) -> Work {
        let message = json!({"role": "user", "content": "a".repeat(bytes_each)});
        let body = json!({"messages": vec![message; messages]}).to_string();
        Work::to_tokenize(&Call::new(Api::Chat, HeaderMap::new(), body.into()).unwrap())
    }

    /// The clock is paused, so the timeout comes at once if the work is left to wait.
    #[tokio::test(start_paused = true)]
    async fn ordinary_work_goes_ahead_while_heavier_work_has_every_turn() {
        let lanes = Lanes::default();
        let heavier = [Work::to_parse(20 << 20), Work::to_parse(2 << 20), chat(5000, 1)];
        let _turns = heavier.map(|work| lanes.turns_for(work).try_acquire());
        for work in heavier {
            assert!(lanes.run(work, || ()).now_or_never().is_none());
            assert_eq!(lanes.turns_for(work).available_permits(), 0);
        }
        for work in [chat(1, 10), chat(1, 400_000), chat(2000, 100)] {
            let done =
                tokio::time::timeout(std::time::Duration::from_secs(1), lanes.run(work, || ()));
            assert!(matches!(done.await, Ok(Ok(()))));
        }
    }

    #[test]
    fn the_turns_follow_the_runtimes_threads() {
        for (threads, turns) in [(1, 1), (6, 3), (20, 8)] {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            let runtime = builder.worker_threads(threads).build().unwrap();
            let _entered = runtime.enter();
            assert_eq!(Lanes::default().turns_for(LANES[0]).available_permits(), turns);
        }
    }
}
