//! The search for the highest load that a fleet can carry.

/// The share of requests that must meet the SLO.
pub const SLO_TARGET: f64 = 0.9;

/// The search looks this many doublings above and below its guess.
const REACH: i32 = 10;
/// The search ends when a load that passes and one that fails are this close.
const PRECISION: f64 = 1.01;

/// The highest speed-up, to within 1%, at which `attainment` is at least [`SLO_TARGET`].
///
/// The search starts at `guess` and takes attainment to fall as load rises. It gives `None` if the
/// SLO is met everywhere, or nowhere, within a factor of 1,024 of the guess.
pub fn highest_speedup(guess: f64, mut attainment: impl FnMut(f64) -> f64) -> Option<f64> {
    let mut passes = |speedup| attainment(speedup) >= SLO_TARGET;
    let rising = passes(guess);
    let step: f64 = if rising { 2.0 } else { 0.5 };
    let beyond = (1..=REACH).map(|n| guess * step.powi(n)).find(|at| passes(*at) != rising)?;
    let (mut low, mut high) = if rising { (beyond / 2.0, beyond) } else { (beyond, beyond * 2.0) };
    while high > low * PRECISION {
        let middle = (low * high).sqrt();
        if passes(middle) { low = middle } else { high = middle }
    }
    Some(low)
}
