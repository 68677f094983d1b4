//! A slot's blocks, by the engine's id.

use warmlane_core::{EngineHash, Tier};

use super::pages::{CELLS, Cell, Pages};
use super::successor::Successor;
use super::table::{LOOKAHEAD, Table};
use crate::Step;
use crate::runs::{Place, SMALL, Stretch};

/// Pages of ids, with a table that finds them.
///
/// Engines store and evict a prompt's blocks in a row, so it looks beside the last one first.
#[derive(Debug, Default)]
pub(super) struct Blocks {
    pub(super) pages: Pages,
    table: Table,
    successor: Option<Box<Successor>>,
    /// The cell that the next new block probably follows.
    tip: Cell,
    /// The cell that the next removal or copy probably lies beside.
    found: Cell,
    /// The most blocks that it has had memory for since it last shrank.
    peak: usize,
}

impl Blocks {
    /// No blocks, and a table with room for `blocks` that are spread over `cells`.
    pub(super) fn with_capacity(blocks: usize, cells: usize) -> Self {
        let mut table = Table::default();
        table.reset(blocks, cells);
        Self { table, peak: blocks, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.pages.len()
    }

    /// Starts to load what a search for `id` will read.
    #[inline]
    pub(super) fn prefetch(&self, id: EngineHash) {
        self.table.prefetch(id);
    }

    #[inline]
    pub(super) fn search(&self, id: EngineHash) -> Option<Cell> {
        self.table.find(id, |cell| self.pages.holds(cell, id))
    }

    /// Finds the block that new ones are about to follow.
    pub(super) fn find_parent(&mut self, id: EngineHash) -> Option<Place> {
        if !self.pages.holds(self.tip, id) {
            self.tip = self.search(id)?;
        }
        Some(self.pages.place(self.tip))
    }

    /// Finds the next of a series of ids.
    #[inline]
    pub(super) fn find(&mut self, id: EngineHash) -> Option<Cell> {
        let beside = [self.found.0.wrapping_sub(1), self.found.0 + 1].map(Cell);
        let beside = beside.into_iter().find(|&cell| self.pages.holds(cell, id));
        self.found = beside.or_else(|| self.search(id))?;
        Some(self.found)
    }

    /// Takes out of `tier` the leading `ids` that lie in a row beside the one last found and have
    /// just one copy. Returns how many.
    #[inline]
    pub(super) fn leave_beside_found(&mut self, ids: &[EngineHash], tier: Tier) -> usize {
        let (left, last) = self.pages.leave_beside(self.found, ids, tier);
        self.found = last;
        // Prefetch for the searches to come. If no id lay beside the last, the removals are
        // shuffled and each will need a search. Otherwise only the first id of each page will.
        let searched_soon = if left == 0 { LOOKAHEAD } else { left + 2 * CELLS };
        if let Some(&id) = ids.get(searched_soon) {
            self.prefetch(id);
        }
        if left > 0
            && let Some(&id) = ids.get(left + CELLS)
            && let Some(cell) = self.table.find(id, |_| true)
        {
            self.pages.prefetch(cell);
        }
        left
    }

    /// Adds an id that is not here.
    pub(super) fn insert(&mut self, id: EngineHash, place: Place, tier: Tier) {
        let vacant = self.pages.vacancies(self.tip, place);
        self.tip = vacant.map_or_else(|| self.pages.open(place), |(cell, _)| cell);
        self.pages.fill(self.tip, &[(id, ())], tier);
        if self.table.room(self.tip) > 0 {
            self.table.insert(self.tip, &[id]);
            self.tell_successor(self.tip, 1);
        } else {
            self.rebuild_table(0);
        }
    }

    /// The quick way to insert: adds leading `blocks` at the places of `stretch` for as long as
    /// they are clearly new and fit on the page last filled. Returns how many.
    #[inline]
    pub(super) fn append<T>(
        &mut self,
        blocks: &[(EngineHash, T)],
        stretch: Stretch,
        tier: Tier,
    ) -> usize {
        let Some((first, vacant)) = self.pages.vacancies(self.tip, stretch.first()) else {
            return 0;
        };
        let most = stretch.len().min(vacant).min(self.table.room(first));
        let added = self.table.insert_new(first, blocks, most);
        if added > 0 {
            self.pages.fill(first, &blocks[..added], tier);
            self.tell_successor(first, added);
            self.tip = Cell(first.0 + added as u32 - 1);
        }
        added
    }

    /// Makes room for `more` blocks in one step.
    pub(super) fn reserve(&mut self, more: usize) {
        self.peak = self.peak.max(self.len() + more);
        self.build_successor(more);
        if self.table.room(Cell::default()) < more {
            self.rebuild_table(more);
        }
    }

    /// Works on the next table, in proportion to the `stored` blocks that are about to come.
    fn build_successor(&mut self, stored: usize) {
        let due = || Successor::if_due(&self.table, &self.pages).map(Box::new);
        let Some(mut successor) = self.successor.take().or_else(due) else { return };
        match successor.build(&self.pages, stored) {
            Some(Step::More) => self.successor = Some(successor),
            Some(Step::Done) => self.table = successor.table,
            None => {}
        }
    }

    #[inline]
    fn tell_successor(&mut self, first: Cell, filled: usize) {
        if let Some(successor) = &mut self.successor
            && successor.enter(first, self.pages.ids(first, filled)).is_none()
        {
            self.successor = None;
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
        self.successor = None;
        self.table.reset(self.len() + more, self.pages.extent() + more);
        for (first, ids) in self.pages.rows_on(0..self.pages.count()) {
            self.table.insert(first, ids);
        }
    }
}
