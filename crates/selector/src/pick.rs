//! From costs to a winner.

use warmlane_core::Scorecard;

use crate::{Candidate, Context, Policy};

/// Scores `candidates`, and gives the table with the winner's row; `None` if the table is empty.
///
/// `draw`, uniform in `[0, 1)`, breaks ties, and picks the winner when the policy has a
/// temperature. A cost that is not a number loses to every other.
pub fn select(
    policy: &dyn Policy,
    context: &Context,
    candidates: &[Candidate],
    draw: f64,
) -> Option<(Scorecard, usize)> {
    let card = policy.score(context, candidates);
    let (logits, temperature) = (card.logits(), policy.habits().temperature);
    let drawn = if temperature > 0.0 { sample(logits, temperature, draw) } else { None };
    let winner = drawn.or_else(|| cheapest(logits, draw))?;
    Some((card, winner))
}

/// The row with the lowest cost, with `draw` picking among equals.
fn cheapest(logits: &[f64], draw: f64) -> Option<usize> {
    let mut lowest = f64::INFINITY;
    let mut first = 0;
    let mut ties = 0;
    for (row, &logit) in logits.iter().enumerate() {
        if logit < lowest {
            lowest = logit;
            first = row;
            ties = 1;
        } else if logit == lowest {
            ties += 1;
        }
    }
    let one_of = |count: usize| Some(((draw * count as f64) as usize).min(count.checked_sub(1)?));
    match one_of(ties) {
        Some(tie) => (first..logits.len()).filter(|&row| logits[row] == lowest).nth(tie),
        // No cost is a number, so any row will do.
        None => one_of(logits.len()),
    }
}

/// Draws with `p ~ exp(-((cost - min) / (max - min)) / temperature)`, unless all costs are equal.
fn sample(logits: &[f64], temperature: f64, draw: f64) -> Option<usize> {
    let finite = || logits.iter().copied().enumerate().filter(|(_, logit)| logit.is_finite());
    let min = finite().map(|(_, logit)| logit).reduce(f64::min)?;
    let spread = finite().map(|(_, logit)| logit).reduce(f64::max)? - min;
    if spread == 0.0 {
        return None;
    }
    let weight = |logit: f64| (-((logit - min) / spread) / temperature).exp();
    let mut left = draw * finite().map(|(_, logit)| weight(logit)).sum::<f64>();
    finite().find_map(|(row, logit)| {
        left -= weight(logit);
        (left < 0.0).then_some(row)
    })
}
