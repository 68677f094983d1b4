//! The tokens that a rank computes, and all else that their cached blocks depend on.

use std::ops::Range;

use tokio::sync::watch;
use warmlane_core::{BlockHash, BlockSize, ContentHash, Namespace};

#[derive(Clone)]
pub(super) struct Lora {
    /// The adapter's number, from 1.
    pub(super) id: usize,
    pub(super) name: String,
}

/// The placeholder tokens of one image, sound or video.
#[derive(Clone)]
pub(super) struct MediaSpan {
    pub(super) identifier: String,
    pub(super) tokens: Range<usize>,
}

#[derive(Default)]
pub(super) struct Prompt {
    pub(super) tokens: Vec<u32>,
    /// The spans are in the order of their tokens.
    pub(super) media: Vec<MediaSpan>,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, media: Vec::new() }
    }
}

impl Prompt {
    pub(super) fn content_hash(&self) -> ContentHash {
        let keyed = |hash: ContentHash, span: &MediaSpan| hash.keyed(span.identifier.as_bytes());
        self.media.iter().fold(ContentHash::of(&self.tokens), keyed)
    }
}

/// A prompt, followed by the output that it will get.
pub(super) struct Sequence {
    pub(super) tokens: Vec<u32>,
    pub(super) media: Vec<MediaSpan>,
    pub(super) lora: Option<Lora>,
    pub(super) salt: Option<String>,
    pub(super) progress: watch::Sender<Progress>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) cached_tokens: u32,
    pub(super) output_tokens: u32,
}

impl Sequence {
    /// The chained hash of each full block.
    pub(super) fn block_hashes(&self, size: BlockSize) -> Vec<BlockHash> {
        let size = size.get() as usize;
        let lora = self.lora.as_ref().map(|lora| lora.name.as_str());
        let mut parent = Namespace::new(lora, self.salt.as_deref()).root();
        let mut hashes = Vec::with_capacity(self.tokens.len() / size);
        for (block, tokens) in self.tokens.chunks_exact(size).enumerate() {
            let mut content = ContentHash::of(tokens);
            for (identifier, _) in self.media_keys(block, size) {
                content = content.keyed(identifier.as_bytes());
            }
            parent = parent.child(content);
            hashes.push(parent);
        }
        hashes
    }

    /// The media that `block` touches, each with the offset of its start from the block's start.
    pub(super) fn media_keys(
        &self,
        block: usize,
        size: usize,
    ) -> impl Iterator<Item = (&str, i64)> {
        let start = block * size;
        let first = self.media.partition_point(|span| span.tokens.end <= start);
        let touched =
            self.media[first..].iter().take_while(move |span| span.tokens.start < start + size);
        touched.map(move |span| (span.identifier.as_str(), span.tokens.start as i64 - start as i64))
    }
}
