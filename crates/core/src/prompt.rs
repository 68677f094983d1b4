//! A prompt as routing sees it: a length and block hashes, never text or token ids.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{BlockHash, BlockSize, EngineKind, Namespace, hash_blocks};

/// How a worker turns a request into blocks. Engines render chats differently and choose their own
/// block size, so one request can look different to the workers of one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Layout {
    engine: EngineKind,
    block_size: BlockSize,
}

impl Layout {
    /// `engine`'s rendering, cut into blocks of `block_size`.
    pub const fn new(engine: EngineKind, block_size: BlockSize) -> Self {
        Self { engine, block_size }
    }

    /// Whose rendering rules apply.
    pub const fn engine(self) -> EngineKind {
        self.engine
    }

    /// The size of a block.
    pub const fn block_size(self) -> BlockSize {
        self.block_size
    }
}

/// How closely a [`View`] follows what the engine will see.
#[doc(alias = "accuracy")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fidelity {
    /// The engine's own tokens, all of them.
    Exact,
    /// The engine's own tokens up to a point, such as the first image. The length is an estimate.
    Prefix,
    /// Hashes of the text. They match other requests' text, but never an engine's events.
    Text,
    /// The engine's own tokens for the first [`View::exact_blocks`] blocks, then hashes of content:
    /// an image's digest, made-up blocks for its tokens, and the text after it. That tail matches
    /// other requests, but never an engine's events. The length is an estimate.
    Mixed,
}

/// A prompt under one [`Layout`]: its length, and the hashes of its blocks.
#[doc(alias = "hashed prompt")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    layout: Layout,
    tokens: u32,
    hashes: Arc<[BlockHash]>,
    exact_blocks: u32,
    fidelity: Fidelity,
}

impl View {
    /// A prompt of `tokens` tokens whose leading full blocks have `hashes`. A length too short for
    /// the hashes is raised to fit them.
    ///
    /// Under [`Fidelity::Mixed`] no hash counts as exact. Use [`mixed`](Self::mixed) to say how
    /// many are.
    pub fn new(
        layout: Layout,
        tokens: u32,
        hashes: impl Into<Arc<[BlockHash]>>,
        fidelity: Fidelity,
    ) -> Self {
        let hashes = hashes.into();
        let blocks = saturate(hashes.len());
        let tokens = tokens.max(blocks.saturating_mul(layout.block_size.get()));
        let exact_blocks = match fidelity {
            Fidelity::Exact | Fidelity::Prefix => blocks,
            Fidelity::Text | Fidelity::Mixed => 0,
        };
        Self { layout, tokens, hashes, exact_blocks, fidelity }
    }

    /// A [`Fidelity::Mixed`] prompt: the first `exact_blocks` of `hashes` are of the engine's own
    /// tokens, and the rest continue that chain with hashes of content. A count beyond the hashes
    /// is lowered to fit them.
    pub fn mixed(
        layout: Layout,
        tokens: u32,
        hashes: impl Into<Arc<[BlockHash]>>,
        exact_blocks: u32,
    ) -> Self {
        let view = Self::new(layout, tokens, hashes, Fidelity::Mixed);
        Self { exact_blocks: exact_blocks.min(saturate(view.hashes.len())), ..view }
    }

    /// The exact view of `token_ids`.
    pub fn of_tokens(layout: Layout, token_ids: &[u32], namespace: Namespace) -> Self {
        let hashes = hash_blocks(token_ids, layout.block_size, namespace);
        Self::new(layout, saturate(token_ids.len()), hashes, Fidelity::Exact)
    }

    /// The layout that this view was made for.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The prompt's length in tokens.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The chained hashes of the prompt's leading full blocks.
    pub fn hashes(&self) -> &Arc<[BlockHash]> {
        &self.hashes
    }

    /// How many of the leading hashes are of the engine's own tokens, so that its events can
    /// confirm them: all for [`Fidelity::Exact`] and [`Fidelity::Prefix`], and none for
    /// [`Fidelity::Text`].
    pub fn exact_blocks(&self) -> u32 {
        self.exact_blocks
    }

    /// The first [`exact_blocks`](Self::exact_blocks) of the hashes.
    pub fn exact_hashes(&self) -> &[BlockHash] {
        &self.hashes[..self.exact_blocks as usize]
    }

    /// How far the hashes and the length can be trusted.
    pub fn fidelity(&self) -> Fidelity {
        self.fidelity
    }
}

fn saturate(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}

/// A prompt under each layout in a pool, which is nearly always one. Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    views: SmallVec<[View; 1]>,
}

impl Prompt {
    /// Every view.
    pub fn views(&self) -> &[View] {
        &self.views
    }

    /// The view for workers with `layout`.
    pub fn view(&self, layout: Layout) -> Option<&View> {
        self.views.iter().find(|view| view.layout == layout)
    }

    /// The prompt's length in tokens under its first view, or 0 without one.
    pub fn tokens(&self) -> u32 {
        self.views.first().map_or(0, View::tokens)
    }
}

impl From<View> for Prompt {
    fn from(view: View) -> Self {
        Self { views: SmallVec::from_buf([view]) }
    }
}

impl FromIterator<View> for Prompt {
    fn from_iter<I: IntoIterator<Item = View>>(views: I) -> Self {
        Self { views: views.into_iter().collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hashes_of_the_engines_tokens_count_as_exact() {
        let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
        let hashes = [1, 2, 3].map(BlockHash::from_bits);
        let exact = |fidelity| View::new(layout, 50, hashes, fidelity).exact_blocks();
        let all = [Fidelity::Exact, Fidelity::Prefix, Fidelity::Text, Fidelity::Mixed];
        assert_eq!(all.map(exact), [3, 3, 0, 0]);

        let mixed = View::mixed(layout, 50, hashes, 2);
        assert_eq!((mixed.fidelity(), mixed.exact_hashes()), (Fidelity::Mixed, &hashes[..2]));
        assert_eq!(View::mixed(layout, 50, hashes, 9).exact_hashes(), hashes);
    }
}
