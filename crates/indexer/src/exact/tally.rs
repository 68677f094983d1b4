//! Counts for the few things that there is more than one of.

use std::hash::Hash;

use foldhash::HashMap;

use crate::runs::shrink_if_sparse;

/// A count for each key, where zero takes no memory.
#[derive(Debug)]
pub(super) struct Tally<K>(HashMap<K, u32>);

impl<K: Eq + Hash> Tally<K> {
    pub(super) fn new() -> Self {
        Self(HashMap::default())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get(&self, key: K) -> u32 {
        self.0.get(&key).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, key: K, more: u32) {
        let count = self.0.entry(key).or_default();
        *count = count.saturating_add(more);
    }

    /// Lowers a count by one. Returns false if it was zero.
    #[inline]
    pub(super) fn take_one(&mut self, key: K) -> bool {
        match self.0.get_mut(&key) {
            None => return false,
            Some(1) => self.reset(key),
            Some(count) => *count -= 1,
        }
        true
    }

    pub(super) fn reset(&mut self, key: K) {
        self.0.remove(&key);
        shrink_if_sparse(&mut self.0);
    }
}
