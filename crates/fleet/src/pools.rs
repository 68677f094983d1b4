//! The schedulers that serve one model.

use std::fmt;
use std::sync::Arc;

use warmlane_core::{EngineKind, Layout, PoolRole};
use warmlane_scheduler::Schedule;

/// One scheduler for each role that a model's workers play.
#[derive(Clone, Default)]
pub struct Pools {
    pools: Vec<(PoolRole, Arc<dyn Schedule>)>,
    /// Finds the model's pools as they are now, if these came from a fleet.
    look_up: Option<Arc<LookUp>>,
}

type LookUp = dyn Fn() -> Option<Pools> + Send + Sync;

impl Pools {
    /// Adds the pool for `role`, in place of any other.
    #[must_use]
    pub fn with(mut self, role: PoolRole, pool: Arc<dyn Schedule>) -> Self {
        self.pools.retain(|(held, _)| *held != role);
        self.pools.push((role, pool));
        self
    }

    pub(crate) fn found_by(look_up: impl Fn() -> Option<Self> + Send + Sync + 'static) -> Self {
        Self { pools: Vec::new(), look_up: Some(Arc::new(look_up)) }
    }

    /// The pools that have taken the place of these, if the fleet has changed since they were looked up.
    /// A request that finds no worker here may find one there, as when a worker has changed its role.
    pub fn successor(&self) -> Option<Self> {
        let look_up = self.look_up.as_ref()?;
        look_up()
            .filter(|now| now.look_up.as_ref().is_some_and(|other| !Arc::ptr_eq(other, look_up)))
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
