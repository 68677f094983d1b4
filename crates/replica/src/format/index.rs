//! A rank's index as bytes.

use bincode::{Decode, Encode};
use warmlane_core::{BlockHash, BlockSize, EngineHash, Layout, Target};
use warmlane_scheduler::Segment;

use super::{FormatError, MAX_SNAPSHOT_BYTES, Payload, malformed, open, seal};
use crate::Snapshot;

#[derive(Encode, Decode)]
struct Index {
    worker: String,
    dp_rank: u32,
    model: String,
    engine: String,
    block_size: u32,
    seq: u64,
    digest: u64,
    complete: bool,
    runs: Vec<Run>,
}

#[derive(Encode, Decode)]
struct Run {
    depth: u32,
    parent: u64,
    copies: [u32; 3],
    blocks: Vec<(u64, u64)>,
}

impl Payload for Index {
    const KIND: u16 = 2;
    const NAME: &'static str = "snapshot";
    const MAX_BYTES: usize = MAX_SNAPSHOT_BYTES;
}

impl Snapshot {
    /// The snapshot's bytes, as a file holds them.
    ///
    /// # Errors
    /// If they would be more than 1 GiB.
    pub fn encode(&self) -> Result<Vec<u8>, FormatError> {
        let run = |segment: &Segment| Run {
            depth: segment.depth(),
            parent: segment.parent().to_bits(),
            copies: segment.copies(),
            blocks: segment.blocks().iter().map(|(id, h)| (id.to_bits(), h.to_bits())).collect(),
        };
        seal(&Index {
            worker: self.target.worker().to_owned(),
            dp_rank: self.target.dp_rank(),
            model: self.model.clone(),
            engine: self.layout.engine().as_str().to_owned(),
            block_size: self.layout.block_size().get(),
            seq: self.seq,
            digest: self.digest,
            complete: self.complete,
            runs: self.segments.iter().map(run).collect(),
        })
    }

    /// Reads what [`encode`](Self::encode) gave, in this release or an earlier one.
    ///
    /// # Errors
    /// If the bytes are damaged, or of a newer release.
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let index: Index = open(bytes)?;
        let size = BlockSize::new(index.block_size).ok_or(malformed("its block size is 0"))?;
        let block = |(id, hash)| (EngineHash::from_bits(id), BlockHash::from_bits(hash));
        let segment = |run: Run| {
            let blocks = run.blocks.into_iter().map(block).collect();
            Segment::new(run.depth, BlockHash::from_bits(run.parent), run.copies, blocks)
        };
        Ok(Self {
            target: Target::new(index.worker, index.dp_rank),
            model: index.model,
            layout: Layout::new(index.engine.parse().map_err(malformed)?, size),
            seq: index.seq,
            digest: index.digest,
            complete: index.complete,
            segments: index.runs.into_iter().map(segment).collect(),
        })
    }
}
