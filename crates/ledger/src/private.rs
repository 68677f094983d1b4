//! The blocks that one request shares with no other: the end of its prompt, and its output.

use std::num::NonZeroU32;

use smallvec::SmallVec;
use warmlane_core::View;

/// How many choices of one request have their output counted. Higher indices are ignored.
pub const MAX_CHOICES: u32 = 256;

/// The weight of a whole block. Weights are integers, so that what is added can be taken away.
pub(crate) const BLOCK: u128 = 1 << 32;

#[derive(Debug)]
pub(crate) struct PrivateBlocks {
    block_size: u64,
    prompt_tokens: u64,
    expected_output: Option<NonZeroU32>,
    /// The prompt's unhashed blocks and the blocks that output has opened.
    blocks: u64,
    /// How many blocks each choice has opened beyond the prompt's.
    opened: SmallVec<[u32; 2]>,
    /// The longest choice's output at the first token of its newest block.
    progress: u64,
}

impl PrivateBlocks {
    pub(crate) fn new(view: &View, expected_output: Option<NonZeroU32>) -> Self {
        let block_size = u64::from(view.layout().block_size().get());
        let prompt_tokens = u64::from(view.tokens());
        let blocks = prompt_tokens.div_ceil(block_size).saturating_sub(view.hashes().len() as u64);
        let opened = SmallVec::new();
        Self { block_size, prompt_tokens, expected_output, blocks, opened, progress: 0 }
    }

    /// Takes note that `choice` has produced `total` tokens. A lower total than before is stale.
    pub(crate) fn report(&mut self, choice: u32, total: u32) {
        if choice >= MAX_CHOICES {
            return;
        }
        let choice = choice as usize;
        let blocks = (self.prompt_tokens + u64::from(total)).div_ceil(self.block_size);
        let opened = blocks - self.prompt_tokens.div_ceil(self.block_size);
        let before = u64::from(self.opened.get(choice).copied().unwrap_or(0));
        if opened <= before {
            return;
        }
        if self.opened.len() <= choice {
            self.opened.resize(choice + 1, 0);
        }
        self.opened[choice] = opened as u32; // no more blocks than tokens
        self.blocks += opened - before;
        self.progress = self.progress.max((blocks - 1) * self.block_size + 1 - self.prompt_tokens);
    }

    /// The blocks' weight, which falls as the request nears its expected end.
    pub(crate) fn weight(&self) -> u128 {
        let whole = u128::from(self.blocks) * BLOCK;
        self.expected_output.map_or(whole, |expected| {
            let expected = u64::from(expected.get());
            whole * u128::from(expected.saturating_sub(self.progress)) / u128::from(expected)
        })
    }
}
