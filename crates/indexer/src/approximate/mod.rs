//! An index of the prompts that were sent to each slot.

mod recency;

use smallvec::SmallVec;
use warmlane_core::{BlockHash, Namespace, Slot, Tier};

use crate::Overlaps;
use crate::runs::{Holder, Runs, Stretch, Tip};
use recency::Recency;

/// Guesses what each slot has cached from the prompts that it was sent, by doing what an engine
/// does: it keeps the most recently used blocks, and evicts the tail of a prompt before its head.
///
/// Every `hashes` argument is a prompt's chained hashes, from its first block.
///
/// ```
/// use warmlane_indexer::warmlane_core::{BlockSize, Namespace, Slot, hash_blocks};
/// use warmlane_indexer::ApproximateIndex;
///
/// let blocks = |tokens| hash_blocks(tokens, BlockSize::new(1).unwrap(), Namespace::BASE);
/// let (old, new, slot) = (blocks(&[1, 2, 3]), blocks(&[7, 8]), Slot::new(0));
/// let mut index = ApproximateIndex::new();
/// index.set_capacity(slot, 4);
/// index.record(slot, &old);
/// index.record(slot, &new);
/// assert_eq!((index.overlap(slot, &old), index.overlap(slot, &new)), (2, 2));
/// ```
#[derive(Debug, Default)]
pub struct ApproximateIndex {
    runs: Runs,
    /// By slot.
    caches: Vec<Cache>,
}

#[derive(Debug)]
struct Cache {
    capacity: usize,
    recency: Recency,
}

impl Default for Cache {
    fn default() -> Self {
        Self { capacity: ApproximateIndex::DEFAULT_CAPACITY, recency: Recency::default() }
    }
}

impl ApproximateIndex {
    /// The blocks remembered for a slot until [`set_capacity`](Self::set_capacity) says otherwise.
    pub const DEFAULT_CAPACITY: usize = 32_768;

    /// An empty index.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many blocks a slot remembers, and evicts down to that.
    pub fn set_capacity(&mut self, slot: Slot, blocks: usize) {
        self.open(slot).capacity = blocks;
        self.evict(slot);
    }

    /// Notes that a slot was sent a prompt. The least recently used blocks make room, tails first.
    pub fn record(&mut self, slot: Slot, hashes: &[BlockHash]) {
        let fitting = hashes.len().min(self.open(slot).capacity);
        for stretch in self.intern(&hashes[..fitting]).into_iter().rev() {
            self.caches[slot.index()].recency.touch(stretch);
            self.runs.hold(holder(slot), stretch, |_| {});
        }
        self.evict(slot);
    }

    /// Overwrites `overlaps` with how much of a prompt each slot is thought to hold on its device.
    pub fn lookup(&self, hashes: &[BlockHash], overlaps: &mut Overlaps) {
        self.runs.lookup(hashes, self.caches.len(), overlaps);
    }

    /// How many leading blocks of a prompt one slot is thought to hold.
    pub fn overlap(&self, slot: Slot, hashes: &[BlockHash]) -> u32 {
        self.runs.overlap(slot, hashes)
    }

    /// Forgets that a slot holds a prompt past its first `keep_blocks` blocks.
    pub fn forget(&mut self, slot: Slot, hashes: &[BlockHash], keep_blocks: u32) {
        let mut keep = keep_blocks as usize;
        if keep >= hashes.len() || self.blocks(slot) == 0 {
            return;
        }
        for stretch in self.intern(hashes) {
            let kept = keep.min(stretch.len());
            keep -= kept;
            if kept < stretch.len() {
                let rest = Stretch { start: stretch.start + kept as u16, ..stretch };
                self.caches[slot.index()].recency.remove(rest);
                self.runs.release(holder(slot), rest);
            }
            self.runs.mark_collectable(stretch.run);
        }
        self.runs.collect_garbage();
    }

    /// Forgets a slot, with its capacity, and frees its memory.
    pub fn drop_slot(&mut self, slot: Slot) {
        if let Some(cache) = self.caches.get_mut(slot.index()) {
            self.runs.release_all(slot, std::mem::take(cache).recency.runs());
            self.runs.collect_garbage();
        }
    }

    /// How many blocks a slot is thought to hold.
    pub fn blocks(&self, slot: Slot) -> usize {
        self.caches.get(slot.index()).map_or(0, |cache| cache.recency.blocks())
    }

    fn open(&mut self, slot: Slot) -> &mut Cache {
        if self.caches.len() <= slot.index() {
            self.caches.resize_with(slot.index() + 1, Cache::default);
        }
        &mut self.caches[slot.index()]
    }

    /// Finds or stores a whole prompt.
    fn intern(&mut self, mut hashes: &[BlockHash]) -> SmallVec<[Stretch; 8]> {
        // Only an export would read the root, so any namespace will do.
        let mut tip = Tip::root(Namespace::BASE.root());
        let stretches = std::iter::from_fn(|| {
            let stretch = (!hashes.is_empty()).then(|| self.runs.intern(&mut tip, hashes))?;
            hashes = &hashes[stretch.len()..];
            Some(stretch)
        });
        stretches.collect()
    }

    fn evict(&mut self, slot: Slot) {
        let Cache { capacity, recency } = &mut self.caches[slot.index()];
        while let Some(evicted) = recency.evict_towards(*capacity) {
            self.runs.release(holder(slot), evicted);
        }
        self.runs.collect_garbage();
    }
}

fn holder(slot: Slot) -> Holder {
    Holder { tier: Tier::Device, slot }
}
