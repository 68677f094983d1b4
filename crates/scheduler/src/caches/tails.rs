//! Prompts with media that were routed to members that publish events.
//!
//! Events can confirm such a prompt only up to its first image. The rest, its *tail*, is known only
//! from having been routed. An engine evicts a prompt from its end, so once events show that any of
//! the exact part has gone, the tail has gone before it, and the prompt is forgotten. Storing the
//! exact part again does not bring it back.

use std::collections::VecDeque;

use foldhash::HashMap;
use warmlane_core::{BlockHash, Slot, View};
use warmlane_indexer::CacheIndex;
use warmlane_ledger::{BookingId, Entry, Ledger};

/// The most prompts kept for one member. It bounds the work for each batch of evictions, which may
/// need one index lookup for each. The turns of one conversation count as one prompt.
const MAX_PROMPTS: usize = 512;

/// Names one remembered prompt.
pub(super) type TailId = BookingId;

struct Remembered {
    id: TailId,
    view: View,
    /// How many blocks of the exact part the member's events last showed.
    shown: u32,
}

#[derive(Default)]
pub(super) struct Tails {
    /// By slot, least recently used first.
    prompts: Vec<VecDeque<Remembered>>,
    /// The same prompts, in a form that can be searched by prefix and counts shared blocks once.
    prefixes: Ledger,
}

impl Tails {
    /// Whether no prompt was ever remembered.
    pub(super) fn is_unused(&self) -> bool {
        self.prompts.is_empty()
    }

    /// Remembers `view`. The least recently used prompts make room for it.
    pub(super) fn insert(
        &mut self,
        slot: Slot,
        view: &View,
        capacity_blocks: usize,
        index: &dyn CacheIndex,
    ) -> TailId {
        if self.prompts.len() <= slot.index() {
            self.prompts.resize_with(slot.index() + 1, VecDeque::new);
        }
        let prompts = &mut self.prompts[slot.index()];
        let id = self.prefixes.book(Entry::new(slot, view));
        while prompts.len() >= MAX_PROMPTS
            || self.prefixes.load(slot).blocks > capacity_blocks as f64
        {
            let Some(oldest) = prompts.pop_front() else { break };
            self.prefixes.free(oldest.id);
        }
        let shown = index.overlap(slot, view.exact_hashes());
        prompts.push_back(Remembered { id, view: view.clone(), shown });
        id
    }

    /// Raises each slot's entry of `blocks` to the leading blocks of `hashes` that are remembered.
    pub(super) fn raise_to_match(&self, hashes: &[BlockHash], blocks: &mut [u32]) {
        self.prefixes.shared(hashes, blocks);
    }

    /// Forgets one prompt, and says whether it was still remembered.
    pub(super) fn remove(&mut self, slot: Slot, id: TailId) -> bool {
        let mut found = false;
        self.retain(slot, |prompt| {
            found |= prompt.id == id;
            prompt.id != id
        });
        found
    }

    /// Forgets the prompts that `view` continues, such as the earlier turns of its conversation.
    pub(super) fn remove_prefixes_of(&mut self, slot: Slot, view: &View) {
        self.retain(slot, |prompt| {
            let earlier = prompt.view.hashes();
            // A hash covers all before it, so the last one decides.
            view.hashes().get(earlier.len() - 1) != earlier.last()
        });
    }

    /// Forgets the prompts, other than `spared`, that have the block of `view` at `position`.
    pub(super) fn remove_sharing(
        &mut self,
        slot: Slot,
        view: &View,
        position: usize,
        spared: Option<TailId>,
    ) {
        let Some(block) = view.hashes().get(position) else { return };
        self.retain(slot, |prompt| {
            Some(prompt.id) == spared || prompt.view.hashes().get(position) != Some(block)
        });
    }

    /// Forgets all of a member's prompts, other than `spared`.
    pub(super) fn clear(&mut self, slot: Slot, spared: Option<TailId>) {
        self.retain(slot, |prompt| Some(prompt.id) == spared);
    }

    /// Follows a change that may have taken blocks out of `index`.
    pub(super) fn follow_evictions(&mut self, slot: Slot, index: &dyn CacheIndex) {
        if self.is_unused() {
            return;
        }
        // Many prompts have the same exact part, which is then looked up once.
        let mut overlaps = HashMap::default();
        self.retain(slot, |prompt| {
            let exact = prompt.view.exact_hashes();
            let shown = *overlaps
                .entry(exact.last().copied())
                .or_insert_with(|| index.overlap(slot, exact));
            let kept = shown >= prompt.shown;
            prompt.shown = shown;
            kept
        });
    }

    /// Follows a change that has only added blocks to `index`.
    pub(super) fn follow_stores(&mut self, slot: Slot, index: &dyn CacheIndex) {
        for prompt in self.prompts.get_mut(slot.index()).into_iter().flatten() {
            if prompt.shown < prompt.view.exact_blocks() {
                prompt.shown = index.overlap(slot, prompt.view.exact_hashes());
            }
        }
    }

    /// Notes that the router has dropped a member's index, which is no eviction by the engine.
    pub(super) fn follow_dropped_index(&mut self, slot: Slot) {
        for prompt in self.prompts.get_mut(slot.index()).into_iter().flatten() {
            prompt.shown = 0;
        }
    }

    fn retain(&mut self, slot: Slot, mut keep: impl FnMut(&mut Remembered) -> bool) {
        let Some(prompts) = self.prompts.get_mut(slot.index()) else { return };
        prompts.retain_mut(|prompt| {
            let kept = keep(prompt);
            if !kept {
                self.prefixes.free(prompt.id);
            }
            kept
        });
    }
}
