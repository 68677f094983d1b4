//! Scoring a pool and picking its winner, under each policy.

use std::hint::black_box;

use criterion::Criterion;
use warmlane_core::{BlockSize, Slot};
use warmlane_selector::{Candidate, Context, POLICY_NAMES, Settings, policy_named, select};

const PROMPT_TOKENS: u32 = 12_000;

fn candidates(workers: u32) -> Vec<Candidate> {
    let mut rng = fastrand::Rng::with_seed(1);
    let candidate = |slot: u32| {
        let mut candidate = Candidate::new(Slot::new(slot), PROMPT_TOKENS);
        candidate.device_tokens = rng.u32(..PROMPT_TOKENS);
        candidate.requests = rng.u32(..32);
        candidate.prefill_tokens = rng.u64(..20_000);
        candidate.active_tokens = f64::from(rng.u32(..400_000));
        candidate
    };
    (0..workers).map(candidate).collect()
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let context = Context::new(BlockSize::DEFAULT);
    for name in POLICY_NAMES {
        let policy = policy_named(name, &Settings::default()).expect("a listed policy exists");
        for candidates in [8, 64, 1024].map(candidates) {
            criterion.bench_function(&format!("{name}/{}", candidates.len()), |bench| {
                bench.iter(|| select(&*policy, &context, black_box(&candidates), 0.5));
            });
        }
    }
    criterion.final_summary();
}
