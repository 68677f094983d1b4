//! `linear` and `linear-tuned`: the cost of NVIDIA Dynamo's router, a weighted sum of blocks.

use warmlane_core::Scorecard;

use super::{Settings, TierCredits};
use crate::{Candidate, Context, Habits, Policy};

pub(super) const NAME: &str = "linear";
pub(super) const TUNED_NAME: &str = "linear-tuned";

const TERMS: &[&str] = &[
    "overlap_blocks",
    "raw_prefill_blocks",
    "overlap_credit_blocks",
    "overlap_credit_decay",
    "prefill_load_scale",
    "adjusted_prefill_blocks",
    "decode_blocks",
    "cost_prefill",
    "cost_decode",
    "cost_requests",
];

pub(super) struct Linear {
    name: &'static str,
    settings: Settings,
    credit: f64,
    scale: f64,
    /// The preset's weight of a request, in tokens, so that it means the same at any block size.
    request_tokens: f64,
}

impl Linear {
    pub(super) fn new(settings: &Settings) -> Self {
        Self { name: NAME, settings: *settings, credit: 1.0, scale: 1.0, request_tokens: 0.0 }
    }

    /// Dynamo's preset for agents, whose request weight is 64 blocks of 16 tokens.
    pub(super) fn tuned(settings: &Settings) -> Self {
        let request_tokens = 64.0 * 16.0;
        Self { name: TUNED_NAME, credit: 2.0, scale: 4.0, request_tokens, ..Self::new(settings) }
    }
}

impl Policy for Linear {
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
        let Self { settings, .. } = self;
        let (credit, prefill_tracked) = if context.load_only {
            (0.0, 0.0)
        } else {
            (settings.overlap_score_credit.unwrap_or(self.credit), 1.0)
        };
        let scale = settings.prefill_load_scale.unwrap_or(self.scale);
        let request_weight = settings.request_weight.unwrap_or(context.blocks(self.request_tokens));
        let tiers = TierCredits::new(settings);
        let decay_rate = settings.overlap_credit_decay.unwrap_or(0.0);
        let mut least_prefill = 0;
        if decay_rate != 0.0 {
            least_prefill = candidates.iter().map(|one| one.prefill_tokens).min().unwrap_or(0);
        }

        let mut card = Scorecard::new(self.name, TERMS, candidates.len());
        for one in candidates {
            let device = context.blocks(one.device_tokens);
            let offloaded = context.blocks(tiers.offloaded_tokens(one));
            let raw = prefill_tracked
                * context.blocks(one.prefill_tokens as f64 + f64::from(one.prompt_tokens));
            // A cached prefix is worth less on a worker that has more prefill booked than the
            // others.
            let decay = if decay_rate == 0.0 {
                1.0
            } else {
                let excess = context.blocks((one.prefill_tokens - least_prefill) as f64);
                let prompt = one.prompt_tokens.div_ceil(context.block_size.get()).max(1);
                1.0 / (1.0 + decay_rate * excess / f64::from(prompt))
            };
            let credited = credit * decay * device + offloaded;
            let adjusted = (raw - credited).max(0.0);
            let decode = context.blocks(one.active_tokens + f64::from(one.new_tokens));
            let (prefill, requests) = (scale * adjusted, request_weight * f64::from(one.requests));
            let overlap = device + offloaded;
            card.push(
                one.slot,
                &[
                    overlap, raw, credited, decay, scale, adjusted, decode, prefill, decode,
                    requests,
                ],
                prefill + decode + requests,
            );
        }
        card
    }

    fn habits(&self) -> Habits {
        Habits { temperature: self.settings.temperature.unwrap_or(0.0), ..Habits::default() }
    }

    fn prefill_tokens(&self, winner: &Candidate) -> u32 {
        TierCredits::new(&self.settings).uncached_tokens(winner)
    }
}
