//! `latency`: each candidate priced in seconds, the request's own and those that it costs others.
//!
//! `docs/routing.md` explains each term. The constants were chosen on the simulated workloads of
//! `docs/performance/routing.md`, which says which of them were held out.

use warmlane_core::Scorecard;

use super::{Settings, TierCredits};
use crate::{Candidate, Context, Habits, Policy, QueueOrder};

pub(super) const NAME: &str = "latency";

const TERMS: &[&str] = &[
    "overlap_blocks",
    "slowness",
    "cache_demand",
    "copy_credit",
    "cost_wait",
    "cost_prefill",
    "cost_others",
    "cost_decode",
    "cost_memory",
    "cost_eviction",
    "cost_crowding",
];

/// A request sits out the step that is under way, and then its own.
const STEPS: f64 = 2.0;
/// A prefill stalls each request that is decoding there. This much of that time is charged.
const STALL: f64 = 0.02;
/// This much of the time that is spent decoding is charged. It decides among workers that would give
/// the first token about equally soon. More than this delays first tokens, and gains little in return.
const DECODE: f64 = 0.002;
/// Past this part of its capacity, a worker evicts what is still wanted, and soon cannot admit.
const FULL: f64 = 0.8;
/// Each token of KV past that part costs as much as computing this many tokens.
const OVERFLOW: f64 = 2.0;
/// Once conversations want more than this part of a worker's cache, a prefill may evict one of them.
/// It lies well below 1, as they grow, and as finished ones keep their place for a while.
const CONTESTED: f64 = 0.4;
/// From this demand on, all that a prefill evicts is wanted, so its price rises no further.
const THRASHING: f64 = 1.2;
/// Between those two, each unit of demand costs this many times the prefill. An evicted conversation
/// evicts another when it returns, so the highest price is several prefills.
const EVICTION: f64 = 5.0;
/// A prefix that running requests share is likely to bring this many times their work again, which a
/// copy of it would take a part of. More makes copies of prefixes that are only briefly popular.
const FUTURE_SHARERS: f64 = 3.0;
/// A copy takes over such work only while the warmest worker has over this many times the load of
/// the copy's worker. Between workers that are about as busy, it would only take up memory.
const IMBALANCE: f64 = 1.3;
/// Repeating work that a warmer worker has done takes time from the whole fleet, so this part of it
/// is charged a second time.
const REPEAT: f64 = 0.5;
/// That part grows by this much with each running request, as a busy worker's time is dearer.
const REPEAT_PER_REQUEST: f64 = 0.3;
/// Replies of more tokens than this keep many requests running on a worker that has time to spare, so
/// each of them counts for less there.
const SHORT_REPLY: f64 = 150.0;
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
        let on_device = f64::from(one.device_tokens);
        // Few candidates have any in a slower tier, and all else that is priced waits for this sum.
        if one.host_tokens | one.disk_tokens == 0 {
            return on_device;
        }
        on_device + self.tiers.offloaded_tokens(one)
    }

    /// The most tokens that any candidate has cached, and the least load among those that have them.
    fn warmest(&self, candidates: &[Candidate]) -> (f64, f64) {
        let (mut most_cached, mut least_load) = (0.0, f64::INFINITY);
        for one in candidates {
            let cached = self.cached_tokens(one);
            if cached >= most_cached {
                let load = f64::from(one.requests) * one.slowness;
                if cached > most_cached || load < least_load {
                    (most_cached, least_load) = (cached, load);
                }
            }
        }
        (most_cached, least_load)
    }
}

impl Policy for Latency {
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
        let Context { timing, common_tokens, .. } = *context;
        let (most_cached, warm_load) = self.warmest(candidates);

        let mut card = Scorecard::new(NAME, TERMS, candidates.len());
        // Where requests are seldom followed up, a full cache holds little that will be missed.
        let eviction_price = EVICTION * context.follow_up_chance;
        let repeat_per_request =
            REPEAT_PER_REQUEST * SHORT_REPLY / larger(SHORT_REPLY, context.output_tokens);
        let mut shared = SharedCosts::default();
        for one in candidates {
            let requests = f64::from(one.requests);
            let key = (one.prompt_tokens, self.cached_tokens(one), one.share < UNDERUSED);
            if Some(key) != shared.key {
                shared = SharedCosts::new(context, key, most_cached);
            }
            let SharedCosts { uncached, overlap, whole_work, mut work, least_work, .. } = shared;
            let mut others = 0.0;
            if work > least_work {
                // A copy of a prefix also serves the later requests that share it. So this request
                // pays only a part, which is smaller the more work those bring.
                let copy = work - least_work;
                let mut own_part = 1.0;
                if warm_load > IMBALANCE * requests * one.slowness {
                    let movable = warm_load / one.slowness - IMBALANCE * requests;
                    let sharers_work = smaller(movable, context.sharers) * shared.sharer_work;
                    own_part = copy / (copy + sharers_work);
                    work = least_work + own_part * copy;
                }
                let repeat = (REPEAT + repeat_per_request * requests) * copy;
                others = own_part * (repeat + STEPS * timing.overhead);
            }
            others += STALL * requests * work;

            // The ledger shows prompts, and each running request will add a reply to its own.
            let outputs = context.output_tokens * requests;
            let step = timing.step(one.context_tokens + outputs);
            let wait = one.backlog_seconds + STEPS * one.slowness * step;
            let prefill = one.slowness * work;
            // Each token of the reply takes a step, which also computes a token for each running
            // request. In turn, this request lengthens the steps of each of those.
            let token_seconds = step + requests * (timing.per_token + shared.own_token);
            let decode = DECODE * context.output_tokens * one.slowness * token_seconds;
            let kv_tokens = one.active_tokens + outputs;
            let excess = kv_tokens + f64::from(one.new_tokens) - FULL * one.capacity_tokens;
            let memory = OVERFLOW * larger(0.0, excess) * timing.per_token;
            // The demand is taken halfway through the prefill.
            let wanted = kv_tokens + one.paused_tokens + 0.5 * uncached;
            let demand = wanted / larger(1.0, one.capacity_tokens);
            let eviction = eviction_price * (demand.clamp(CONTESTED, THRASHING) - CONTESTED) * work;
            // Only a new conversation is steered by share. A follow-up stays with its cache.
            let crowding = match common_tokens {
                Some(_) => crowdedness(one.share) * (least_work + STEPS * timing.overhead),
                None => 0.0,
            };
            let slowness = one.slowness;
            let waived = slowness * (whole_work - work);
            card.push(
                one.slot,
                &[
                    overlap, slowness, demand, waived, wait, prefill, others, decode, memory,
                    eviction, crowding,
                ],
                // Sums that do not wait for each other are made side by side.
                (wait + prefill) + (others + decode) + (memory + crowding + eviction),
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

/// What is the same for candidates that see a prompt of one length, hold as much of it, and are
/// underused or not. In a large pool, that is nearly all of them. Times are in seconds.
#[derive(Clone, Copy, Default)]
struct SharedCosts {
    /// The prompt's tokens, the cached ones, and whether the candidate is underused.
    key: Option<(u32, f64, bool)>,
    uncached: f64,
    overlap: f64,
    /// The prefill of all that is not cached.
    whole_work: f64,
    /// The part of that prefill that the request is charged for.
    work: f64,
    /// The prefill on the warmest candidate.
    least_work: f64,
    /// What the request adds to each step while it decodes.
    own_token: f64,
    /// The later work that each running request with the same prefix stands for.
    sharer_work: f64,
}

impl SharedCosts {
    fn new(context: &Context, key: (u32, f64, bool), most_cached: f64) -> Self {
        let (prompt_tokens, cached, is_underused) = key;
        let (timing, prompt) = (context.timing, f64::from(prompt_tokens));
        // Later conversations will reuse a popular prefix that is copied to an underused worker. So
        // that worker is priced as if it held the prefix already.
        let free = context.common_tokens.filter(|_| is_underused).map_or(0.0, f64::from);
        let least_work = work_after(context, most_cached, prompt);
        let own_token = timing.per_token + timing.per_active_token * prompt;
        Self {
            key: Some(key),
            uncached: larger(0.0, prompt - cached),
            overlap: context.blocks(cached),
            whole_work: work_after(context, cached, prompt),
            work: work_after(context, larger(cached, free), prompt),
            least_work,
            own_token,
            sharer_work: FUTURE_SHARERS * (least_work + context.output_tokens * own_token),
        }
    }
}

/// The time that a typical worker takes for what follows the first `cached` tokens of a prompt.
#[inline]
fn work_after(context: &Context, cached: f64, prompt: f64) -> f64 {
    if context.load_only || cached >= prompt { 0.0 } else { context.timing.prefill(cached, prompt) }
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

/// The smaller of two numbers, as [`larger`] is the larger.
#[inline]
fn smaller(one: f64, other: f64) -> f64 {
    if other < one { other } else { one }
}
