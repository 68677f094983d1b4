//! A slot's engine ids, kept in the order of their prompts.

use std::cmp::Reverse;

use warmlane_core::{EngineHash, Tier};

use crate::RunIndex;
use crate::runs::{Place, RunId, SMALL, Stretch};

/// The cells in a page: one for each bit of a mask.
const CELLS: usize = u16::BITS as usize;

/// Where an id is kept: a page, and a position in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Cell(pub(super) u32);

impl Cell {
    /// Enough for a slot at its bound, with every block on a page of its own.
    pub(super) const LIMIT: usize = RunIndex::MAX_BLOCKS * CELLS;

    fn new(page: usize, position: usize) -> Self {
        Self((page * CELLS + position) as u32)
    }

    fn page(self) -> usize {
        self.0 as usize / CELLS
    }

    fn position(self) -> usize {
        self.0 as usize % CELLS
    }

    fn bit(self) -> u16 {
        1 << self.position()
    }
}

/// The ids of neighbouring places in one run.
#[derive(Clone, Debug)]
struct Page {
    run: RunId,
    /// The offset of its first cell.
    offset: u16,
    /// For each tier, the cells whose block is in it. A cell in no tier is vacant.
    tiers: [u16; 3],
    /// The cells that have left a tier since the last `settle`.
    leaving: u16,
    ids: [EngineHash; CELLS],
}

impl Page {
    fn occupied(&self) -> u16 {
        self.tiers[0] | self.tiers[1] | self.tiers[2]
    }

    fn place(&self, position: usize) -> Place {
        Place { run: self.run, offset: self.offset + position as u16 }
    }
}

#[derive(Debug, Default)]
pub(super) struct Pages {
    pages: Vec<Page>,
    vacant: Vec<u32>,
    /// The pages with cells that are leaving.
    unsettled: Vec<u32>,
    /// Occupied cells.
    len: usize,
}

impl Pages {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// One more than the highest cell.
    pub(super) fn extent(&self) -> usize {
        self.pages.len() * CELLS
    }

    /// Whether `cell`, which may be any number, is occupied by `id`.
    #[inline]
    pub(super) fn holds(&self, cell: Cell, id: EngineHash) -> bool {
        let holds =
            |page: &Page| page.ids[cell.position()] == id && page.occupied() & cell.bit() != 0;
        self.pages.get(cell.page()).is_some_and(holds)
    }

    pub(super) fn place(&self, cell: Cell) -> Place {
        self.pages[cell.page()].place(cell.position())
    }

    pub(super) fn is_in(&self, cell: Cell, tier: Tier) -> bool {
        self.pages[cell.page()].tiers[tier as usize] & cell.bit() != 0
    }

    /// Every occupied cell.
    pub(super) fn cells(&self) -> impl Iterator<Item = (Cell, EngineHash)> {
        self.pages.iter().enumerate().flat_map(|(number, page)| {
            let occupied = page.occupied();
            let positions = (0..CELLS).filter(move |position| occupied >> position & 1 != 0);
            positions.map(move |position| (Cell::new(number, position), page.ids[position]))
        })
    }

    /// The run of every page in use.
    pub(super) fn runs(&self) -> impl Iterator<Item = RunId> {
        self.pages.iter().filter(|page| page.occupied() != 0).map(|page| page.run)
    }

    /// Keeps a new id, on the page of `near` if that has a vacant cell for `place`.
    #[inline]
    pub(super) fn put(&mut self, near: Cell, id: EngineHash, place: Place, tier: Tier) -> Cell {
        let cell = self.vacancy(near.page(), place).unwrap_or_else(|| self.open_page(place));
        let page = &mut self.pages[cell.page()];
        page.ids[cell.position()] = id;
        page.tiers[tier as usize] |= cell.bit();
        self.len += 1;
        cell
    }

    #[inline]
    fn vacancy(&self, number: usize, place: Place) -> Option<Cell> {
        let page = self.pages.get(number)?;
        let position = usize::from(place.offset.wrapping_sub(page.offset));
        let fits = page.run == place.run && position < CELLS && page.occupied() != 0;
        (fits && page.occupied() >> position & 1 == 0).then(|| Cell::new(number, position))
    }

    fn open_page(&mut self, Place { run, offset }: Place) -> Cell {
        if let Some(number) = self.vacant.pop() {
            let page = &mut self.pages[number as usize];
            (page.run, page.offset) = (run, offset);
            return Cell::new(number as usize, 0);
        }
        self.reserve(1);
        let ids = [EngineHash::from_bits(0); CELLS];
        self.pages.push(Page { run, offset, tiers: [0; 3], leaving: 0, ids });
        Cell::new(self.pages.len() - 1, 0)
    }

    /// Makes room for `cells` more neighbouring cells. Doubling would waste too much.
    pub(super) fn reserve(&mut self, cells: usize) {
        let pages = cells.div_ceil(CELLS).saturating_sub(self.vacant.len());
        if self.pages.capacity() - self.pages.len() < pages {
            self.pages.reserve_exact(pages + self.pages.len() / 4);
        }
    }

    /// Adds an occupied cell's block to another tier.
    pub(super) fn enter(&mut self, cell: Cell, tier: Tier) {
        self.pages[cell.page()].tiers[tier as usize] |= cell.bit();
    }

    /// Takes a cell's block out of a tier that it is in. [`settle`](Self::settle) must follow
    /// before any other kind of change.
    #[inline]
    pub(super) fn leave(&mut self, cell: Cell, tier: Tier) {
        let page = &mut self.pages[cell.page()];
        if page.leaving == 0 {
            self.unsettled.push(cell.page() as u32);
        }
        page.leaving |= cell.bit();
        page.tiers[tier as usize] &= !cell.bit();
        self.len -= usize::from(page.occupied() & cell.bit() == 0);
    }

    /// Reports what has left, last place first, in whatever order it left; and frees empty pages.
    pub(super) fn settle(&mut self, mut left: impl FnMut(Stretch)) {
        self.unsettled.sort_unstable_by_key(|&page| Reverse(self.pages[page as usize].place(0)));
        for number in self.unsettled.drain(..) {
            let page = &mut self.pages[number as usize];
            while page.leaving != 0 {
                let above = page.leaving.leading_zeros() as usize;
                let len = (page.leaving << above).leading_ones() as usize;
                let first = CELLS - above - len;
                left(page.place(first).stretch(len));
                page.leaving &= (1 << first) - 1;
            }
            if page.occupied() == 0 {
                self.vacant.push(number);
            }
        }
        self.unsettled.shrink_to(SMALL.max(self.pages.len() / 4));
    }

    pub(super) fn is_mostly_vacant(&self) -> bool {
        self.vacant.len() > SMALL.max(self.pages.len() / 2)
    }

    /// Gives back the memory of vacant pages. This renumbers the cells.
    pub(super) fn compact(&mut self) {
        self.pages.retain(|page| page.occupied() != 0);
        self.pages.shrink_to_fit();
        (self.vacant, self.unsettled) = (Vec::new(), Vec::new());
    }
}
