//! Whether a worker's requests fail far more often than its peers'.
//!
//! There is one test: how likely a worker's latest results would be if it were as sound as its peers.
//! A fault of the whole fleet raises their rate of failure too, and so singles nobody out.

/// Results that would come by chance less often than this make an outlier. Beside sound peers, that
/// is 3 failures in a row, 6 in the last 16, or 12 in the last 64.
const MAX_CHANCE: f64 = 2e-4;
/// The least rate of failure that is expected of any worker, so that one or two never make an outlier.
const LEAST_RATE: f64 = 0.05;
/// Beside the present run of failures, the latest results are tested in these numbers.
const SPANS: [u32; 2] = [16, u64::BITS];

/// The results of a worker's last 64 requests.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct History {
    /// A bit for each failure, the newest in the lowest place.
    failures: u64,
    len: u32,
}

/// The results that set a worker apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outlier {
    pub(crate) failed: u32,
    pub(crate) of: u32,
}

impl History {
    pub(crate) fn add_success(&mut self) {
        self.failures <<= 1;
        self.len = (self.len + 1).min(u64::BITS);
    }

    pub(crate) fn add_failure(&mut self) {
        self.add_success();
        self.failures |= 1;
    }

    /// The results that set this worker apart from `peers`, if any do.
    pub(crate) fn outlier_among(self, peers: &[Self]) -> Option<Outlier> {
        let run = self.failures.trailing_ones();
        std::iter::once(run).chain(SPANS).find_map(|span| {
            let failed = self.failures_in(span);
            // Results that a new worker has yet to give count as successes.
            let is_unlikely = chance(failed, span, expected_rate(peers, span)) < MAX_CHANCE;
            is_unlikely.then_some(Outlier { failed, of: span.min(self.len) })
        })
    }

    fn failures_in(self, span: u32) -> u32 {
        self.failures.checked_shl(u64::BITS - span).map_or(0, u64::count_ones)
    }

    fn rate_in(self, span: u32) -> f64 {
        f64::from(self.failures_in(span)) / f64::from(span.min(self.len).max(1))
    }
}

/// The rate of failure of the better half of `peers`, so that several broken workers do not excuse
/// each other. A peer's latest results count where they are the worse, since a fault of the whole
/// fleet shows there first.
fn expected_rate(peers: &[History], span: u32) -> f64 {
    let rate = |peer: &History| peer.rate_in(span).max(peer.rate_in(u64::BITS));
    let mut rates: Vec<f64> = peers.iter().map(rate).collect();
    rates.sort_unstable_by(f64::total_cmp);
    rates.truncate(rates.len().div_ceil(2));
    (rates.iter().sum::<f64>() / rates.len().max(1) as f64).max(LEAST_RATE)
}

/// The chance of at least `failed` failures in `span` requests that each fail at `rate`.
fn chance(failed: u32, span: u32, rate: f64) -> f64 {
    let (mut ways, mut sum) = (1.0, 0.0);
    for count in (failed..=span).rev() {
        sum += ways * rate.powi(count as i32) * (1.0 - rate).powi((span - count) as i32);
        ways *= f64::from(count) / f64::from(span - count + 1);
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chance_is_that_of_counting_every_sequence_of_results() {
        for (span, rate) in [(0, 0.3), (1, 0.05), (7, 0.5), (10, 0.2), (10, 1.0_f64)] {
            for failed in 0..=span {
                let counts =
                    (0..1_u32 << span).map(u32::count_ones).filter(|&count| count >= failed);
                let each =
                    |count| rate.powi(count as i32) * (1.0 - rate).powi((span - count) as i32);
                let counted: f64 = counts.map(each).sum();
                assert!((chance(failed, span, rate) - counted).abs() < 1e-12, "{failed} of {span}");
            }
        }
    }

    #[test]
    fn beside_sound_peers_the_thresholds_are_as_documented() {
        let least = |span| (0..=span).find(|&failed| chance(failed, span, LEAST_RATE) < MAX_CHANCE);
        assert_eq!([2, 3, 16, 64].map(least), [None, Some(3), Some(6), Some(12)]);
    }
}
