//! `round-robin`: each candidate in turn.

use warmlane_core::Scorecard;

use crate::{Candidate, Context, Policy};

pub(super) const NAME: &str = "round-robin";

pub(super) struct RoundRobin;

impl Policy for RoundRobin {
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
        // The cursor is a slot, not a count, so that workers coming and going skip nobody's turn.
        let slots = candidates.iter().map(|one| one.slot.index() + 1).max().unwrap_or(0);
        let cursor = context.cursor.index().min(slots);
        let mut card = Scorecard::new(NAME, &["overlap_blocks", "cost_turns"], candidates.len());
        for one in candidates {
            let slot = one.slot.index();
            let turns = (if slot < cursor { slot + slots } else { slot } - cursor) as f64;
            card.push(one.slot, &[context.blocks(one.device_tokens), turns], turns);
        }
        card
    }
}
