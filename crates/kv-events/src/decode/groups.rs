//! Which of a model's cache groups to index, and the size of its blocks.
//!
//! A hybrid model keeps a group for each kind of layer, and every group announces the same hashes.
//! Counting more than one would corrupt the index. Only stores name a group's kind.

use warmlane_core::BlockSize;

use super::wire::Fields;

/// How well a group stands for the whole cache, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    Unfit,
    /// A sliding window, which may be all that the model has. The engine can reuse any prefix
    /// that such a group holds whole, so indexing it never promises too much.
    Fallback,
    /// The group holds every block of every prefix.
    Dense,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Groups {
    chosen: Option<(u32, Fitness)>,
    /// A bit for each group that has announced itself. Groups past 63 share the last.
    seen: u64,
    size: Option<BlockSize>,
    /// Whether `size` came from a run of blocks, and so cannot be that of a partly filled one.
    size_is_sure: bool,
}

impl Groups {
    /// Learns a store's group. True if that displaces the group indexed so far.
    pub(super) fn learn_kind(&mut self, store: &Fields<'_>) -> bool {
        let Some(group) = store.group else { return false };
        let fitness = match store.kind {
            Some(b"full_attention" | b"mla_attention" | b"sink_full_attention") => Fitness::Dense,
            Some(b"sliding_window" | b"sliding_window_mla" | b"unknown") if group == 0 => {
                Fitness::Fallback
            }
            Some(_) => Fitness::Unfit,
            // An offload placeholder says nothing about its group.
            None if store.tokens.is_empty() => return false,
            None if self.seen & bit(group) != 0 => return false,
            None => Fitness::Dense,
        };
        self.seen |= bit(group);
        if fitness <= self.chosen.map_or(Fitness::Unfit, |(_, fitness)| fitness) {
            return false;
        }
        let displaced = self.chosen.is_some_and(|(old, _)| old != group);
        *self = Self { chosen: Some((group, fitness)), seen: self.seen, ..Self::default() };
        displaced
    }

    /// Learns from a store of the indexed group on the device.
    pub(super) fn learn_size(&mut self, store: &Fields<'_>) {
        let size = BlockSize::new(store.block_size);
        if size.is_none() || store.tokens.len() < store.block_size as usize {
            return;
        }
        if store.hashes.len() > 1 {
            self.size = size;
            self.size_is_sure = true;
        } else if size > self.size {
            self.size = size;
            self.size_is_sure = false;
        }
    }

    pub(super) fn has_chosen(&self) -> bool {
        self.chosen.is_some()
    }

    /// Whether the events of `group` count. Until one is chosen, those of an unknown group do:
    /// after a resume, a missed removal would be a false hit.
    pub(super) fn indexes(&self, group: Option<u32>) -> bool {
        match (group, self.chosen) {
            (None, _) => true,
            (Some(group), Some((chosen, _))) => group == chosen,
            (Some(group), None) => self.seen & bit(group) == 0,
        }
    }

    /// The size of a full block, as far as is known.
    pub(super) fn size(&self) -> Option<BlockSize> {
        self.size
    }

    /// The size, unless it may be that of a partly filled block, which hybrid models announce.
    pub(super) fn trusted_size(&self) -> Option<BlockSize> {
        let is_hybrid = self.seen.count_ones() > 1;
        if self.size_is_sure || !is_hybrid { self.size } else { None }
    }
}

fn bit(group: u32) -> u64 {
    1 << group.min(63)
}
