//! Clocks, memory and tables.

use std::time::Duration;

use anyhow::Result;
use cpu_time::ProcessTime;
use tikv_jemalloc_ctl::{epoch, stats};

/// Runs `work`, and adds the CPU time of every thread meanwhile to `total`.
pub fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = ProcessTime::now();
    let result = work();
    *total += start.elapsed();
    result
}

/// The heap bytes that dropping `value` frees.
pub fn weigh<T>(value: T) -> Result<usize> {
    let allocated = || epoch::advance().and_then(|_| stats::allocated::read());
    let before = allocated()?;
    drop(value);
    Ok(before.saturating_sub(allocated()?))
}

pub fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn nanos_each(time: Duration, count: usize) -> f64 {
    time.as_secs_f64() * 1e9 / count as f64
}

/// The median and 99th percentile in microseconds, as a table cell.
pub fn percentiles(samples: &mut [Duration]) -> String {
    if samples.is_empty() {
        return String::new();
    }
    samples.sort_unstable();
    let at = |percent: usize| micros(samples[samples.len() * percent / 100]);
    format!("{:.2} / {:.1}", at(50), at(99))
}

/// Prints a heading and the head of a table.
pub fn table(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
