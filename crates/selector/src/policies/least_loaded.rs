//! `least-loaded`: the fewest running requests.

use warmlane_core::Scorecard;

use crate::{Candidate, Context, Policy};

pub(super) const NAME: &str = "least-loaded";

pub(super) struct LeastLoaded;

impl Policy for LeastLoaded {
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
        let mut card = Scorecard::new(NAME, &["overlap_blocks", "cost_requests"], candidates.len());
        for one in candidates {
            let requests = f64::from(one.requests);
            card.push(one.slot, &[context.blocks(one.device_tokens), requests], requests);
        }
        card
    }
}
