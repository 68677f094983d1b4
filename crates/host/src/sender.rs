//! What every attempt of every request works with.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Semaphore;
use warmlane_core::PoolRole;
use warmlane_fleet::Pools;

use crate::guard::Reporters;
use crate::order::SkipRule;
use crate::serve::Job;

/// The most clean-ups of stranded KV blocks that run at once.
const MAX_CLEAN_UPS: usize = 1024;

/// The backend, those who hear of each request, and the rules for prefill and decode pools.
pub(crate) struct Sender<B> {
    pub(crate) backend: Arc<B>,
    pub(crate) reporters: Reporters,
    pub(crate) skip: Option<SkipRule>,
    pub(crate) clean_ups: Arc<Semaphore>,
    /// Whether the next tie between a model's two sides goes to the prefill and decode pools.
    split_next_tie: AtomicBool,
}

impl<B> Sender<B> {
    pub(crate) fn new(backend: B) -> Self {
        Self {
            backend: Arc::new(backend),
            reporters: Reporters::default(),
            skip: None,
            clean_ups: Arc::new(Semaphore::new(MAX_CLEAN_UPS)),
            split_next_tie: AtomicBool::new(false),
        }
    }

    /// Whether `job` goes to the prefill and decode pools rather than to the aggregated one. The two
    /// sides take turns on a tie.
    pub(crate) fn splits<R>(&self, pools: &Pools, job: &Job<R>) -> bool {
        prefers_split(pools, job)
            .unwrap_or_else(|| self.split_next_tie.fetch_not(Ordering::Relaxed))
    }

    /// What [`splits`](Self::splits) would say, without taking a turn.
    pub(crate) fn would_split<R>(&self, pools: &Pools, job: &Job<R>) -> bool {
        prefers_split(pools, job).unwrap_or_else(|| self.split_next_tie.load(Ordering::Relaxed))
    }
}

/// Where a model has both sides, the one with more of the prompt cached wins. `None` is a tie.
fn prefers_split<R>(pools: &Pools, job: &Job<R>) -> Option<bool> {
    if job.is_pinned() {
        return Some(job.pinned_role != PoolRole::Aggregated);
    }
    if pools.get(PoolRole::Decode).is_none() {
        return Some(false);
    }
    let cached = |role| Some(pools.get(role)?.query(&job.ask).ok()?.chosen_tokens());
    let Some(aggregated) = cached(PoolRole::Aggregated) else { return Some(true) };
    if !job.splittable {
        return Some(false);
    }
    match cached(PoolRole::Decode).and(cached(PoolRole::Prefill)) {
        None => Some(false),
        Some(split) if split == aggregated => None,
        Some(split) => Some(split > aggregated),
    }
}
