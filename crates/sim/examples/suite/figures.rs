//! Every policy's figures on one case, and how the judged policy compares.

use std::fmt;

use warmlane_sim::Summary;

/// How far the judged policy's mean TTFT and end-to-end time may lie above the best baseline's.
const SLACK: f64 = 1.10;

/// One policy's replays of a case, one for each seed.
#[derive(Default)]
pub(crate) struct Runs {
    pub(crate) policy: String,
    pub(crate) summaries: Vec<Summary>,
    /// The highest rates within the SLO, if they were searched for.
    pub(crate) rates: Vec<f64>,
}

type Measure = fn(&Summary) -> f64;

pub(crate) const TTFT: Measure = |run| run.ttft_ms.mean;
pub(crate) const P99: Measure = |run| run.ttft_ms.p99;
pub(crate) const E2E: Measure = |run| run.e2e_ms.mean;

impl Runs {
    fn mean(&self, measure: Measure) -> f64 {
        mean(self.summaries.iter().map(measure))
    }
}

impl fmt::Display for Runs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [ttft, p99, e2e] = [TTFT, P99, E2E].map(|measure| self.mean(measure));
        write!(f, "{:<13} ttft {ttft:>8.1}  p99 {p99:>8.0}  e2e {e2e:>8.0}  ", self.policy)?;
        let (hits, slo) = (self.mean(|run| run.hit_rate), self.mean(|run| run.slo_attainment));
        let gap = self.mean(|run| run.itl_ms.mean);
        write!(f, "gap {gap:>5.1}  hit {:>4.1}%  slo {:>5.1}%", hits * 100.0, slo * 100.0)?;
        if !self.rates.is_empty() {
            write!(f, "  highest rate {:.2}/s", mean(self.rates.iter().copied()))?;
        }
        Ok(())
    }
}

pub(crate) struct Comparison {
    pub(crate) name: String,
    pub(crate) description: String,
    /// The requests a second under each seed.
    pub(crate) rates: Vec<f64>,
    pub(crate) judged: Runs,
    /// The first is the policy that set the operating point.
    pub(crate) baselines: Vec<Runs>,
}

impl Comparison {
    pub(crate) const HEADER: &str = "workload           rate/s  ttft ms  /linear   /best (by seed)   \
                                     p99/best e2e/best  rej.  hits    SLO  best ttft";

    /// The baseline that does best by `measure`.
    fn best(&self, measure: Measure) -> &Runs {
        let by_measure =
            |one: &&Runs, other: &&Runs| one.mean(measure).total_cmp(&other.mean(measure));
        self.baselines.iter().min_by(by_measure).expect("there are baselines")
    }

    pub(crate) fn to_best(&self, measure: Measure) -> f64 {
        self.judged.mean(measure) / self.best(measure).mean(measure)
    }

    pub(crate) fn ttft_to_reference(&self) -> f64 {
        self.judged.mean(TTFT) / self.baselines[0].mean(TTFT)
    }

    pub(crate) fn is_within_limits(&self) -> bool {
        self.to_best(TTFT) <= SLACK && self.to_best(E2E) <= SLACK && self.rejected() == 0
    }

    fn rejected(&self) -> usize {
        self.judged.summaries.iter().map(|run| run.rejected).sum()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (own, best) = (&self.judged, self.best(TTFT));
        let pairs = own.summaries.iter().zip(&best.summaries);
        let by_seed = pairs.map(|(own, best)| TTFT(own) / TTFT(best));
        let least = by_seed.clone().fold(f64::INFINITY, f64::min);
        let most = by_seed.fold(0.0, f64::max);
        let [ttft, p99, e2e] = [TTFT, P99, E2E].map(|measure| self.to_best(measure));
        let rate = mean(self.rates.iter().copied());
        write!(f, "{:<17} {rate:>7.2} {:>8.1} ", self.name, own.mean(TTFT))?;
        write!(f, "{:>8.3} {ttft:>7.3} ({least:.2}-{most:.2}) ", self.ttft_to_reference())?;
        write!(f, "{p99:>8.3} {e2e:>8.3} {:>5} ", self.rejected())?;
        let (hits, slo) = (own.mean(|run| run.hit_rate), own.mean(|run| run.slo_attainment));
        write!(f, "{:>4.1}% {:>5.1}%  {}", hits * 100.0, slo * 100.0, best.policy)?;
        if self.is_within_limits() { Ok(()) } else { write!(f, " !") }
    }
}

pub(crate) fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len();
    values.sum::<f64>() / count as f64
}
