//! Encodes several pieces of a text on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::thread;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::Encoder;
use crate::PromptError;

/// Less text than this is not worth waking a thread for.
const MIN_BYTES_A_THREAD: usize = 12 << 10;
const MAX_HELPERS: usize = 24;

/// One thread for each core, from the first long prompt on. A thread that is started for one prompt
/// often waits a millisecond for a core, while one that is woken gets an idle core at once.
static HELPERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let count = thread::available_parallelism().ok()?.get().min(MAX_HELPERS);
    ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "tokenizer".into()).build().ok()
});

/// How many of the helpers have a job.
static BUSY_HELPERS: AtomicUsize = AtomicUsize::new(0);

/// Takes one of `pool`'s threads, if one is idle. A prompt waits for each job that it has given out,
/// so none may queue behind another prompt's.
fn claim_helper(pool: &ThreadPool) -> bool {
    let one_more = |busy| (busy < pool.current_num_threads()).then_some(busy + 1);
    BUSY_HELPERS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok()
}

impl Encoder {
    /// The ids of each of `pieces`, in their order, from up to so many `threads`.
    pub(crate) fn encode_each(
        &self,
        pieces: &[&str],
        threads: usize,
    ) -> Vec<Result<Vec<u32>, PromptError>> {
        let results = Vec::from_iter(pieces.iter().map(|_| OnceLock::new()));
        let next = AtomicUsize::new(0);
        // Each thread takes the next piece, so one that starts late only does less.
        let work = || {
            let take =
                || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&at| at < pieces.len());
            while let Some(at) = take() {
                let mut ids = Vec::new();
                _ = results[at].set(self.encode_into(pieces[at], &mut ids).map(|()| ids));
            }
        };
        let bytes: usize = pieces.iter().map(|piece| piece.len()).sum();
        let helpers = threads.min(pieces.len()).min(bytes / MIN_BYTES_A_THREAD).saturating_sub(1);
        match (helpers > 0).then(|| HELPERS.as_ref()).flatten() {
            Some(pool) => pool.in_place_scope(|scope| {
                for _ in (0..helpers).take_while(|_| claim_helper(pool)) {
                    scope.spawn(|_| {
                        work();
                        BUSY_HELPERS.fetch_sub(1, Ordering::Relaxed);
                    });
                }
                work();
            }),
            None => work(),
        }
        results
            .into_iter()
            .map(|ids| ids.into_inner().unwrap_or(Err(PromptError::Encode)))
            .collect()
    }
}
