//! `two-tier`: SGLang's rule. Follow the cache while the pool is balanced, else the shortest queue.

use warmlane_core::Scorecard;

use crate::{Candidate, Context, Habits, Policy};

pub(super) const NAME: &str = "two-tier";

const TERMS: &[&str] = &["overlap_blocks", "cost_requests", "cost_not_warmest"];

/// The pool is unbalanced when its busiest and idlest workers differ by more than both of these.
/// The values are those of the rule that the policy follows, and were not tuned here.
const REQUEST_GAP: f64 = 32.0;
const REQUEST_RATIO: f64 = 1.1;

pub(super) struct TwoTier;

impl Policy for TwoTier {
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
        let requests = || candidates.iter().map(|one| one.requests);
        let most = f64::from(requests().max().unwrap_or(0));
        let fewest = f64::from(requests().min().unwrap_or(0));
        let balanced = most - fewest <= REQUEST_GAP || most <= REQUEST_RATIO * fewest;
        // A candidate with fewer cached tokens than this cannot win. At 0, the cache is ignored.
        let mut required_tokens = 0;
        if balanced
            && !context.load_only
            && let Some(warmest) = candidates.iter().max_by_key(|one| one.device_tokens)
            && warmest.device_tokens > warmest.prompt_tokens / 2
        {
            required_tokens = warmest.device_tokens;
        }

        let mut card = Scorecard::new(NAME, TERMS, candidates.len());
        for one in candidates {
            let requests = f64::from(one.requests);
            // More than any count of requests, so that a colder worker cannot win.
            let colder = if one.device_tokens < required_tokens { most + 1.0 } else { 0.0 };
            let overlap = context.blocks(one.device_tokens);
            card.push(one.slot, &[overlap, requests, colder], requests + colder);
        }
        card
    }

    fn habits(&self) -> Habits {
        Habits { predict: true, ..Habits::default() }
    }
}
