//! A prompt's block hashes, as they grow from one piece of its text to the next.

use warmlane_core::{BlockHash, BlockSize, Namespace, extend_hashes};

use crate::PromptError;
use crate::draft::BYTES_PER_TOKEN;
use crate::encoder::Encoder;

/// The most text that is encoded ahead at once. It bounds the ids that wait to be hashed.
const MAX_AHEAD_BYTES: usize = 1 << 20;

/// Block hashes in the making.
pub(crate) struct Chain {
    size: BlockSize,
    root: BlockHash,
    /// No more text is added once the chain is known to be longer than this.
    max_tokens: usize,
    pub(crate) is_cut: bool,
    pub(crate) hashes: Vec<BlockHash>,
    /// The ids after the last full block.
    pub(crate) leftover: Vec<u32>,
}

impl Chain {
    pub(crate) fn new(size: BlockSize, namespace: Namespace, max_tokens: usize) -> Self {
        let root = namespace.root();
        Self { size, root, max_tokens, is_cut: false, hashes: Vec::new(), leftover: Vec::new() }
    }

    /// Whether the chain, with any text that was left out of it, is longer than it may be.
    pub(crate) fn is_too_long(&self) -> bool {
        self.is_cut || self.tokens() > self.max_tokens
    }

    /// Adds the ids of `text` to `leftover`, unless they are far too many.
    pub(crate) fn encode(&mut self, encoder: &Encoder, text: &str) -> Result<(), PromptError> {
        let room = self.max_tokens.saturating_sub(self.tokens());
        self.is_cut = self.is_too_long() || encoder.is_far_past(text, room)?;
        if self.is_cut { Ok(()) } else { encoder.encode_into(text, &mut self.leftover) }
    }

    /// The ids of the first of `pieces`, if other threads can help with them. It stops at about the
    /// room that the chain has left.
    pub(crate) fn encode_ahead(
        &self,
        encoder: &Encoder,
        pieces: &[&str],
        threads: usize,
    ) -> Vec<Result<Vec<u32>, PromptError>> {
        let room = self.max_tokens.saturating_sub(self.tokens());
        let mut bytes_left = room.saturating_mul(BYTES_PER_TOKEN).min(MAX_AHEAD_BYTES);
        let fits = |piece: &&&str| {
            bytes_left.checked_sub(piece.len()).map(|left| bytes_left = left).is_some()
        };
        match pieces.iter().take_while(fits).count() {
            count @ 2.. if threads > 1 => encoder.encode_each(&pieces[..count], threads),
            _ => Vec::new(),
        }
    }

    /// Adds to `state` all that decides the hashes of the text that is added next.
    pub(crate) fn describe(&self, state: &mut Vec<u8>) {
        state.extend(self.parent().to_bits().to_le_bytes());
        state.extend(self.size.get().to_le_bytes());
        state.extend(self.leftover.iter().flat_map(|id| id.to_le_bytes()));
    }

    /// What the chain has gained since it had so many `blocks`.
    pub(crate) fn since(&self, blocks: usize) -> Stretch {
        Stretch { hashes: self.hashes[blocks..].into(), leftover: self.leftover.as_slice().into() }
    }

    /// Adds a `stretch` that once followed a chain like this one.
    pub(crate) fn append(&mut self, stretch: &Stretch) {
        self.hashes.extend_from_slice(&stretch.hashes);
        self.leftover.clear();
        self.leftover.extend_from_slice(&stretch.leftover);
    }

    /// The hash that the next block descends from.
    fn parent(&self) -> BlockHash {
        self.hashes.last().copied().unwrap_or(self.root)
    }

    /// Hashes every block that `leftover` has come to fill.
    pub(crate) fn hash_full_blocks(&mut self) {
        let parent = self.parent();
        extend_hashes(&mut self.hashes, parent, &self.leftover, self.size);
        let spare = self.leftover.len() % self.size.get() as usize;
        self.leftover.drain(..self.leftover.len() - spare);
    }

    pub(crate) fn tokens(&self) -> usize {
        self.hashes.len() * self.size.get() as usize + self.leftover.len()
    }
}

/// What some text adds to a chain: the hashes of the blocks that it completes, and the ids left over
/// for the next block. That is all that is needed to go on from there.
pub(crate) struct Stretch {
    hashes: Box<[BlockHash]>,
    leftover: Box<[u32]>,
}

impl Stretch {
    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.hashes) + size_of_val(&*self.leftover)
    }
}
