//! A slot's contents as plain data.

use warmlane_core::{BlockHash, EngineHash};

/// Blocks that a slot holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub(crate) blocks: Vec<(EngineHash, BlockHash)>,
    pub(crate) copies: [u16; 3],
}

/// Why segments could not be imported.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    /// One engine id stands for two blocks.
    #[error("the engine's block id {:#x} appears twice", .0.to_bits())]
    RepeatedId(EngineHash),
}
