//! What a step of the simulated engine costs.

use std::time::Duration;

use serde::Deserialize;

/// The speed of an engine. One step takes
///
/// ```text
/// step_ms + token_us × tokens in the step
///         + attention_ns × prefill tokens × their mean context
///         + kv_read_ns × KV tokens that the decodes read
/// ```
///
/// The default stands in for an 8B model on one H100.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    step_ms: f64,
    token_us: f64,
    attention_ns: f64,
    kv_read_ns: f64,
    transfer_us: f64,
    step_tokens: u32,
    max_running: u32,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            step_ms: 6.0,
            token_us: 28.0,
            attention_ns: 1.0,
            kv_read_ns: 45.0,
            transfer_us: 2.6,
            step_tokens: 8192,
            max_running: 4096,
        }
    }
}

/// A profile file that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ProfileError(String);

/// Keeps every sum of step times far inside a `Duration`.
const MAX_COST: f64 = 1e6;

impl Profile {
    /// An engine whose steps take no time.
    pub fn instant() -> Self {
        Self::default().faster(f64::INFINITY)
    }

    /// Reads a profile from TOML. Keys that are left out keep their defaults.
    ///
    /// # Errors
    /// If the text is not TOML, has an unknown key, or has a value that is out of range.
    pub fn from_toml(text: &str) -> Result<Self, ProfileError> {
        let mut profile: Self = toml::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| ProfileError(error.to_string()))?;
        for (name, cost) in profile.costs() {
            if !(0.0..=MAX_COST).contains(cost) {
                return Err(ProfileError(format!("{name} is {cost}; it must be 0 to {MAX_COST}")));
            }
        }
        if profile.step_tokens == 0 || profile.max_running == 0 {
            return Err(ProfileError("step_tokens and max_running must be at least 1".to_owned()));
        }
        Ok(profile)
    }

    /// The same engine, `factor` times as fast. A factor that is not above zero changes nothing.
    #[must_use]
    pub fn faster(mut self, factor: f64) -> Self {
        if factor > 0.0 {
            for (_, cost) in self.costs() {
                *cost = (*cost / factor).min(MAX_COST);
            }
        }
        self
    }

    /// How long an idle engine takes to prefill `tokens` of which none is cached.
    pub fn cold_prefill(&self, tokens: u32) -> Duration {
        let steps = f64::from(tokens.div_ceil(self.step_tokens));
        seconds(steps * self.step_seconds(0, 0) + self.prefill_seconds(tokens, 0))
    }

    /// How long the KV of `tokens` takes to move from a prefill engine to a decode engine.
    pub(crate) fn transfer(&self, tokens: u32) -> Duration {
        seconds(self.transfer_us * 1e-6 * f64::from(tokens))
    }

    /// A step in which `decodes` requests read `kv_tokens` between them, and nothing is prefilled.
    pub(crate) fn step_seconds(&self, decodes: u32, kv_tokens: u64) -> f64 {
        self.step_ms * 1e-3
            + self.token_us * 1e-6 * f64::from(decodes)
            + self.read_seconds(kv_tokens)
    }

    pub(crate) fn read_seconds(&self, kv_tokens: u64) -> f64 {
        self.kv_read_ns * 1e-9 * kv_tokens as f64
    }

    /// What a chunk of `tokens`, after `context` earlier ones, adds to a step.
    pub(crate) fn prefill_seconds(&self, tokens: u32, context: u32) -> f64 {
        let (tokens, context) = (f64::from(tokens), f64::from(context));
        tokens * (self.token_us * 1e-6 + self.attention_ns * 1e-9 * (context + tokens / 2.0))
    }

    pub(crate) fn step_tokens(&self) -> u32 {
        self.step_tokens
    }

    pub(crate) fn max_running(&self) -> usize {
        self.max_running as usize
    }

    fn costs(&mut self) -> [(&'static str, &mut f64); 5] {
        [
            ("step_ms", &mut self.step_ms),
            ("token_us", &mut self.token_us),
            ("attention_ns", &mut self.attention_ns),
            ("kv_read_ns", &mut self.kv_read_ns),
            ("transfer_us", &mut self.transfer_us),
        ]
    }
}

/// `Duration::from_secs_f64` without its panics: it stops at about 584 years.
pub(crate) fn seconds(value: f64) -> Duration {
    Duration::from_nanos((value * 1e9).round() as u64)
}
