//! What all decisions share until the members change, laid out to be read in one sweep.

use std::sync::Arc;

use warmlane_core::{BlockSize, Layout, Roster, Slot};

use super::members::{Availability, MemberState, available, present};

/// The little that a decision reads of each member.
#[derive(Clone, Copy, Debug)]
pub(super) struct MemberBrief {
    pub(super) slot: Slot,
    /// Infinite if unknown.
    pub(super) capacity_tokens: f64,
}

/// The members that share one layout, in slot order.
#[derive(Debug, Default)]
pub(super) struct LayoutGroup {
    pub(super) available: Vec<MemberBrief>,
    pub(super) available_or_draining: Vec<MemberBrief>,
}

#[derive(Debug)]
pub(super) struct MemberSnapshot {
    pub(super) roster: Roster,
    pub(super) layouts: Arc<[Layout]>,
    /// One for each of `layouts`.
    pub(super) groups: Vec<LayoutGroup>,
    pub(super) largest_block: BlockSize,
    /// How many members share the pool's requests. It is 1 even when none is available, because a
    /// draining member may still be given one.
    pub(super) sharers: usize,
}

impl MemberSnapshot {
    pub(super) fn of(slots: &[Option<MemberState>]) -> Self {
        let mut layouts = Vec::new();
        let mut groups = Vec::new();
        for (slot, MemberState { member, availability, .. }) in present(slots) {
            let known = layouts.iter().position(|&layout| layout == member.layout);
            if known.is_none() {
                layouts.push(member.layout);
                groups.push(LayoutGroup::default());
            }
            let group = &mut groups[known.unwrap_or(layouts.len() - 1)];
            let capacity_tokens = member.capacity_tokens.map_or(f64::INFINITY, |all| all as f64);
            let brief = MemberBrief { slot, capacity_tokens };
            if *availability == Availability::Available {
                group.available.push(brief);
            }
            if *availability != Availability::Unavailable {
                group.available_or_draining.push(brief);
            }
        }
        let target = |state: &Option<MemberState>| Some(state.as_ref()?.member.target.clone());
        let largest_block = layouts.iter().map(|layout| layout.block_size()).max();
        Self {
            roster: slots.iter().map(target).collect(),
            layouts: layouts.into(),
            groups,
            largest_block: largest_block.unwrap_or(BlockSize::DEFAULT),
            sharers: available(slots).count().max(1),
        }
    }
}
