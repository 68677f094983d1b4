//! The exact index.

use foldhash::HashMap;
use warmlane_core::{BlockHash, CacheEvent, EngineHash, Parent, Repeat, Slot, Tier};

use crate::{Applied, CacheIndex, ImportError, Overlaps, Segment};

/// An exact [`CacheIndex`].
#[derive(Debug, Default)]
pub struct RunIndex {
    slots: HashMap<Slot, Cache>,
}

#[derive(Debug, Default)]
struct Cache {
    ids: HashMap<EngineHash, (BlockHash, [u16; 3])>,
    held: HashMap<(BlockHash, Tier), u32>,
}

impl Cache {
    fn set(&mut self, id: EngineHash, hash: BlockHash, copies: [u16; 3]) {
        if let Some((old, had)) = self.ids.remove(&id) {
            for tier in Tier::ALL.into_iter().filter(|&tier| had[tier as usize] > 0) {
                match self.held.get_mut(&(old, tier)) {
                    Some(count) if *count > 1 => *count -= 1,
                    _ => _ = self.held.remove(&(old, tier)),
                }
            }
        }
        for tier in Tier::ALL.into_iter().filter(|&tier| copies[tier as usize] > 0) {
            *self.held.entry((hash, tier)).or_default() += 1;
            self.ids.insert(id, (hash, copies));
        }
    }

    fn add(&mut self, id: EngineHash, hash: BlockHash, tier: Tier, repeat: Repeat) {
        let mut copies = self.ids.get(&id).filter(|old| old.0 == hash).map_or([0; 3], |old| old.1);
        let count = &mut copies[tier as usize];
        *count = if repeat == Repeat::AddsCopy { count.saturating_add(1) } else { (*count).max(1) };
        self.set(id, hash, copies);
    }

    fn leading(&self, hashes: &[BlockHash], tier: Tier) -> usize {
        hashes.iter().take_while(|&&hash| self.held.contains_key(&(hash, tier))).count()
    }
}

impl RunIndex {
    /// An empty index.
    pub fn new() -> Self {
        Self::default()
    }
}

impl CacheIndex for RunIndex {
    fn apply(&mut self, slot: Slot, events: &[CacheEvent]) -> Applied {
        let cache = self.slots.entry(slot).or_default();
        let mut applied = Applied::default();
        for event in events {
            match event {
                CacheEvent::Stored { tier, parent, blocks, repeat } => {
                    let parent = match parent {
                        Parent::Root(namespace) => Some(namespace.root()),
                        Parent::Block(id) => cache.ids.get(id).map(|block| block.0),
                    };
                    let Some(mut hash) = parent else {
                        applied.orphans += blocks.len();
                        continue;
                    };
                    for &(id, content) in blocks {
                        hash = hash.child(content);
                        cache.add(id, hash, *tier, *repeat);
                    }
                    applied.stored += blocks.len();
                }
                CacheEvent::Copied { tier, blocks, repeat } => {
                    for id in blocks {
                        if let Some(&(hash, _)) = cache.ids.get(id) {
                            cache.add(*id, hash, *tier, *repeat);
                            applied.stored += 1;
                        } else {
                            applied.orphans += 1;
                        }
                    }
                }
                CacheEvent::Removed { tier, blocks } => {
                    for id in blocks {
                        match cache.ids.get(id) {
                            Some(&(hash, mut copies)) if copies[*tier as usize] > 0 => {
                                copies[*tier as usize] -= 1;
                                cache.set(*id, hash, copies);
                                applied.removed += 1;
                            }
                            _ => applied.unknown += 1,
                        }
                    }
                }
                CacheEvent::Cleared => {
                    *cache = Cache::default();
                    applied.cleared = true;
                }
                _ => {}
            }
        }
        applied
    }

    fn lookup(&self, hashes: &[BlockHash], overlaps: &mut Overlaps) {
        overlaps.clear();
        for (&slot, cache) in &self.slots {
            let mut rest = hashes;
            for tier in Tier::ALL {
                let blocks = cache.leading(rest, tier);
                overlaps.set(slot, tier, blocks as u32);
                rest = &rest[blocks..];
            }
        }
    }

    fn overlap(&self, slot: Slot, hashes: &[BlockHash]) -> u32 {
        self.slots.get(&slot).map_or(0, |cache| cache.leading(hashes, Tier::Device) as u32)
    }

    fn drop_slot(&mut self, slot: Slot) {
        self.slots.remove(&slot);
    }

    fn blocks(&self, slot: Slot) -> usize {
        self.slots.get(&slot).map_or(0, |cache| cache.ids.len())
    }

    fn export(&self, slot: Slot) -> Vec<Segment> {
        let ids = self.slots.get(&slot).into_iter().flat_map(|cache| &cache.ids);
        ids.map(|(&id, &(hash, copies))| Segment { blocks: vec![(id, hash)], copies }).collect()
    }

    fn import(&mut self, slot: Slot, segments: &[Segment]) -> Result<(), ImportError> {
        let mut cache = Cache::default();
        for segment in segments {
            for &(id, hash) in &segment.blocks {
                if cache.ids.contains_key(&id) {
                    return Err(ImportError::RepeatedId(id));
                }
                cache.set(id, hash, segment.copies);
            }
        }
        self.slots.insert(slot, cache);
        Ok(())
    }
}
