//! Waiting for a condition, and summing up times.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// How long [`until`] waits: so long that a busy machine cannot fail a check.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls every 10 ms until `holds` does, and gives the time that took. `what` names the condition.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<Duration> {
    let began = Instant::now();
    while !holds().await? {
        ensure!(began.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(began.elapsed())
}

/// A set of times. It displays its median, 99th percentile and maximum.
#[derive(Clone, Debug, Default)]
pub struct Timings {
    sorted: Vec<Duration>,
}

impl Timings {
    /// The time that this `fraction` of them do not exceed; zero if there are none.
    pub fn quantile(&self, fraction: f64) -> Duration {
        let rank = (fraction * self.sorted.len() as f64).ceil() as usize;
        self.sorted.get(rank.min(self.sorted.len()).saturating_sub(1)).copied().unwrap_or_default()
    }
}

impl FromIterator<Duration> for Timings {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut sorted = Vec::from_iter(times);
        sorted.sort_unstable();
        Self { sorted }
    }
}

impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, tail, most] = [0.5, 0.99, 1.0].map(|fraction| self.quantile(fraction));
        write!(f, "p50 {median:.2?}, p99 {tail:.2?}, max {most:.2?}")
    }
}
