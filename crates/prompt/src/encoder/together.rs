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
static HELPERS: LazyLock<Option<Helpers>> =
    LazyLock::new(|| Helpers::start(thread::available_parallelism().ok()?.get().min(MAX_HELPERS)));

struct Helpers {
    pool: ThreadPool,
    /// How many of them have a job.
    busy: AtomicUsize,
}

impl Helpers {
    fn start(count: usize) -> Option<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "tokenizer".into());
        Some(Self { pool: pool.build().ok()?, busy: AtomicUsize::new(0) })
    }

    /// Does `work` on this thread, and at the same time on up to `wanted` helpers. This waits for each
    /// job that it has given out, so only idle helpers get one: none may queue behind another prompt's.
    fn share(&self, wanted: usize, work: impl Fn() + Sync) {
        let one_more = |busy| (busy < self.pool.current_num_threads()).then_some(busy + 1);
        let claim = || self.busy.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more);
        let claimed = (0..wanted).take_while(|_| claim().is_ok()).count();
        self.pool.in_place_scope(|scope| {
            for _ in 0..claimed {
                scope.spawn(|_| {
                    work();
                    self.busy.fetch_sub(1, Ordering::Relaxed);
                });
            }
            work();
        });
    }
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
        let wanted = threads.min(pieces.len()).min(bytes / MIN_BYTES_A_THREAD).saturating_sub(1);
        match (wanted > 0).then(|| HELPERS.as_ref()).flatten() {
            Some(helpers) => helpers.share(wanted, work),
            None => work(),
        }
        results
            .into_iter()
            .map(|ids| ids.into_inner().unwrap_or(Err(PromptError::Encode)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn work_goes_on_without_a_helper_that_is_busy() {
        let helpers = Helpers::start(1).unwrap();
        let threads_used = || {
            let count = AtomicUsize::new(0);
            helpers.share(3, || _ = count.fetch_add(1, Ordering::Relaxed));
            count.into_inner()
        };
        let (begun, may_end) = (Barrier::new(3), Barrier::new(3));
        let meanwhile = thread::scope(|scope| {
            scope.spawn(|| helpers.share(1, || _ = (begun.wait(), may_end.wait())));
            begun.wait();
            (threads_used(), may_end.wait()).0
        });
        assert_eq!((meanwhile, threads_used()), (1, 2));
    }
}
