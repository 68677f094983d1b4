//! Short ways to write events and prompts.

use std::ops::Range;

use warmlane_core::{
    BlockHash, CacheEvent, ContentHash, EngineHash, Namespace, Parent, Repeat, Slot, Tier,
};
use warmlane_indexer::{CacheIndex, Overlaps};

pub(crate) const A: Slot = Slot::new(0);
pub(crate) const B: Slot = Slot::new(1);
pub(crate) const ROOT: Parent = Parent::Root(Namespace::BASE);

pub(crate) fn id(bits: u64) -> EngineHash {
    EngineHash::from_bits(bits)
}

pub(crate) fn after(bits: u64) -> Parent {
    Parent::Block(id(bits))
}

/// The chained hashes of blocks with these contents.
pub(crate) fn prompt(contents: impl IntoIterator<Item = u64>) -> Vec<BlockHash> {
    let link = |hash: &mut BlockHash, content| {
        *hash = hash.child(ContentHash::from_bits(content));
        Some(*hash)
    };
    contents.into_iter().scan(Namespace::BASE.root(), link).collect()
}

/// Stores blocks given as (id, content).
pub(crate) fn store_as(
    tier: Tier,
    parent: Parent,
    blocks: impl IntoIterator<Item = (u64, u64)>,
    repeat: Repeat,
) -> CacheEvent {
    let block = |(bits, content)| (id(bits), ContentHash::from_bits(content));
    CacheEvent::Stored { tier, parent, blocks: blocks.into_iter().map(block).collect(), repeat }
}

/// Stores blocks whose ids are also their contents.
pub(crate) fn store(tier: Tier, parent: Parent, blocks: Range<u64>) -> CacheEvent {
    store_as(tier, parent, blocks.map(|bits| (bits, bits)), Repeat::AddsCopy)
}

pub(crate) fn copy(tier: Tier, ids: Range<u64>) -> CacheEvent {
    CacheEvent::Copied { tier, blocks: ids.map(id).collect(), repeat: Repeat::AddsCopy }
}

pub(crate) fn remove(tier: Tier, ids: impl IntoIterator<Item = u64>) -> CacheEvent {
    CacheEvent::Removed { tier, blocks: ids.into_iter().map(id).collect() }
}

/// One slot's answer to a lookup: device, host, disk.
pub(crate) fn tiers(index: &dyn CacheIndex, slot: Slot, hashes: &[BlockHash]) -> [u32; 3] {
    let mut overlaps = Overlaps::default();
    index.lookup(hashes, &mut overlaps);
    Tier::ALL.map(|tier| overlaps.get(slot, tier))
}
