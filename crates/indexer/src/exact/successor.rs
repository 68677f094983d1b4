//! Building a large table's replacement bit by bit, while the old one still answers.

use warmlane_core::EngineHash;

use super::pages::{CELLS, Cell, Pages};
use super::table::Table;
use crate::Step;

/// Up to this many blocks, a table is built in one step, which takes under a millisecond.
const BUILT_AT_ONCE: usize = 1 << 15;
/// The building begins when the old table has room for less than this part of the blocks.
const HEADROOM: usize = 4;
/// The cells that are entered for each block stored. Writing the new table's memory takes a 16th
/// of the blocks at this pace, and entering full pages another, which is well within the headroom.
const PACE: usize = 16;

/// The table that will take over when the present one is full.
#[derive(Debug)]
pub(super) struct Successor {
    pub(super) table: Table,
    /// The pages before this one are entered.
    next_page: usize,
}

impl Successor {
    /// A successor for `table`, if it is time for one.
    pub(super) fn if_due(table: &Table, pages: &Pages) -> Option<Self> {
        let is_due =
            pages.len() > BUILT_AT_ONCE && table.room(Cell::default()) < pages.len() / HEADROOM;
        is_due.then(|| Self {
            table: Table::uninitialized(pages.len(), pages.extent()),
            next_page: 0,
        })
    }

    /// Does as much of the building as `stored` new blocks call for. Gives `None` if the blocks have
    /// outgrown the new table.
    pub(super) fn build(&mut self, pages: &Pages, stored: usize) -> Option<Step> {
        if !self.table.initialize(2 * PACE * stored) {
            return Some(Step::More);
        }
        // Sparse pages are passed faster, so that the pace holds in blocks.
        let sparseness = pages.extent() / pages.len().max(1);
        let more_pages = (PACE * stored * sparseness).div_ceil(CELLS);
        let numbers = self.next_page..pages.count().min(self.next_page + more_pages);
        self.next_page = numbers.end;
        for (first, ids) in pages.rows_on(numbers) {
            self.enter(first, ids)?;
        }
        Some(if self.next_page < pages.count() { Step::More } else { Step::Done })
    }

    /// Follows the filling of the cells from `first` on. Gives `None` if there is no room for them.
    pub(super) fn enter(&mut self, first: Cell, ids: &[EngineHash]) -> Option<()> {
        if first.page() >= self.next_page {
            return Some(());
        }
        if self.table.room(first) < ids.len() {
            return None;
        }
        self.table.insert(first, ids);
        Some(())
    }
}
