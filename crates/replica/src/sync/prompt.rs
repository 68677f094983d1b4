//! A booking's prompt as replicas know it, and the items that carry it.
//!
//! A `Booked` item holds hashes of one kind: of the engine's tokens, or of text. A prompt with
//! media has both, so it takes two items in a row under one id, with the exact part first. A router
//! that does not know this rule keeps the first prompt that it hears for an id, and so sees the
//! exact part.

use std::iter::Peekable;
use std::sync::Arc;

use warmlane_core::{BlockHash, Fidelity, Layout, View};

use crate::format::{Brief, Hashes, Item, Prompt};

/// The leading blocks of a booking's prompt.
#[derive(Clone, Debug, Default)]
pub(super) struct SharedPrompt {
    block_size: u32,
    hashes: Arc<[BlockHash]>,
    /// How many of `hashes` are of the engine's tokens.
    exact_blocks: usize,
}

impl SharedPrompt {
    pub(super) fn of(view: &View) -> Self {
        Self {
            block_size: view.layout().block_size().get(),
            hashes: Arc::clone(view.hashes()),
            exact_blocks: view.exact_hashes().len(),
        }
    }

    /// Reads the prompt of a `Booked` item, with its tail if that is the next of `following`.
    pub(super) fn read(
        id: u64,
        first: Prompt,
        following: &mut Peekable<impl Iterator<Item = Item>>,
    ) -> Self {
        let Prompt { block_size, of_text, hashes: Hashes(mut hashes) } = first;
        if of_text {
            return Self { block_size, hashes, exact_blocks: 0 };
        }
        let exact_blocks = hashes.len();
        let is_tail = |item: &Item| match item {
            Item::Booked { brief, prompt } => brief.id == id && prompt.of_text,
            _ => false,
        };
        if let Some(Item::Booked { prompt: tail, .. }) = following.next_if(is_tail) {
            hashes = hashes.iter().chain(tail.hashes.0.iter()).copied().collect();
        }
        Self { block_size, hashes, exact_blocks }
    }

    /// The one or two items that announce a booking, with at most `most_hashes` between them. Peers
    /// count the blocks past those as shared with no other request.
    pub(super) fn items(&self, brief: Brief, most_hashes: usize) -> Vec<Item> {
        let named = &self.hashes[..self.hashes.len().min(most_hashes)];
        let (exact, tail) = named.split_at(self.exact_blocks.min(named.len()));
        let share = |part: &[BlockHash]| {
            let is_whole = part.len() == self.hashes.len();
            Hashes(if is_whole { Arc::clone(&self.hashes) } else { part.into() })
        };
        let block_size = self.block_size;
        let mut items = Vec::new();
        if !exact.is_empty() || tail.is_empty() {
            let prompt = Prompt { block_size, of_text: false, hashes: share(exact) };
            items.push(Item::Booked { brief, prompt });
        }
        if !tail.is_empty() {
            let prompt = Prompt { block_size, of_text: true, hashes: share(tail) };
            items.push(Item::Booked { brief, prompt });
        }
        items
    }

    pub(super) fn blocks(&self) -> usize {
        self.hashes.len()
    }

    /// The prompt as a rank with `layout` sees it. Hashes of another block size are left out.
    pub(super) fn view(&self, layout: Layout, tokens: u32) -> View {
        let hashes = Arc::clone(&self.hashes);
        if self.block_size != layout.block_size().get() {
            View::new(layout, tokens, [], Fidelity::Prefix)
        } else if self.exact_blocks == hashes.len() {
            View::new(layout, tokens, hashes, Fidelity::Prefix)
        } else if self.exact_blocks == 0 {
            View::new(layout, tokens, hashes, Fidelity::Text)
        } else {
            // One message holds far fewer hashes than a `u32` counts.
            View::mixed(layout, tokens, hashes, self.exact_blocks as u32)
        }
    }
}
