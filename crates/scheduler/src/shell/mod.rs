//! A [`Pool`] behind one lock, on tokio's clock.

mod lock;
mod seat;
mod shared;
mod slices;

use std::sync::Arc;

use async_trait::async_trait;
use warmlane_core::{Decision, Layout};
use warmlane_indexer::CacheIndex;
use warmlane_selector::Policy;

pub use self::lock::LockHolds;
pub use self::seat::Seat;
use self::shared::Shared;
use crate::ask::{Ask, Refusal};
use crate::config::{Member, PoolConfig};
use crate::pool::Pool;
use crate::schedule::{Placement, Schedule};

/// A handle to one pool, for any number of tasks and threads.
///
/// Only a request that has to wait needs a tokio runtime, with its timers on. When a large index
/// is dropped, a short-lived thread frees its memory.
#[derive(Clone)]
pub struct Scheduler {
    shared: Arc<Shared>,
}

impl Scheduler {
    /// A pool without members.
    pub fn new(config: PoolConfig, policy: Box<dyn Policy>) -> Self {
        Self { shared: Shared::new(Pool::new(config, policy)) }
    }

    /// A pool that keeps its members' events in `index`.
    pub fn with_index(
        config: PoolConfig,
        policy: Box<dyn Policy>,
        index: Box<dyn CacheIndex>,
    ) -> Self {
        Self { shared: Shared::new(Pool::with_index(config, policy, index)) }
    }

    /// Adds a member, unavailable at first, for as long as its seat is kept.
    pub fn join(&self, member: Member) -> Seat {
        Seat::new(Arc::clone(&self.shared), self.shared.with_members(|pool| pool.join(member)))
    }

    /// See [`Pool::set_tenants`].
    pub fn set_tenants(&self, tenants: &[(String, u32)]) {
        self.shared.with(|pool, _| pool.set_tenants(tenants));
    }

    /// How many requests are waiting.
    pub fn queue_depth(&self) -> usize {
        self.shared.read(|pool| pool.queue_depth())
    }

    /// For how long the pool's lock has been held.
    pub fn lock_holds(&self) -> LockHolds {
        self.shared.lock_holds()
    }

    /// See [`Pool::saturation`].
    pub fn saturation(&self) -> Option<f64> {
        self.shared.read_fresh(|pool| pool.saturation())
    }
}

#[async_trait]
impl Schedule for Scheduler {
    fn layouts(&self) -> Arc<[Layout]> {
        self.shared.layouts()
    }

    fn has_capacity(&self) -> bool {
        self.shared.read(|pool| pool.has_capacity())
    }

    async fn schedule(&self, ask: &Ask) -> Result<Placement, Refusal> {
        self.shared.schedule(ask).await
    }

    fn query(&self, ask: &Ask) -> Result<Decision, Refusal> {
        self.shared.with(|pool, now| pool.query(ask, now))
    }
}

impl std::fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scheduler").finish_non_exhaustive()
    }
}
