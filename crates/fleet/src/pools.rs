//! The schedulers that serve one model.

use std::fmt;
use std::sync::Arc;

use warmlane_core::{EngineKind, Layout, PoolRole};
use warmlane_scheduler::Schedule;

/// One scheduler for each role that a model's workers play.
#[derive(Clone, Default)]
pub struct Pools {
    pools: Vec<(PoolRole, Arc<dyn Schedule>)>,
}

impl Pools {
    /// Adds the pool for `role`, in place of any other.
    #[must_use]
    pub fn with(mut self, role: PoolRole, pool: Arc<dyn Schedule>) -> Self {
        self.pools.retain(|(held, _)| *held != role);
        self.pools.push((role, pool));
        self
    }

    /// The pool for `role`.
    pub fn get(&self, role: PoolRole) -> Option<&dyn Schedule> {
        self.pools.iter().find(|(held, _)| *held == role).map(|(_, pool)| &**pool)
    }

    /// Whether the pool for `role` has an available worker, even a busy one.
    pub fn has(&self, role: PoolRole) -> bool {
        self.get(role).is_some_and(Schedule::has_capacity)
    }

    /// Whether the available workers can serve a request. SGLang's decode workers can do so only
    /// with a prefill worker.
    pub fn can_serve(&self) -> bool {
        let decodes_alone = |pool: &dyn Schedule| {
            pool.layouts().iter().any(|layout| layout.engine() != EngineKind::Sglang)
        };
        let has_prompts_computed =
            || self.has(PoolRole::Prefill) || self.get(PoolRole::Decode).is_some_and(decodes_alone);
        self.has(PoolRole::Aggregated) || self.has(PoolRole::Decode) && has_prompts_computed()
    }

    /// Each distinct layout among the pools' workers.
    pub fn layouts(&self) -> Vec<Layout> {
        let mut layouts = Vec::new();
        for (_, pool) in &self.pools {
            layouts.extend_from_slice(&pool.layouts());
        }
        layouts.sort_unstable();
        layouts.dedup();
        layouts
    }
}

impl fmt::Debug for Pools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.pools.iter().map(|(role, _)| role)).finish()
    }
}
