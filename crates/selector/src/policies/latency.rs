//! `latency`: each candidate priced in seconds, the request's own and those that it costs others.
//!
//! `docs/routing.md` explains each term. The constants were chosen on the simulated workloads of
//! `docs/performance/routing.md`, of which one is a recorded trace.

use warmlane_core::Scorecard;

use super::{Settings, TierCredits};
use crate::{Candidate, Context, Habits, Policy, QueueOrder};

pub(super) const NAME: &str = "latency";

const TERMS: &[&str] = &[
    "overlap_blocks",
    "slowness",
    "cost_wait",
    "cost_prefill",
    "cost_others",
    "cost_memory",
    "cost_crowding",
];

/// A request sits out the step that is under way, and then its own.
const STEPS: f64 = 2.0;
/// The KV that a running request is taken to hold beyond what the ledger shows.
const OUTPUT_TOKENS: f64 = 256.0;
/// A prefill stalls each request that is decoding there. This much of that time is charged.
const STALL: f64 = 0.04;
/// Past this part of its capacity, a worker evicts what is still wanted, and soon cannot admit.
const FULL: f64 = 0.8;
/// Each token of KV past that part costs as much as computing this many tokens.
const OVERFLOW: f64 = 2.0;
/// A worker with less than this share of the recent requests is underused. An even share is 1.
const UNDERUSED: f64 = 0.5;
/// A worker with more than this share is crowded.
const CROWDED: f64 = 1.5;
/// Between those two, this much of a difference in share is ignored. The rest only breaks ties.
const IGNORED_SHARE: f64 = 0.999;

pub(super) struct Latency {
    tiers: TierCredits,
}

impl Latency {
    pub(super) fn new(settings: &Settings) -> Self {
        Self { tiers: TierCredits::new(settings) }
    }

    #[inline]
    fn cached_tokens(&self, one: &Candidate) -> f64 {
        f64::from(one.device_tokens) + self.tiers.offloaded_tokens(one)
    }
}

impl Policy for Latency {
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
        let Context { timing, load_only, common_tokens, .. } = *context;
        let most_cached = candidates.iter().map(|one| self.cached_tokens(one)).fold(0.0, larger);

        let mut card = Scorecard::new(NAME, TERMS, candidates.len());
        for one in candidates {
            let cached = self.cached_tokens(one);
            let (prompt, requests) = (f64::from(one.prompt_tokens), f64::from(one.requests));
            let work_after = |cached: f64| {
                if load_only || cached >= prompt { 0.0 } else { timing.prefill(cached, prompt) }
            };
            // Later conversations will reuse a popular prefix that is copied to an underused
            // worker. So that worker is priced as if it held the prefix already.
            let free =
                if one.share < UNDERUSED { common_tokens.map_or(0.0, f64::from) } else { 0.0 };
            let (work, least_work) = (work_after(larger(cached, free)), work_after(most_cached));
            let kv_tokens = one.active_tokens + OUTPUT_TOKENS * requests;

            let wait = one.backlog_seconds + STEPS * one.slowness * timing.step(kv_tokens);
            let prefill = one.slowness * work;
            // Repeating work that a warmer worker has done takes time from the whole fleet, and
            // evicts other prompts. So it is charged a second time.
            let repeated =
                if work > least_work { work - least_work + STEPS * timing.overhead } else { 0.0 };
            let others = repeated + STALL * requests * work;
            let excess = kv_tokens + f64::from(one.new_tokens) - FULL * one.capacity_tokens;
            let memory = OVERFLOW * larger(0.0, excess) * timing.per_token;
            // Only a new conversation is steered by share. A follow-up stays with its cache.
            let crowding = match common_tokens {
                Some(_) => crowdedness(one.share) * (least_work + STEPS * timing.overhead),
                None => 0.0,
            };
            card.push(
                one.slot,
                &[context.blocks(cached), one.slowness, wait, prefill, others, memory, crowding],
                wait + prefill + others + memory + crowding,
            );
        }
        card
    }

    fn habits(&self) -> Habits {
        Habits { predict: true, hold: true, order: QueueOrder::ShortestFirst, ..Habits::default() }
    }

    fn prefill_tokens(&self, winner: &Candidate) -> u32 {
        self.tiers.uncached_tokens(winner)
    }
}

/// Rises with a worker's share, but between underused and crowded only enough to break ties.
#[inline]
fn crowdedness(share: f64) -> f64 {
    share - IGNORED_SHARE * (share.clamp(UNDERUSED, CROWDED) - UNDERUSED)
}

/// The larger of two numbers. `f64::max` also handles NaN, which makes it slower.
#[inline]
fn larger(one: f64, other: f64) -> f64 {
    if other > one { other } else { one }
}
