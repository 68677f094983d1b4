//! The order of a request's legs in a fleet of prefill and decode workers.
//!
//! The decode worker is always booked first, and the prefill worker after it. So a finished prefill
//! never waits for room to decode, and two requests cannot each hold what the other waits for.

use warmlane_core::Decision;

/// When a prompt is cheaper to compute on its decode worker than to compute elsewhere and move.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SkipRule {
    /// The rule holds only if the decode worker lacks fewer tokens of the prompt than this.
    pub uncached_tokens: u32,
    /// The rule holds only if the decode worker lacks less than this share of the prompt.
    pub uncached_share: f64,
}

impl Default for SkipRule {
    fn default() -> Self {
        Self { uncached_tokens: 2048, uncached_share: 0.7 }
    }
}

/// What follows the choice of a decode worker.
#[doc(alias = "PrefillPlan")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// A prefill worker computes the prompt.
    RemotePrefill,
    /// The decode worker serves the whole request.
    DecodeAlone,
}

impl Order {
    /// The order for a request that the decode pool has placed with `decode`.
    pub fn after(decode: &Decision, prefill_available: bool, skip: Option<SkipRule>) -> Self {
        let uncached = decode.prompt_tokens().saturating_sub(decode.chosen_tokens());
        let little_to_do = skip.is_some_and(|rule| {
            uncached < rule.uncached_tokens
                && f64::from(uncached) < rule.uncached_share * f64::from(decode.prompt_tokens())
        });
        if prefill_available && !little_to_do { Self::RemotePrefill } else { Self::DecodeAlone }
    }
}
