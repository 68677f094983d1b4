//! The policies against their published formulas, and the choice of a winner.

mod baselines;
mod linear;
mod winner;

use warmlane_core::{BlockSize, Scorecard, Slot};
use warmlane_selector::{Candidate, Context, Settings, policy_named, select};

/// Candidates in slots 0, 1, …, each an idle, cold worker as changed by `shape`.
fn candidates<T>(prompt: u32, rows: &[T], shape: impl Fn(&mut Candidate, &T)) -> Vec<Candidate> {
    let shaped = |(slot, row)| {
        let mut one = Candidate::new(Slot::new(slot), prompt);
        shape(&mut one, row);
        one
    };
    (0..).zip(rows).map(shaped).collect()
}

fn context() -> Context {
    Context::new(BlockSize::DEFAULT)
}

fn decode_pool() -> Context {
    let mut context = context();
    context.load_only = true;
    context
}

fn run(name: &str, settings: &Settings, context: Context, all: &[Candidate]) -> (Scorecard, usize) {
    select(&*policy_named(name, settings).unwrap(), &context, all, 0.0).unwrap()
}
