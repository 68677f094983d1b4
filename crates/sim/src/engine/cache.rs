//! A reference-counted prefix cache that evicts the least recently used blocks, tails first.
//!
//! It behaves like a pool of single blocks but stores runs of them in a radix tree, so its work
//! grows with the number of forks on a prompt's path and not with the prompt's length.

use std::collections::BTreeMap;

use foldhash::HashMap;
use warmlane_core::BlockHash;

type RunId = usize;

#[derive(Default)]
struct Run {
    hashes: Vec<BlockHash>,
    parent: Option<RunId>,
    /// The leases that pass through this run.
    users: u32,
    /// The run's key in `Cache::idle`, while the run has no user.
    idle_since: u64,
}

/// One sequence's hold on its leading cached blocks and on room for the rest.
#[derive(Debug)]
pub(super) struct Lease {
    last: Option<RunId>,
    cached: usize,
    reserved: usize,
}

impl Lease {
    /// The leading blocks that it holds in the cache.
    pub(super) fn cached(&self) -> usize {
        self.cached
    }
}

#[derive(Default)]
pub(super) struct Cache {
    capacity: usize,
    runs: Vec<Run>,
    vacant: Vec<RunId>,
    by_first_hash: HashMap<BlockHash, RunId>,
    /// Oldest first. A run always comes before its parent, so the first is a leaf.
    idle: BTreeMap<u64, RunId>,
    clock: u64,
    idle_blocks: usize,
    /// Blocks that are cached and in use, or reserved.
    busy_blocks: usize,
}

impl Cache {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn busy_blocks(&self) -> usize {
        self.busy_blocks
    }

    /// Takes the cached part of `prefix` and reserves the rest of `blocks`, appending what that
    /// evicts to `evicted`. If it does not fit, nothing changes.
    pub(super) fn admit(
        &mut self,
        prefix: &[BlockHash],
        blocks: usize,
        evicted: &mut Vec<BlockHash>,
    ) -> Option<Lease> {
        let (mut depth, mut shared) = (0, 0);
        while let Some((run, matched)) = self.find(&prefix[depth..]) {
            depth += matched;
            shared += if self.runs[run].users > 0 { matched } else { 0 };
        }
        if self.busy_blocks + blocks - shared > self.capacity {
            return None;
        }
        let mut lease = Lease { last: None, cached: 0, reserved: blocks };
        self.busy_blocks += blocks;
        self.take_cached(&mut lease, prefix);
        self.evict((self.busy_blocks + self.idle_blocks).saturating_sub(self.capacity), evicted);
        Some(lease)
    }

    /// Caches a sequence's computed blocks, `hashes`. Returns where the new ones begin.
    pub(super) fn store(&mut self, lease: &mut Lease, hashes: &[BlockHash]) -> usize {
        self.take_cached(lease, hashes);
        let first = lease.cached;
        if let Some(new @ [_, ..]) = hashes.get(first..) {
            let run = Run { hashes: new.to_vec(), parent: lease.last, users: 1, idle_since: 0 };
            lease.last = Some(self.insert(run));
            lease.cached += new.len();
            lease.reserved -= new.len();
        }
        first
    }

    pub(super) fn release(&mut self, lease: Lease) {
        self.busy_blocks -= lease.reserved;
        let mut next = lease.last;
        while let Some(id) = next {
            let run = &mut self.runs[id];
            run.users -= 1;
            if run.users == 0 {
                self.clock += 1;
                run.idle_since = self.clock;
                self.idle.insert(self.clock, id);
                self.idle_blocks += run.hashes.len();
                self.busy_blocks -= run.hashes.len();
            }
            next = run.parent;
        }
    }

    /// Forgets every block that no sequence is using.
    pub(super) fn drop_idle(&mut self) {
        self.evict(self.idle_blocks, &mut Vec::new());
    }

    /// The run that begins `hashes`, and how many of its blocks match.
    fn find(&self, hashes: &[BlockHash]) -> Option<(RunId, usize)> {
        let id = *self.by_first_hash.get(hashes.first()?)?;
        let run = &self.runs[id].hashes;
        // Chained hashes agree up to some point and never after it.
        let (mut low, mut high) = (1, run.len().min(hashes.len()));
        while low < high {
            let middle = (low + high).div_ceil(2);
            if run[middle - 1] == hashes[middle - 1] { low = middle } else { high = middle - 1 }
        }
        Some((id, low))
    }

    /// Extends `lease` over the blocks of `hashes` that are cached already.
    fn take_cached(&mut self, lease: &mut Lease, hashes: &[BlockHash]) {
        while let Some((id, matched)) = hashes.get(lease.cached..).and_then(|rest| self.find(rest))
        {
            let whole = matched == self.runs[id].hashes.len();
            if self.runs[id].users > 0 {
                self.busy_blocks -= matched;
            } else {
                self.idle_blocks -= matched;
                if whole {
                    self.idle.remove(&self.runs[id].idle_since);
                }
            }
            let id = if whole { id } else { self.split(id, matched) };
            self.runs[id].users += 1;
            lease.last = Some(id);
            lease.cached += matched;
            lease.reserved -= matched;
        }
    }

    /// Moves a run's first `at` blocks to a new parent. The tail keeps the id, and with it its
    /// leases, its children and its age.
    fn split(&mut self, id: RunId, at: usize) -> RunId {
        let tail = &mut self.runs[id];
        let hashes = tail.hashes.drain(..at).collect();
        let head = Run { hashes, parent: tail.parent, users: tail.users, idle_since: 0 };
        self.by_first_hash.insert(tail.hashes[0], id);
        let head = self.insert(head);
        self.runs[id].parent = Some(head);
        head
    }

    fn insert(&mut self, run: Run) -> RunId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.runs.push(Run::default());
            self.runs.len() - 1
        });
        self.by_first_hash.insert(run.hashes[0], id);
        self.runs[id] = run;
        id
    }

    fn evict(&mut self, mut blocks: usize, evicted: &mut Vec<BlockHash>) {
        evicted.reserve(blocks);
        while blocks > 0
            && let Some(oldest) = self.idle.first_entry()
        {
            let run = &mut self.runs[*oldest.get()];
            let (first, count) = (run.hashes[0], blocks.min(run.hashes.len()));
            evicted.extend(run.hashes.drain(run.hashes.len() - count..).rev());
            blocks -= count;
            self.idle_blocks -= count;
            if run.hashes.is_empty() {
                *run = Run::default();
                self.by_first_hash.remove(&first);
                self.vacant.push(oldest.remove());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use warmlane_core::{BlockSize, Namespace, hash_blocks};

    use super::*;

    /// The same cache, one block at a time.
    #[derive(Default)]
    struct Naive {
        users: HashMap<BlockHash, u32>,
        idle: Vec<BlockHash>,
        reserved: usize,
    }

    impl Naive {
        fn cached(&self, hashes: &[BlockHash]) -> usize {
            hashes.iter().take_while(|hash| self.users.contains_key(hash)).count()
        }

        fn busy(&self) -> usize {
            self.users.len() - self.idle.len() + self.reserved
        }

        fn take(&mut self, hashes: &[BlockHash]) {
            self.idle.retain(|hash| !hashes.contains(hash));
            for hash in hashes {
                *self.users.entry(*hash).or_default() += 1;
            }
        }

        fn release(&mut self, hashes: &[BlockHash]) {
            for hash in hashes.iter().rev() {
                self.users.entry(*hash).and_modify(|users| *users -= 1);
                self.idle.extend((self.users[hash] == 0).then_some(*hash));
            }
        }
    }

    #[test]
    fn runs_behave_like_single_blocks() {
        const CAPACITY: usize = 40;
        let (mut refused, mut evictions) = (0, 0);
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut cache, mut naive) = (Cache::new(CAPACITY), Naive::default());
            let mut live: Vec<(Lease, Vec<BlockHash>)> = Vec::new();
            for _ in 0..300 {
                let pick = rng.usize(..live.len().max(1));
                match rng.u8(..3) {
                    0 if !live.is_empty() => {
                        let (lease, hashes) = live.swap_remove(pick);
                        naive.release(&hashes[..lease.cached]);
                        naive.reserved -= lease.reserved;
                        cache.release(lease);
                    }
                    1 if !live.is_empty() => {
                        let (lease, hashes) = &mut live[pick];
                        let (from, to) = (lease.cached, rng.usize(lease.cached..=hashes.len()));
                        assert_eq!(cache.store(lease, &hashes[..to]), naive.cached(&hashes[..to]));
                        naive.take(&hashes[from..to]);
                        naive.reserved -= to - from;
                    }
                    _ => {
                        let tokens: Vec<u32> =
                            (0..rng.usize(1..16)).map(|_| rng.u32(..5) / 4).collect();
                        let size = BlockSize::new(1).unwrap();
                        let hashes = hash_blocks(&tokens, size, Namespace::BASE);
                        let prefix = &hashes[..hashes.len() - 1];
                        let hit = &prefix[..naive.cached(prefix)];
                        let shared = hit.iter().filter(|hash| naive.users[hash] > 0).count();
                        let fits = naive.busy() + hashes.len() + 1 - shared <= CAPACITY;
                        let mut evicted = Vec::new();
                        let lease = cache.admit(prefix, hashes.len() + 1, &mut evicted);
                        assert_eq!(lease.as_ref().map(Lease::cached), fits.then_some(hit.len()));
                        let Some(lease) = lease else {
                            refused += 1;
                            continue;
                        };
                        naive.take(hit);
                        naive.reserved += hashes.len() + 1 - hit.len();
                        let excess = (naive.users.len() + naive.reserved).saturating_sub(CAPACITY);
                        assert_eq!(evicted, naive.idle.drain(..excess).collect::<Vec<_>>());
                        naive.users.retain(|hash, _| !evicted.contains(hash));
                        evictions += excess;
                        live.push((lease, hashes));
                    }
                }
                assert_eq!(cache.busy_blocks, naive.busy());
                assert_eq!(cache.idle_blocks, naive.idle.len());
            }
        }
        assert!(refused > 100 && evictions > 1000, "{refused} refused, {evictions} evicted");
    }
}
