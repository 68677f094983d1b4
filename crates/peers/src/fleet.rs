//! A plain model of engines' caches. It writes the events, and knows every right answer.

use std::collections::VecDeque;

use clap::ValueEnum;
use fastrand::Rng;
use foldhash::HashMap;
use smallvec::SmallVec;
use warmlane_core::{CacheEvent, ContentHash, EngineHash, Namespace, Parent, Repeat, Tier};

use crate::workload::Block;

/// How engines report evictions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Removals {
    /// One event, least recently used first
    Ordered,
    /// One event, in random order
    Shuffled,
    /// An event for each block, as vLLM does
    OneHash,
    /// As ordered, but some blocks also go at random and leave holes
    Holes,
}

#[derive(Clone, Debug)]
pub enum Event {
    Stored { parent: Option<u64>, blocks: Vec<Block> },
    Removed(Vec<u64>),
}

impl Event {
    pub fn for_warmlane(&self) -> CacheEvent {
        let (tier, id) = (Tier::Device, EngineHash::from_bits);
        match self {
            Self::Stored { parent, blocks } => CacheEvent::Stored {
                tier,
                parent: parent.map(id).map_or(Parent::Root(Namespace::BASE), Parent::Block),
                blocks: blocks
                    .iter()
                    .map(|b| (id(b.id), ContentHash::from_bits(b.content)))
                    .collect(),
                repeat: Repeat::AddsCopy,
            },
            Self::Removed(ids) => {
                CacheEvent::Removed { tier, blocks: ids.iter().copied().map(id).collect() }
            }
        }
    }
}

/// The events of one engine step.
pub type Batch = Vec<Event>;

#[derive(Clone, Copy)]
struct Holder {
    worker: u32,
    /// The request that last used the block there.
    used: u32,
}

#[derive(Clone, Default)]
struct Cache {
    /// Block ids with the request that used them, oldest first. Only a block's last use counts.
    uses: VecDeque<(u64, u32)>,
    resident: usize,
}

/// LRU caches that evict the tail of a prompt first.
pub struct Fleet {
    /// For each block id, sorted by worker.
    holders: HashMap<u64, SmallVec<[Holder; 2]>>,
    caches: Vec<Cache>,
    capacity: usize,
    removals: Removals,
    served: u32,
    rng: Rng,
}

impl Fleet {
    pub fn new(workers: usize, capacity: usize, removals: Removals) -> Self {
        let (holders, caches) = (HashMap::default(), vec![Cache::default(); workers]);
        Self { holders, caches, capacity, removals, served: 0, rng: Rng::with_seed(1) }
    }

    pub fn resident(&self) -> usize {
        self.caches.iter().map(|cache| cache.resident).sum()
    }

    /// The leading blocks of `prompt` that each worker holds.
    pub fn overlaps(&self, prompt: &[Block]) -> Vec<u32> {
        let mut overlaps = vec![0; self.caches.len()];
        for (holders, depth) in prompt.iter().map_while(|b| self.holders.get(&b.id)).zip(0..) {
            for holder in holders {
                let overlap = &mut overlaps[holder.worker as usize];
                *overlap += u32::from(*overlap == depth);
            }
        }
        overlaps
    }

    /// Runs a request: one step for the first `prompt` blocks, then one for each further block.
    pub fn serve(&mut self, worker: usize, blocks: &[Block], prompt: usize) -> Vec<Batch> {
        let blocks = &blocks[..blocks.len().min(self.capacity)];
        let prompt = prompt.min(blocks.len());
        self.served += 1;
        let missing: Vec<bool> = blocks.iter().map(|block| self.touch(worker, block.id)).collect();

        let steps = std::iter::once(0..prompt).chain((prompt..blocks.len()).map(|at| at..at + 1));
        let mut batches = Vec::new();
        for step in steps {
            let mut stores = Vec::new();
            let mut at = step.start;
            for alike in missing[step].chunk_by(|a, b| a == b) {
                if alike[0] {
                    let parent = at.checked_sub(1).map(|parent| blocks[parent].id);
                    stores
                        .push(Event::Stored { parent, blocks: blocks[at..][..alike.len()].into() });
                    self.caches[worker].resident += alike.len();
                }
                at += alike.len();
            }
            if !stores.is_empty() {
                batches.push(self.evict(worker).into_iter().chain(stores).collect());
            }
        }
        self.caches[worker].uses.extend(blocks.iter().rev().map(|block| (block.id, self.served)));
        batches
    }

    /// Marks a block as in use on a worker. Returns whether it was missing there.
    fn touch(&mut self, worker: usize, id: u64) -> bool {
        let holder = Holder { worker: worker as u32, used: self.served };
        let holders = self.holders.entry(id).or_default();
        let found = holders.binary_search_by_key(&holder.worker, |holder| holder.worker);
        match found {
            Ok(at) => holders[at] = holder,
            Err(at) => holders.insert(at, holder),
        }
        found.is_err()
    }

    fn evict(&mut self, worker: usize) -> Vec<Event> {
        let mut evicted = Vec::new();
        while self.caches[worker].resident > self.capacity {
            let uses = &mut self.caches[worker].uses;
            let (id, used) = if self.removals == Removals::Holes && self.rng.u16(..500) == 0 {
                uses[self.rng.usize(..uses.len())]
            } else {
                uses.pop_front().expect("a request fits in an empty cache")
            };
            let Some(holders) = self.holders.get_mut(&id) else { continue };
            let is_last_use =
                |holder: &Holder| (holder.worker as usize, holder.used) == (worker, used);
            let Some(at) = holders.iter().position(is_last_use) else { continue };
            holders.remove(at);
            if holders.is_empty() {
                self.holders.remove(&id);
            }
            self.caches[worker].resident -= 1;
            evicted.push(id);
        }
        if self.removals == Removals::Shuffled {
            self.rng.shuffle(&mut evicted);
        }
        let per_event = if self.removals == Removals::OneHash { 1 } else { usize::MAX };
        evicted.chunks(per_event).map(|ids| Event::Removed(ids.into())).collect()
    }
}
