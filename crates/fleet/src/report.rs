//! A worker as the admin API and `doctor` show it.

use std::sync::Arc;

use warmlane_core::{BlockSize, PoolRole};

use crate::{EventCounts, Facts, Problem, State};

/// A worker at one moment, with its ranks added up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The worker's name.
    pub name: Arc<str>,
    /// The worker's URL.
    pub url: String,
    /// The part of each request that the worker serves.
    pub role: PoolRole,
    /// Whether the worker gets new requests.
    pub state: State,
    /// What discovery found, once the worker has answered.
    pub facts: Option<Arc<Facts>>,
    /// The block size in use.
    pub block_size: Option<BlockSize>,
    /// Whether the worker's index comes from its events alone.
    pub exact: bool,
    /// Whether an engine tokenizes the worker's prompts, in place of the router.
    pub engine_tokenizes: bool,
    /// The requests booked there.
    pub active_requests: u32,
    /// The KV blocks that those requests occupy.
    pub active_blocks: f64,
    /// The prompt tokens of those requests that are still to be computed.
    pub prefill_tokens: u64,
    /// The blocks that the router believes the worker has cached.
    pub indexed_blocks: usize,
    /// What the worker's event streams have carried.
    pub events: EventCounts,
    /// What keeps cache routing from working on the worker.
    pub problems: Vec<Problem>,
}
