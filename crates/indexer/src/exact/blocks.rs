//! A slot's blocks, by the engine's id.

use warmlane_core::{EngineHash, Tier};

use super::pages::{Cell, Pages};
use super::table::{Key, Table};
use crate::runs::{Place, SMALL};

/// Pages of ids, with a table that finds them.
#[derive(Debug, Default)]
pub(super) struct Blocks {
    pub(super) pages: Pages,
    table: Table,
    /// The cell last found or filled. Engines store and evict a prompt's blocks in a row, so the
    /// next is usually its neighbour.
    last: Cell,
    /// The most blocks that it has had memory for since it last shrank.
    peak: usize,
}

impl Blocks {
    /// How many cache misses to overlap.
    pub(super) const PREFETCH: usize = 32;

    pub(super) fn len(&self) -> usize {
        self.pages.len()
    }

    /// Finds an id that is probably here.
    #[inline]
    pub(super) fn find(&mut self, id: EngineHash) -> Option<Cell> {
        let near = [self.last.0.wrapping_sub(1), self.last.0 + 1, self.last.0].map(Cell);
        let near = near.into_iter().find(|&cell| self.pages.holds(cell, id));
        self.last = near.or_else(|| self.search(id).ok())?;
        Some(self.last)
    }

    /// Finds an id, or gives the key to [`insert`](Self::insert) it with.
    #[inline]
    pub(super) fn search(&self, id: EngineHash) -> Result<Cell, Key> {
        let key = self.table.key(id);
        self.table.find(key, |cell| self.pages.holds(cell, id)).ok_or(key)
    }

    pub(super) fn prefetch(&self, ids: impl Iterator<Item = EngineHash>) {
        self.table.prefetch(ids);
    }

    /// Adds an id that is not here.
    #[inline]
    pub(super) fn insert(&mut self, key: Key, id: EngineHash, place: Place, tier: Tier) {
        self.last = self.pages.put(self.last, id, place, tier);
        if self.table.accepts(self.last) {
            self.table.insert(key, self.last);
        } else {
            self.rebuild_table(0);
        }
    }

    /// Makes room for `more` blocks in one step.
    pub(super) fn reserve(&mut self, more: usize) {
        self.peak = self.peak.max(self.len() + more);
        self.pages.reserve(more);
        if self.table.room() < more {
            self.rebuild_table(more);
        }
    }

    /// Gives memory back once a quarter of the blocks have gone.
    pub(super) fn shrink_if_sparse(&mut self) {
        let gone = self.peak.saturating_sub(self.len());
        if gone > SMALL.max(self.peak / 4) || self.pages.is_mostly_vacant() {
            self.pages.compact();
            self.rebuild_table(0);
            self.peak = self.len();
        }
    }

    #[inline(never)]
    fn rebuild_table(&mut self, more: usize) {
        self.table.reset(self.len() + more, self.pages.extent() + more);
        self.pages.cells().for_each(|(cell, id)| self.table.insert(self.table.key(id), cell));
    }
}
