//! Which workers a request may go to.

use std::sync::Arc;

/// Narrows a request's candidates by worker name. The default admits all.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Filter {
    /// Only this worker, with no fallback.
    pub pin: Option<Arc<str>>,
    /// Only these workers.
    pub allow: Option<Arc<[Arc<str>]>>,
    /// None of these workers.
    pub avoid: Vec<Arc<str>>,
}

impl Filter {
    /// Whether `worker` meets all three conditions.
    #[inline]
    pub fn admits(&self, worker: &str) -> bool {
        let names = |name: &Arc<str>| **name == *worker;
        self.pin.as_ref().is_none_or(names)
            && self.allow.as_ref().is_none_or(|allow| allow.iter().any(names))
            && !self.avoid.iter().any(names)
    }

    /// Whether the filter sets no condition.
    #[inline]
    pub fn admits_all(&self) -> bool {
        self.pin.is_none() && self.allow.is_none() && self.avoid.is_empty()
    }
}
