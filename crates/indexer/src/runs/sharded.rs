//! A hash map that never rehashes much at once.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::fast::RandomState;

const SHARDS: usize = 256;
/// A map with more entries than this is split, and one with a quarter as many is joined again.
const SPLIT_AT: usize = 4096;

/// One map while it is small, and then [`SHARDS`] of them, which grow and shrink one at a time.
#[derive(Debug)]
pub(super) struct ShardedMap<K, V> {
    shards: Vec<HashMap<K, V>>,
    /// Chooses a key's shard. At random, the shards do not all fill at the same moment.
    hasher: RandomState,
    len: usize,
}

impl<K, V> Default for ShardedMap<K, V> {
    fn default() -> Self {
        Self { shards: vec![HashMap::default()], hasher: RandomState::default(), len: 0 }
    }
}

impl<K: Copy + Eq + Hash, V> ShardedMap<K, V> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn get(&self, key: K) -> Option<&V> {
        self.shards[self.shard_of(key)].get(&key)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, key: K) -> Option<&mut V> {
        let shard = self.shard_of(key);
        self.shards[shard].get_mut(&key)
    }

    pub(super) fn insert(&mut self, key: K, value: V) {
        let shard = self.shard_of(key);
        self.len += usize::from(self.shards[shard].insert(key, value).is_none());
        if self.shards.len() == 1 && self.len > SPLIT_AT {
            self.redistribute(SHARDS);
        }
    }

    pub(super) fn remove(&mut self, key: K) {
        let shard = self.shard_of(key);
        self.len -= usize::from(self.shards[shard].remove(&key).is_some());
        super::shrink_if_sparse(&mut self.shards[shard]);
        if self.shards.len() > 1 && self.len < SPLIT_AT / 4 {
            self.redistribute(1);
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = K> {
        self.shards.iter().flat_map(HashMap::keys).copied()
    }

    /// Part number `part` of the entries, and the number of the next part if there is one. A walk
    /// from part 0 meets every entry that stays throughout, however the map changes between parts.
    pub(super) fn part(&self, part: usize) -> (&HashMap<K, V>, Option<usize>) {
        match &self.shards[..] {
            [whole] => (whole, None),
            shards => (&shards[part], (part + 1 < SHARDS).then_some(part + 1)),
        }
    }

    #[inline]
    fn shard_of(&self, key: K) -> usize {
        if self.shards.len() == 1 { 0 } else { (self.hasher.hash_one(key) >> 32) as usize % SHARDS }
    }

    #[cold]
    fn redistribute(&mut self, shards: usize) {
        let empty = std::iter::repeat_with(HashMap::default).take(shards).collect();
        for (key, value) in std::mem::replace(&mut self.shards, empty).into_iter().flatten() {
            let shard = self.shard_of(key);
            self.shards[shard].insert(key, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map_through_splits_and_joins() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut plain) = (ShardedMap::default(), BTreeMap::new());
        for (insert_percent, shards) in [(90, SHARDS), (1, 1), (90, SHARDS)] {
            for value in 0..30_000 {
                let key = rng.u32(..8000);
                if rng.u8(..100) < insert_percent {
                    map.insert(key, value);
                    plain.insert(key, value);
                } else {
                    map.remove(key);
                    plain.remove(&key);
                }
                let probe = rng.u32(..8000);
                assert_eq!((map.get(probe), map.len()), (plain.get(&probe), plain.len()));
            }
            assert_eq!(map.shards.len(), shards);
            let parts = std::iter::successors(Some(0), |&part| map.part(part).1);
            let walked: BTreeSet<_> = parts.flat_map(|part| map.part(part).0.keys()).collect();
            assert!(walked.into_iter().eq(plain.keys()));
        }
    }
}
