//! A slot's contents as plain data.

use warmlane_core::{BlockHash, EngineHash};

/// Consecutive blocks of one prompt, each with the same number of copies in each tier.
///
/// A segment is its four parts and nothing else, so any format can store and rebuild it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    depth: u32,
    parent: BlockHash,
    copies: [u32; 3],
    pub(crate) blocks: Vec<(EngineHash, BlockHash)>,
}

impl Segment {
    /// Joins the parts that the methods of the same names gave.
    pub fn new(
        depth: u32,
        parent: BlockHash,
        copies: [u32; 3],
        blocks: Vec<(EngineHash, BlockHash)>,
    ) -> Self {
        Self { depth, parent, copies, blocks }
    }

    /// How many blocks of the prompt come before it.
    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// The hash that its first block follows, which the slot may no longer hold. At depth 0 this
    /// is the root of a namespace.
    pub fn parent(&self) -> BlockHash {
        self.parent
    }

    /// The copies of each block, in the order of [`Tier::ALL`](warmlane_core::Tier::ALL).
    pub fn copies(&self) -> [u32; 3] {
        self.copies
    }

    /// The engine's id and the chained hash of each block, in order.
    pub fn blocks(&self) -> &[(EngineHash, BlockHash)] {
        &self.blocks
    }
}

/// Why segments could not be imported.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    /// The segment at this position has no blocks, or no copy in any tier.
    #[error("segment {0} holds nothing")]
    Empty(usize),
    /// One engine id stands for two blocks.
    #[error("the engine's block id {:#x} appears twice", .0.to_bits())]
    RepeatedId(EngineHash),
    /// There are more blocks than a slot may hold.
    #[error("{blocks} blocks exceed the limit of {limit} for one worker")]
    TooLarge {
        /// The blocks in the segments.
        blocks: usize,
        /// The most that a slot may hold.
        limit: usize,
    },
}
