//! The built-in policies, one a file.

mod latency;
mod least_loaded;
mod linear;
mod lmetric;
mod round_robin;
mod two_tier;

use crate::{Candidate, Policy};

/// The names that [`policy_named`] knows.
pub const POLICY_NAMES: &[&str] = &[
    latency::NAME,
    linear::NAME,
    linear::TUNED_NAME,
    lmetric::NAME,
    two_tier::NAME,
    least_loaded::NAME,
    round_robin::NAME,
];

/// The policy to use when none is named.
pub const DEFAULT_POLICY: &str = latency::NAME;

/// The weights of `linear` and `linear-tuned`; `latency` reads only the tiers' credits. `None`
/// leaves a policy's own value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The credit for a block in the GPU cache.
    pub overlap_score_credit: Option<f64>,
    /// How fast that credit fades on a worker with more prefill booked than the others.
    pub overlap_credit_decay: Option<f64>,
    /// The cost of a block of prefill, against 1 for an active block.
    pub prefill_load_scale: Option<f64>,
    /// The cost of a running request, in blocks.
    pub request_weight: Option<f64>,
    /// The credit for a block in host memory.
    pub host_credit: Option<f64>,
    /// The credit for a block on disk.
    pub disk_credit: Option<f64>,
    /// Above 0, the winner is drawn, and cheaper candidates are likelier.
    pub temperature: Option<f64>,
}

/// The built-in policy called `name`, or `None` if that is not one of [`POLICY_NAMES`].
pub fn policy_named(name: &str, settings: &Settings) -> Option<Box<dyn Policy>> {
    Some(match name {
        latency::NAME => Box::new(latency::Latency::new(settings)),
        linear::NAME => Box::new(linear::Linear::new(settings)),
        linear::TUNED_NAME => Box::new(linear::Linear::tuned(settings)),
        lmetric::NAME => Box::new(lmetric::Lmetric),
        two_tier::NAME => Box::new(two_tier::TwoTier),
        least_loaded::NAME => Box::new(least_loaded::LeastLoaded),
        round_robin::NAME => Box::new(round_robin::RoundRobin),
        _ => return None,
    })
}

/// The credits are those of the `linear` cost, which follows Dynamo. They were not tuned here.
const DEFAULT_HOST_CREDIT: f64 = 0.75;
const DEFAULT_DISK_CREDIT: f64 = 0.25;

/// What a cached token is worth in each slower tier, against 1 in the GPU cache.
#[derive(Clone, Copy, Debug)]
struct TierCredits {
    host: f64,
    disk: f64,
}

impl TierCredits {
    fn new(settings: &Settings) -> Self {
        Self {
            host: settings.host_credit.unwrap_or(DEFAULT_HOST_CREDIT),
            disk: settings.disk_credit.unwrap_or(DEFAULT_DISK_CREDIT),
        }
    }

    /// The worth in tokens of what `candidate` holds outside its GPU.
    #[inline]
    fn offloaded_tokens(self, candidate: &Candidate) -> f64 {
        self.host * f64::from(candidate.host_tokens) + self.disk * f64::from(candidate.disk_tokens)
    }

    /// The prompt tokens that no tier makes up for.
    fn uncached_tokens(self, candidate: &Candidate) -> u32 {
        candidate.uncached_tokens().saturating_sub(self.offloaded_tokens(candidate) as u32)
    }
}
