//! A hash table from engine ids to the cells that may hold them.

use std::hash::BuildHasher;
use std::hint::black_box;

use foldhash::quality::RandomState;
use warmlane_core::EngineHash;

use super::pages::Cell;

/// An entry is four bytes: a cell, and above it some bits of the id's hash. The caller checks each
/// candidate against the cell itself, so removing a block need not touch the table at all. Stale
/// entries go when it is full and is built again.
#[derive(Debug, Default)]
pub(super) struct Table {
    buckets: Vec<Bucket>,
    /// The bits of an entry that are its cell.
    cell_mask: u32,
    /// How many more entries it takes.
    room: usize,
    /// Seeded at random, so that nobody can choose ids that share a bucket.
    hasher: RandomState,
}

/// One cache line: up to `ENTRIES` entries, then their number.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
struct Bucket([u32; ENTRIES + 1]);

const ENTRIES: usize = 15;
/// The mean entries in a bucket of a full table. Beyond it, overflow into neighbours is common.
const FULL: usize = 12;
/// Set in every entry, so that neither a vacancy nor a bucket's count looks like one.
const OCCUPIED: u32 = 1 << 31;

/// An id, hashed for this table.
#[derive(Clone, Copy)]
pub(super) struct Key(u64);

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
        self.cell_mask = ((4 * cells).next_power_of_two().min(Cell::LIMIT) - 1) as u32;
    }

    pub(super) fn room(&self) -> usize {
        self.room
    }

    pub(super) fn accepts(&self, cell: Cell) -> bool {
        self.room > 0 && cell.0 <= self.cell_mask
    }

    #[inline]
    pub(super) fn key(&self, id: EngineHash) -> Key {
        Key(self.hasher.hash_one(id.to_bits()))
    }

    /// Reads the buckets of `ids`, so that their cache misses overlap instead of queueing.
    #[inline]
    pub(super) fn prefetch(&self, ids: impl Iterator<Item = EngineHash>) {
        let buckets = ids.filter_map(|id| self.buckets.get(self.home(self.key(id))));
        black_box(buckets.fold(0, |sum, bucket| sum ^ bucket.0[ENTRIES]));
    }

    /// The first of the cells entered under `key` that `is_right` accepts.
    #[inline]
    pub(super) fn find(&self, key: Key, is_right: impl Fn(Cell) -> bool) -> Option<Cell> {
        let (tag, mask) = (self.tag(key), self.cell_mask);
        let matches = |entry: u32| entry & !mask == tag;
        let mut at = self.home(key);
        loop {
            let Bucket(entries) = self.buckets.get(at)?;
            // Without branches this is a few vector instructions, and right unless two entries match.
            let merged =
                entries.iter().fold(0, |all, &one| all | if matches(one) { one } else { 0 });
            if merged != 0 {
                if is_right(Cell(merged & mask)) {
                    return Some(Cell(merged & mask));
                }
                let candidates = entries.iter().filter(|&&entry| matches(entry));
                let found = candidates.map(|entry| Cell(entry & mask)).find(|&cell| is_right(cell));
                if found.is_some() {
                    return found;
                }
            }
            if (entries[ENTRIES] as usize) < ENTRIES {
                return None;
            }
            at = self.after(at);
        }
    }

    /// Enters a cell that it [`accepts`](Self::accepts).
    #[inline]
    pub(super) fn insert(&mut self, key: Key, cell: Cell) {
        let entry = self.tag(key) | cell.0;
        let mut at = self.home(key);
        loop {
            let Bucket(entries) = &mut self.buckets[at];
            let len = entries[ENTRIES] as usize;
            if len < ENTRIES {
                entries[len] = entry;
                entries[ENTRIES] += 1;
                self.room -= 1;
                return;
            }
            at = self.after(at);
        }
    }

    fn tag(&self, key: Key) -> u32 {
        key.0 as u32 & !self.cell_mask | OCCUPIED
    }

    fn home(&self, key: Key) -> usize {
        (((key.0 >> 32) * self.buckets.len() as u64) >> 32) as usize
    }

    fn after(&self, at: usize) -> usize {
        if at + 1 == self.buckets.len() { 0 } else { at + 1 }
    }
}
