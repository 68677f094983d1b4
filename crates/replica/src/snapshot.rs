//! One rank's index at one point of its event stream.

use std::fmt;

use warmlane_core::{Layout, Target};
use warmlane_scheduler::Segment;

/// What a rank's events had shown up to and including one batch.
///
/// A snapshot is true of the engine only if the same process still runs there. Before importing
/// it, ask the engine's replay socket for batch `seq`, and compare `digest`.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The rank.
    pub target: Target,
    /// The rank's base model.
    pub model: String,
    /// The rank's engine, and the size of the blocks in `segments`.
    pub layout: Layout,
    /// The number of the last batch applied.
    pub seq: u64,
    /// The hash of that batch's bytes.
    pub digest: u64,
    /// Whether no earlier batch was missed.
    pub complete: bool,
    /// The index.
    pub segments: Vec<Segment>,
}

impl Snapshot {
    /// A complete and empty index, as of the batch with `seq` and `digest`.
    pub fn new(
        target: Target,
        model: impl Into<String>,
        layout: Layout,
        seq: u64,
        digest: u64,
    ) -> Self {
        let model = model.into();
        Self { target, model, layout, seq, digest, complete: true, segments: Vec::new() }
    }

    /// How many blocks the snapshot holds.
    pub fn blocks(&self) -> usize {
        self.segments.iter().map(|segment| segment.blocks().len()).sum()
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot")
            .field("target", &self.target)
            .field("seq", &self.seq)
            .field("blocks", &self.blocks())
            .finish_non_exhaustive()
    }
}
