//! A hash table from engine ids to the cells that may hold them.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use prefetch_index::prefetch_index;
use warmlane_core::EngineHash;

use super::pages::{CELLS, Cell};

/// How many ids ahead of their use buckets are fetched from memory.
pub(super) const LOOKAHEAD: usize = 32;

const ENTRIES: usize = 15;
/// The mean entries in a bucket of a full table. Beyond it, overflow into neighbours is common.
const FULL: usize = 12;
/// A table up to this size stays in a core's own cache while it is built.
const CACHED_BUCKETS: usize = 8192;
/// Set in every entry, so that neither a vacancy nor a bucket's count looks like one.
const OCCUPIED: u32 = 1 << 31;

/// An entry is four bytes: a cell, and above it some bits of the id's hash. The caller checks each
/// candidate against the cell itself, so removing a block need not touch the table at all. Stale
/// entries go when it is full and is built again.
#[derive(Debug, Default)]
pub(super) struct Table {
    buckets: Vec<Bucket>,
    coding: Coding,
    /// How many more entries it takes.
    room: usize,
}

/// One cache line: up to `ENTRIES` entries, then their number.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Bucket([u32; ENTRIES + 1]);

#[derive(Clone, Debug, Default)]
struct Coding {
    /// Seeded at random, so that nobody can choose ids that share a bucket.
    hasher: RandomState,
    /// The bits of an entry that are its cell. The rest are its tag.
    cell_mask: u32,
}

impl Coding {
    /// The first bucket for `id`, and its tag.
    #[inline]
    fn locate(&self, id: EngineHash, buckets: &[Bucket]) -> (usize, u32) {
        let hash = self.hasher.hash_one(id.to_bits());
        let at = ((hash >> 32) * buckets.len() as u64) >> 32;
        (at as usize, hash as u32 & !self.cell_mask | OCCUPIED)
    }

    #[inline]
    fn has_tag(&self, entry: u32, tag: u32) -> bool {
        entry & !self.cell_mask == tag
    }
}

impl Table {
    /// Empties it, with room for twice `entries`, in cells up to some way past `cells`.
    pub(super) fn reset(&mut self, entries: usize, cells: usize) {
        let buckets = (2 * entries).div_ceil(FULL);
        if !(buckets..=buckets + buckets / 8).contains(&self.buckets.capacity()) {
            self.buckets = Vec::new();
        }
        self.buckets.clear();
        self.buckets.reserve_exact(buckets);
        self.buckets.resize(self.buckets.capacity(), Bucket::default());
        self.room = self.buckets.len() * FULL;
        self.coding.cell_mask = cell_mask(cells);
    }

    /// A table like one that was [`reset`](Self::reset), but whose memory is not written yet. It has
    /// no room until [`initialize`](Self::initialize) has done that.
    pub(super) fn uninitialized(entries: usize, cells: usize) -> Self {
        let buckets = Vec::with_capacity((2 * entries).div_ceil(FULL));
        Self {
            buckets,
            coding: Coding { cell_mask: cell_mask(cells), ..Coding::default() },
            room: 0,
        }
    }

    /// Writes the memory for some more `entries`, and says whether all of it had been written.
    pub(super) fn initialize(&mut self, entries: usize) -> bool {
        let all = self.buckets.capacity();
        if self.buckets.len() == all {
            return true;
        }
        self.buckets
            .resize(all.min(self.buckets.len() + entries.div_ceil(FULL)), Bucket::default());
        if self.buckets.len() == all {
            self.room = all * FULL;
        }
        false
    }

    /// How many more entries it takes for cells on the page of `cell`.
    pub(super) fn room(&self, cell: Cell) -> usize {
        if cell.0 <= self.coding.cell_mask { self.room } else { 0 }
    }

    /// Starts to load the bucket of `id`. Waiting for it would cost more than all else in a store.
    #[inline]
    pub(super) fn prefetch(&self, id: EngineHash) {
        prefetch_index(&self.buckets, self.coding.locate(id, &self.buckets).0);
    }

    /// The first of the cells entered for `id` that `is_right` accepts.
    #[inline]
    pub(super) fn find(&self, id: EngineHash, is_right: impl Fn(Cell) -> bool) -> Option<Cell> {
        let (mut at, tag) = self.coding.locate(id, &self.buckets);
        let tagged = |entry: u32| self.coding.has_tag(entry, tag);
        let checked =
            |entry| Some(Cell(entry & self.coding.cell_mask)).filter(|&cell| is_right(cell));
        loop {
            let Bucket(entries) = self.buckets.get(at)?;
            // Without branches this is a few vector instructions, and right unless two entries
            // match.
            let merged =
                entries.iter().fold(0, |all, &one| all | if tagged(one) { one } else { 0 });
            let one_by_one =
                || entries.iter().copied().filter(|&one| tagged(one)).find_map(checked);
            if merged != 0
                && let Some(cell) = checked(merged).or_else(one_by_one)
            {
                return Some(cell);
            }
            if (entries[ENTRIES] as usize) < ENTRIES {
                return None;
            }
            at = after(at, &self.buckets);
        }
    }

    /// Enters `ids` for the cells from `first` on, for which it has [`room`](Self::room).
    pub(super) fn insert(&mut self, first: Cell, ids: &[EngineHash]) {
        let (buckets, coding) = (&mut self.buckets[..], self.coding.clone());
        if buckets.len() > CACHED_BUCKETS {
            for &id in ids {
                prefetch_index(&*buckets, coding.locate(id, buckets).0);
            }
        }
        for (&id, cell) in ids.iter().zip(first.0..) {
            let (at, tag) = coding.locate(id, buckets);
            push(buckets, at, tag | cell, |_| false);
        }
        self.room -= ids.len();
    }

    /// Like [`insert`](Self::insert) for the first `most` of `blocks`, but stops at an id that it
    /// may have an entry for. Returns how many it entered.
    #[inline(never)]
    pub(super) fn insert_new<T>(
        &mut self,
        first: Cell,
        blocks: &[(EngineHash, T)],
        most: usize,
    ) -> usize {
        let (buckets, coding) = (&mut self.buckets[..], self.coding.clone());
        let mut ahead = blocks.get(LOOKAHEAD..).unwrap_or_default().iter();
        let mut entered = 0;
        for &(id, _) in &blocks[..most] {
            if let Some(&(id, _)) = ahead.next() {
                prefetch_index(&*buckets, coding.locate(id, buckets).0);
            }
            let (at, tag) = coding.locate(id, buckets);
            let has_tag = |Bucket(entries): &Bucket| {
                entries.iter().fold(false, |any, &entry| any | coding.has_tag(entry, tag))
            };
            if !push(buckets, at, tag | (first.0 + entered), has_tag) {
                break;
            }
            entered += 1;
        }
        self.room -= entered as usize;
        entered as usize
    }
}

fn cell_mask(cells: usize) -> u32 {
    (4 * cells).next_power_of_two().clamp(CELLS, Cell::LIMIT) as u32 - 1
}

/// Adds `entry` to the first bucket from `at` on that has space, unless `stop` holds for one on
/// the way. Some bucket always has space.
#[inline(always)]
fn push(buckets: &mut [Bucket], mut at: usize, entry: u32, stop: impl Fn(&Bucket) -> bool) -> bool {
    while !stop(&buckets[at]) {
        let Bucket(entries) = &mut buckets[at];
        let len = entries[ENTRIES];
        if (len as usize) < ENTRIES {
            entries[len as usize] = entry;
            entries[ENTRIES] = len + 1;
            return true;
        }
        at = after(at, buckets);
    }
    false
}

fn after(at: usize, buckets: &[Bucket]) -> usize {
    if at + 1 == buckets.len() { 0 } else { at + 1 }
}
