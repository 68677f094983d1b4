//! What an engine says about its cache, free of any wire format.

use crate::{ContentHash, Namespace};

/// An engine's own id for a block. It means something only on the worker that sent it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EngineHash(u64);

impl EngineHash {
    /// Wraps an engine's id.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The id as a number.
    pub const fn to_bits(self) -> u64 {
        self.0
    }
}

/// Where a worker keeps a block, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// The accelerator's memory.
    Device,
    /// The host's memory.
    Host,
    /// A disk or a remote store.
    Disk,
}

impl Tier {
    /// Every tier, fastest first.
    pub const ALL: [Self; 3] = [Self::Device, Self::Host, Self::Disk];
}

/// What a run of stored blocks continues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parent {
    /// Nothing: the run begins a prompt.
    Root(Namespace),
    /// A block that the worker announced before, in any tier.
    Block(EngineHash),
}

/// What it means when an engine announces a block that it already holds in that tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeat {
    /// There is one more copy, and each copy will have its own removal, as in vLLM.
    AddsCopy,
    /// Nothing: one removal ends the block, as in SGLang.
    Ignored,
}

/// One change to a worker's cache.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheEvent {
    /// Consecutive blocks entered a tier.
    Stored {
        /// The tier that they entered.
        tier: Tier,
        /// What the first of them follows.
        parent: Parent,
        /// The engine's id and the content of each block, in order.
        blocks: Vec<(EngineHash, ContentHash)>,
        /// How to count a block that is there already.
        repeat: Repeat,
    },
    /// Blocks that the worker holds in another tier entered this one. Only their ids are given.
    Copied {
        /// The tier that they entered.
        tier: Tier,
        /// The engine's ids.
        blocks: Vec<EngineHash>,
        /// How to count a block that is there already.
        repeat: Repeat,
    },
    /// One copy of each of these blocks left a tier.
    Removed {
        /// The tier that they left.
        tier: Tier,
        /// The engine's ids, in any order.
        blocks: Vec<EngineHash>,
    },
    /// Every tier is empty.
    Cleared,
}
