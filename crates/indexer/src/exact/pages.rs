//! A slot's engine ids, kept in the order of their prompts.

use std::ops::Range;

use prefetch_index::prefetch_index;
use warmlane_core::{EngineHash, Tier};

use crate::RunIndex;
use crate::runs::{Place, RunId, SMALL, Stretch};

/// One bit for each cell of a page.
type Mask = u32;
pub(super) const CELLS: usize = Mask::BITS as usize;

/// The pages in one slice of an export or of a drop. With a cache miss or two for each, that is
/// about a tenth of a millisecond.
pub(super) const SLICE_PAGES: usize = 128;

/// Where an id is kept: a page, and a position in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Cell(pub(super) u32);

impl Cell {
    /// Enough for a slot at its bound, with every block on a page of its own.
    pub(super) const LIMIT: usize = RunIndex::MAX_BLOCKS * CELLS;

    fn new(page: usize, position: usize) -> Self {
        Self((page * CELLS + position) as u32)
    }

    pub(super) fn page(self) -> usize {
        self.0 as usize / CELLS
    }

    fn position(self) -> usize {
        self.0 as usize % CELLS
    }

    fn bit(self) -> Mask {
        1 << self.position()
    }
}

/// The mask of `len` positions from `first` on.
fn mask(first: usize, len: usize) -> Mask {
    (((1_u64 << len) - 1) << first) as Mask
}

/// The ranges of positions that a mask has, lowest first.
fn rows(mut cells: Mask) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let first = cells.trailing_zeros();
        let (first, len) = (first as usize, cells.checked_shr(first)?.trailing_ones() as usize);
        cells &= !mask(first, len);
        Some(first..first + len)
    })
}

/// The ids of neighbouring places in one run.
#[derive(Clone, Debug)]
struct Page {
    run: RunId,
    /// The offset of its first cell.
    offset: u16,
    /// For each tier, the cells whose block is in it. A cell in no tier is vacant.
    tiers: [Mask; 3],
    /// The cells that may have several copies in some tier.
    repeated: Mask,
    /// The cells that have left a tier since the last `flush_removals`.
    leaving: Mask,
    ids: [EngineHash; CELLS],
}

impl Page {
    fn occupied(&self) -> Mask {
        self.tiers[0] | self.tiers[1] | self.tiers[2]
    }

    fn place(&self, position: usize) -> Place {
        Place { run: self.run, offset: self.offset + position as u16 }
    }
}

#[derive(Debug, Default)]
pub(super) struct Pages {
    #[expect(
        clippy::vec_box,
        reason = "growing copies no page, and leaves no room for unused ones"
    )]
    pages: Vec<Box<Page>>,
    vacant: Vec<u32>,
    /// The pages with cells that are leaving.
    unflushed: Vec<u32>,
    /// Occupied cells.
    len: usize,
}

impl Pages {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The number of pages, vacant ones included.
    pub(super) fn count(&self) -> usize {
        self.pages.len()
    }

    /// One more than the highest cell.
    pub(super) fn extent(&self) -> usize {
        self.pages.len() * CELLS
    }

    /// Whether `cell`, which may be any number, is occupied by `id`.
    #[inline]
    pub(super) fn holds(&self, cell: Cell, id: EngineHash) -> bool {
        let Some(page) = self.pages.get(cell.page()) else { return false };
        page.ids[cell.position()] == id && page.occupied() & cell.bit() != 0
    }

    /// Starts to load the page of `cell`, which may be any number.
    pub(super) fn prefetch(&self, cell: Cell) {
        if let Some(page) = self.pages.get(cell.page()) {
            for position in (0..=CELLS).step_by(8) {
                prefetch_index(&page.ids[..], position);
            }
        }
    }

    /// The ids in `len` cells of one page.
    pub(super) fn ids(&self, first: Cell, len: usize) -> &[EngineHash] {
        &self.pages[first.page()].ids[first.position()..][..len]
    }

    pub(super) fn place(&self, cell: Cell) -> Place {
        self.pages[cell.page()].place(cell.position())
    }

    pub(super) fn is_in(&self, cell: Cell, tier: Tier) -> bool {
        self.pages[cell.page()].tiers[tier as usize] & cell.bit() != 0
    }

    pub(super) fn may_be_repeated(&self, cell: Cell) -> bool {
        self.pages[cell.page()].repeated & cell.bit() != 0
    }

    pub(super) fn mark_repeated(&mut self, cell: Cell) {
        self.pages[cell.page()].repeated |= cell.bit();
    }

    /// Every row of occupied cells on the pages with these `numbers`: the first cell, and the ids.
    pub(super) fn rows_on(
        &self,
        numbers: Range<usize>,
    ) -> impl Iterator<Item = (Cell, &[EngineHash])> {
        numbers.clone().zip(&self.pages[numbers]).flat_map(|(number, page)| {
            rows(page.occupied()).map(move |row| (Cell::new(number, row.start), &page.ids[row]))
        })
    }

    /// The run of every page in use.
    pub(super) fn runs(&self) -> impl Iterator<Item = RunId> {
        self.pages.iter().filter(|page| page.occupied() != 0).map(|page| page.run)
    }

    /// Takes off the last `most` pages. Both parts are then good only for their
    /// [`runs`](Self::runs) and their [`count`](Self::count).
    pub(super) fn dismantle(&mut self, most: usize) -> Self {
        let kept = self.pages.len().saturating_sub(most);
        Self { pages: self.pages.drain(kept..).collect(), ..Self::default() }
    }

    /// The cell for `place` on the page of `near`, with how many from there on are vacant.
    #[inline]
    pub(super) fn vacancies(&self, near: Cell, place: Place) -> Option<(Cell, usize)> {
        let page = self.pages.get(near.page())?;
        let position = usize::from(place.offset.wrapping_sub(page.offset));
        if page.run != place.run || position >= CELLS || page.occupied() == 0 {
            return None;
        }
        let vacant = (!page.occupied() >> position).trailing_ones() as usize;
        (vacant > 0).then_some((Cell::new(near.page(), position), vacant))
    }

    /// The first cell of an empty page that begins at `place`. The caller must fill it.
    pub(super) fn open(&mut self, Place { run, offset }: Place) -> Cell {
        if let Some(number) = self.vacant.pop() {
            let page = &mut self.pages[number as usize];
            page.run = run;
            page.offset = offset;
            page.repeated = 0;
            return Cell::new(number as usize, 0);
        }
        let ids = [EngineHash::from_bits(0); CELLS];
        self.pages.push(Box::new(Page {
            run,
            offset,
            tiers: [0; 3],
            repeated: 0,
            leaving: 0,
            ids,
        }));
        Cell::new(self.pages.len() - 1, 0)
    }

    /// Puts new ids in the vacant cells from `first` on.
    #[inline]
    pub(super) fn fill<T>(&mut self, first: Cell, blocks: &[(EngineHash, T)], tier: Tier) {
        let page = &mut self.pages[first.page()];
        for (id, new) in page.ids[first.position()..].iter_mut().zip(blocks) {
            *id = new.0;
        }
        page.tiers[tier as usize] |= mask(first.position(), blocks.len());
        self.len += blocks.len();
    }

    /// Adds an occupied cell's block to another tier.
    pub(super) fn enter(&mut self, cell: Cell, tier: Tier) {
        self.pages[cell.page()].tiers[tier as usize] |= cell.bit();
    }

    /// Takes a cell's block out of a tier that it is in. [`flush_removals`](Self::flush_removals)
    /// must follow before any other kind of change.
    #[inline]
    pub(super) fn leave(&mut self, cell: Cell, tier: Tier) {
        self.leave_all(cell.page(), cell.bit(), tier);
    }

    /// Like [`leave`](Self::leave), for as many of `ids` as lie in a row beside `cell`, going
    /// either way, and have just one copy. Returns how many, and the cell of the last.
    #[inline]
    pub(super) fn leave_beside(
        &mut self,
        cell: Cell,
        ids: &[EngineHash],
        tier: Tier,
    ) -> (usize, Cell) {
        let (number, position) = (cell.page(), cell.position());
        let page = &self.pages[number];
        let single = page.tiers[tier as usize] & !page.repeated;
        let same = |(kept, id): &(&EngineHash, &EngineHash)| kept == id;

        let below = page.ids[..position].iter().rev().zip(ids).take_while(same).count();
        let below =
            below.min(single.unbounded_shl((CELLS - position) as u32).leading_ones() as usize);
        if below > 0 {
            self.leave_all(number, mask(position - below, below), tier);
            return (below, Cell::new(number, position - below));
        }
        let above = page.ids[position + 1..].iter().zip(ids).take_while(same).count();
        let above = above.min((single >> position >> 1).trailing_ones() as usize);
        if above > 0 {
            self.leave_all(number, mask(position + 1, above), tier);
        }
        (above, Cell::new(number, position + above))
    }

    #[inline]
    fn leave_all(&mut self, number: usize, cells: Mask, tier: Tier) {
        let page = &mut self.pages[number];
        if page.leaving == 0 {
            self.unflushed.push(number as u32);
        }
        page.leaving |= cells;
        page.tiers[tier as usize] &= !cells;
    }

    /// Reports what has left, in order of place, and frees empty pages.
    pub(super) fn flush_removals(&mut self, mut left: impl FnMut(Stretch)) {
        self.unflushed.sort_unstable_by_key(|&page| self.pages[page as usize].place(0));
        let were_vacant = self.vacant.len();
        for number in self.unflushed.drain(..) {
            let page = &mut self.pages[number as usize];
            let leaving = std::mem::take(&mut page.leaving);
            self.len -= (leaving & !page.occupied()).count_ones() as usize;
            for row in rows(leaving) {
                left(page.place(row.start).stretch(row.len()));
            }
            if page.occupied() == 0 {
                self.vacant.push(number);
            }
        }
        // Vacant pages are taken from the end. Reversed, they go to the next prompt in order.
        self.vacant[were_vacant..].reverse();
        self.unflushed.shrink_to(SMALL.max(self.pages.len() / 4));
    }

    pub(super) fn is_mostly_vacant(&self) -> bool {
        self.vacant.len() > (SMALL / 2).max(self.pages.len() / 2)
    }

    /// Gives back the memory of vacant pages. This renumbers the cells.
    pub(super) fn compact(&mut self) {
        self.pages.retain(|page| page.occupied() != 0);
        self.pages.shrink_to_fit();
        self.vacant = Vec::new();
        self.unflushed = Vec::new();
    }
}
