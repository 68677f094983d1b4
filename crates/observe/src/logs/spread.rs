//! Quantiles in bounded memory.

use std::collections::BTreeMap;

/// Keeps a float's exponent and its first 7 bits: 128 buckets to each doubling.
const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - 1 - 7;

/// How some times in milliseconds are distributed.
#[derive(Clone, Debug, Default, PartialEq)]
#[doc(alias = "histogram", alias = "distribution")]
pub struct Spread {
    /// Each bucket's count and largest value.
    buckets: BTreeMap<u64, (u64, f64)>,
    count: u64,
}

impl Spread {
    pub(super) fn add(&mut self, millis: f64) {
        let key = millis.clamp(1e-3, 1e9).to_bits() >> DROPPED_BITS;
        let (count, largest) = self.buckets.entry(key).or_default();
        *count += 1;
        *largest = largest.max(millis);
        self.count += 1;
    }

    /// A time that was seen, at most 1% above the one that `share` of them do not exceed.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let rank = (share * self.count as f64).ceil() as u64;
        let mut seen = 0;
        self.buckets.values().find_map(|(count, largest)| {
            seen += count;
            (seen >= rank).then_some(*largest)
        })
    }
}
