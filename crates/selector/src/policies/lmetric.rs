//! `lmetric`: the prefill that a worker would have, times the requests that it would run.

use warmlane_core::Scorecard;

use crate::{Candidate, Context, Policy};

pub(super) const NAME: &str = "lmetric";

const TERMS: &[&str] = &["overlap_blocks", "prefill_tokens", "active_requests", "cost_product"];

pub(super) struct Lmetric;

impl Policy for Lmetric {
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
        let mut card = Scorecard::new(NAME, TERMS, candidates.len());
        for one in candidates {
            let prefill = if context.load_only {
                0.0
            } else {
                one.prefill_tokens as f64 + f64::from(one.uncached_tokens())
            };
            let requests = f64::from(one.requests);
            let cost = prefill.max(1.0) * (requests + 1.0);
            card.push(
                one.slot,
                &[context.blocks(one.device_tokens), prefill, requests, cost],
                cost,
            );
        }
        card
    }
}
