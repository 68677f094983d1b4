//! `latency`: each candidate priced in seconds, the request's own and those that it costs others.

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
/// Each token past that is charged as this many computed.
const OVERFLOW: f64 = 2.0;
/// A worker with less than this share is underused, and one with more than this crowded.
const UNDERUSED: f64 = 0.5;
const CROWDED: f64 = 1.5;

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
            let work_after = |cached: f64| match load_only || cached >= prompt {
                true => 0.0,
                false => timing.prefill(cached, prompt),
            };
            // Copying a common prefix to an underused worker pays for itself, so it is free.
            let free = common_tokens.filter(|_| one.share < UNDERUSED).map_or(0.0, f64::from);
            let (work, least_work) = (work_after(larger(cached, free)), work_after(most_cached));
            let kv_tokens = one.active_tokens + OUTPUT_TOKENS * requests;

            let wait = one.backlog_seconds + STEPS * one.slowness * timing.step(kv_tokens);
            let prefill = one.slowness * work;
            // Work that another worker has done already takes the fleet's time, and evicts.
            let repeated = match work > least_work {
                true => work - least_work + STEPS * timing.overhead,
                false => 0.0,
            };
            let others = repeated + STALL * requests * work;
            let excess = kv_tokens + f64::from(one.new_tokens) - FULL * one.capacity_tokens;
            let memory = OVERFLOW * larger(0.0, excess) * timing.per_token;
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
    share - 0.999 * (share.clamp(UNDERUSED, CROWDED) - UNDERUSED)
}

/// `f64::max` without its care for NaN.
#[inline]
fn larger(one: f64, other: f64) -> f64 {
    if other > one { other } else { one }
}
