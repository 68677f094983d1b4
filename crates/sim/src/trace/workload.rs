//! Seeded traffic of three common kinds, for when there is no trace.

use std::f64::consts::TAU;
use std::time::Duration;

use super::{Span, Start, Trace, TraceRequest};
use crate::profile::seconds;

/// A built-in kind of traffic. Arrivals are Poisson and lengths log-normal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workload {
    /// Conversations that grow by a tool call at a time. Each turn waits for the one before it.
    Agents,
    /// 150 tenants of unequal popularity, each with a prefix of about 6,000 tokens.
    Tenants,
    /// Short prompts that share nothing, with long outputs.
    Unique,
}

impl Workload {
    /// Every workload.
    pub const ALL: &[Self] = &[Self::Agents, Self::Tenants, Self::Unique];

    /// Its name in flags and reports.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Agents => "agents",
            Self::Tenants => "tenants",
            Self::Unique => "unique",
        }
    }

    /// The KV capacity of each of the 8 workers that it is sized for. The tenants' prefixes fill
    /// nine tenths of that fleet's cache.
    pub const fn kv_tokens(self) -> u64 {
        match self {
            Self::Agents | Self::Unique => 450_000,
            Self::Tenants => 125_000,
        }
    }

    /// Its requests under `seed`.
    pub fn trace(self, seed: u64) -> Trace {
        let mut dice = Dice { rng: fastrand::Rng::with_seed(seed), clock: Duration::ZERO };
        let requests = match self {
            Self::Agents => agents(&mut dice),
            Self::Tenants => tenants(&mut dice),
            Self::Unique => unique(&mut dice),
        };
        Trace { requests }
    }
}

fn agents(dice: &mut Dice) -> Vec<TraceRequest> {
    const CONVERSATIONS: usize = 500;
    const CONTEXT: u32 = 120_000;
    // The system prompt and tool definitions of each of a few products.
    let harnesses: Vec<_> =
        (0..4).map(|_| Span { id: dice.id(), end: dice.rng.u32(3_000..9_000) }).collect();
    let mut requests = Vec::new();
    for _ in 0..CONVERSATIONS {
        let (harness, id) = (harnesses[dice.rng.usize(..harnesses.len())], dice.id());
        let mut start = dice.arrival(0.5);
        let mut prompt_tokens = harness.end + dice.length(500.0, 1.0, 16_000);
        for _ in 0..dice.length(16.0, 0.7, 100) {
            let output_tokens = dice.length(150.0, 0.9, 4_000);
            let end = prompt_tokens + output_tokens;
            if end > CONTEXT {
                break;
            }
            let spans = [harness, Span { id, end }].into();
            requests.push(TraceRequest { start, prompt_tokens, output_tokens, spans });
            // The next prompt is this one, the call that it produced, and the tool's result.
            prompt_tokens = end + dice.length(600.0, 1.3, 24_000);
            start = Start::After(Duration::from_millis(dice.length(1_500.0, 1.3, 120_000).into()));
        }
    }
    requests
}

fn tenants(dice: &mut Dice) -> Vec<TraceRequest> {
    let mut popularity = 0.0;
    let tenants: Vec<_> = (1..=150)
        .map(|rank| {
            popularity += f64::from(rank).powf(-0.8);
            (popularity, Span { id: dice.id(), end: dice.rng.u32(5_500..=6_500) })
        })
        .collect();
    let request = |_| {
        let draw = dice.rng.f64() * popularity;
        let prefix = tenants[tenants.partition_point(|(up_to, _)| *up_to < draw)].1;
        let prompt_tokens = prefix.end + dice.length(250.0, 0.9, 8_000);
        let output_tokens = dice.length(180.0, 0.8, 2_000);
        let spans = [prefix, Span { id: dice.id(), end: prompt_tokens + output_tokens }].into();
        TraceRequest { start: dice.arrival(25.0), prompt_tokens, output_tokens, spans }
    };
    (0..12_000).map(request).collect()
}

fn unique(dice: &mut Dice) -> Vec<TraceRequest> {
    let request = |_| {
        let prompt_tokens = dice.length(200.0, 0.8, 4_000);
        let output_tokens = dice.length(1_100.0, 0.7, 8_000);
        let spans = [Span { id: dice.id(), end: prompt_tokens + output_tokens }].into();
        TraceRequest { start: dice.arrival(40.0), prompt_tokens, output_tokens, spans }
    };
    (0..24_000).map(request).collect()
}

struct Dice {
    rng: fastrand::Rng,
    clock: Duration,
}

impl Dice {
    fn id(&mut self) -> u64 {
        self.rng.u64(..)
    }

    /// Exponential, with a mean of 1.
    fn exponential(&mut self) -> f64 {
        -(1.0 - self.rng.f64()).ln()
    }

    /// The next arrival of a Poisson process.
    fn arrival(&mut self, per_second: f64) -> Start {
        let time = self.clock;
        self.clock = time + seconds(self.exponential() / per_second);
        Start::At(time)
    }

    /// Log-normal, from 1 to `most`.
    fn length(&mut self, median: f64, sigma: f64, most: u32) -> u32 {
        let normal = (2.0 * self.exponential()).sqrt() * (TAU * self.rng.f64()).cos();
        ((median * (sigma * normal).exp()).round() as u32).clamp(1, most)
    }
}
