//! Where each piece of a run begins, by its first hash.

use warmlane_core::BlockHash;

use super::sharded::ShardedMap;
use super::{Place, RunId};

/// A filter with all of its entries has one bit in this many set.
const BITS_PER_ENTRY: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Heads {
    places: ShardedMap<BlockHash, Place>,
    /// A bit for each head, and for some former ones. Every new block is checked against the heads,
    /// and this keeps nearly all of those checks off the map. Its length is a power of two.
    filter: Vec<u64>,
    /// How many more bits may be set before the filter is built again.
    room: usize,
}

impl Heads {
    pub(super) fn get(&self, hash: BlockHash) -> Option<Place> {
        self.places.get(hash).copied()
    }

    /// Like [`get`](Self::get), for a hash that is probably not a head.
    #[inline]
    pub(super) fn check(&self, hash: BlockHash) -> Option<Place> {
        let (word, bit) = self.bit(hash);
        if self.filter.get(word)? & bit == 0 { None } else { self.get(hash) }
    }

    /// Colliding hashes could begin two pieces. The first keeps the entry.
    pub(super) fn insert(&mut self, hash: BlockHash, place: Place) {
        if self.get(hash).is_none() {
            self.places.insert(hash, place);
        }
        if self.room == 0 {
            return self.rebuild_filter();
        }
        self.room -= 1;
        let (word, bit) = self.bit(hash);
        self.filter[word] |= bit;
    }

    pub(super) fn remove(&mut self, hash: BlockHash, run: RunId) {
        if self.get(hash).is_some_and(|head| head.run == run) {
            self.places.remove(hash);
        }
    }

    pub(super) fn shrink_if_sparse(&mut self) {
        if self.filter.len() > 4 * self.filter_words() {
            self.rebuild_filter();
        }
    }

    fn filter_words(&self) -> usize {
        (2 * self.places.len() * BITS_PER_ENTRY / 64).next_power_of_two().max(64)
    }

    fn rebuild_filter(&mut self) {
        self.filter = vec![0; self.filter_words()];
        self.room = self.filter.len() * 64 / BITS_PER_ENTRY - self.places.len();
        for hash in self.places.keys() {
            let (word, bit) = self.bit(hash);
            self.filter[word] |= bit;
        }
    }

    /// Unseeded, as hashes chosen to share a bit cost only a probe of the map.
    fn bit(&self, hash: BlockHash) -> (usize, u64) {
        let bits = hash.to_bits();
        ((bits / 64) as usize & self.filter.len().wrapping_sub(1), 1 << (bits % 64))
    }
}
