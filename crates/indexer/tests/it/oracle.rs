//! What one slot of the exact index must do, written as plainly as possible.

use foldhash::HashMap;
use warmlane_core::{BlockHash, CacheEvent, EngineHash, Parent, Repeat, Tier};
use warmlane_indexer::Applied;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub(crate) hash: BlockHash,
    pub(crate) copies: [u32; 3],
}

#[derive(Clone, Debug)]
pub(crate) struct Oracle {
    pub(crate) blocks: HashMap<EngineHash, Block>,
    limit: usize,
}

impl Oracle {
    pub(crate) fn new(limit: usize) -> Self {
        Self { blocks: HashMap::default(), limit }
    }

    pub(crate) fn apply(&mut self, events: &[CacheEvent]) -> Applied {
        let mut applied = Applied::default();
        for event in events {
            self.apply_one(event, &mut applied);
        }
        applied
    }

    fn apply_one(&mut self, event: &CacheEvent, applied: &mut Applied) {
        match event {
            CacheEvent::Stored { tier, parent, blocks, repeat } => {
                let mut hash = match parent {
                    Parent::Root(namespace) => namespace.root(),
                    Parent::Block(id) if self.blocks.contains_key(id) => self.blocks[id].hash,
                    Parent::Block(_) => return applied.orphans += blocks.len(),
                };
                for &(id, content) in blocks {
                    hash = hash.child(content);
                    if self.blocks.get(&id).is_some_and(|block| block.hash != hash) {
                        self.blocks.remove(&id);
                    }
                    if !self.blocks.contains_key(&id) && self.blocks.len() == self.limit {
                        applied.refused += 1;
                        continue;
                    }
                    let block = self.blocks.entry(id).or_insert(Block { hash, copies: [0; 3] });
                    add_copy(block, *tier, *repeat);
                    applied.stored += 1;
                }
            }
            CacheEvent::Copied { tier, blocks, repeat } => {
                for id in blocks {
                    if let Some(block) = self.blocks.get_mut(id) {
                        add_copy(block, *tier, *repeat);
                        applied.stored += 1;
                    } else {
                        applied.orphans += 1;
                    }
                }
            }
            CacheEvent::Removed { tier, blocks } => {
                for id in blocks {
                    match self.blocks.get_mut(id) {
                        Some(block) if block.copies[*tier as usize] > 0 => {
                            block.copies[*tier as usize] -= 1;
                            if block.copies == [0; 3] {
                                self.blocks.remove(id);
                            }
                            applied.removed += 1;
                        }
                        _ => applied.unknown += 1,
                    }
                }
            }
            CacheEvent::Cleared => {
                self.blocks.clear();
                applied.cleared = true;
            }
            other => panic!("the oracle does not know {other:?}"),
        }
    }

    /// Device, host and disk overlap with each of `prompts`.
    pub(crate) fn overlaps(&self, prompts: &[Vec<BlockHash>]) -> Vec<[u32; 3]> {
        let mut held: HashMap<BlockHash, [bool; 3]> = HashMap::default();
        for Block { hash, copies } in self.blocks.values() {
            let tiers = held.entry(*hash).or_default();
            *tiers = [0, 1, 2].map(|tier| tiers[tier] || copies[tier] > 0);
        }
        let overlap = |prompt: &Vec<BlockHash>| {
            let mut rest = prompt.as_slice();
            [0, 1, 2].map(|tier| {
                let is_held = |hash: &&BlockHash| held.get(hash).is_some_and(|tiers| tiers[tier]);
                let blocks = rest.iter().take_while(is_held).count();
                rest = &rest[blocks..];
                blocks as u32
            })
        };
        prompts.iter().map(overlap).collect()
    }
}

fn add_copy(block: &mut Block, tier: Tier, repeat: Repeat) {
    let copies = &mut block.copies[tier as usize];
    if *copies == 0 || repeat == Repeat::AddsCopy {
        *copies += 1;
    }
}
