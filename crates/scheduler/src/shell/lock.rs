//! A mutex that counts for how long it is held.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

/// The upper bound of each bucket. They span an ordinary decision to a stall that users would see.
const BOUNDS_MICROS: [u64; 12] =
    [10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 100_000];

/// A histogram of how long a pool's lock was held, over every acquisition since the pool began.
///
/// The times are by the system's clock, so they include any time for which the holder was not
/// given a core. They do not include waiting for the lock.
#[derive(Clone, Debug, Default)]
pub struct LockHolds {
    /// The last count is of the holds above every bound.
    counts: [u64; BOUNDS_MICROS.len() + 1],
    sum: Duration,
}

impl LockHolds {
    /// Each bucket's bound, in rising order, with the number of holds that were no longer than it.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        BOUNDS_MICROS.iter().zip(self.counts).scan(0, |total, (&bound, count)| {
            *total += count;
            Some((Duration::from_micros(bound), *total))
        })
    }

    /// The number of holds.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The time of all holds together.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    fn record(&mut self, held: Duration) {
        let fits = |&bound: &u64| held <= Duration::from_micros(bound);
        self.counts[BOUNDS_MICROS.iter().position(fits).unwrap_or(BOUNDS_MICROS.len())] += 1;
        self.sum += held;
    }
}

/// The histogram lies behind the lock too, so a hold costs only two readings of the clock more.
pub(super) struct TimedMutex<T>(Mutex<(T, LockHolds)>);

impl<T> TimedMutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Mutex::new((value, LockHolds::default())))
    }

    pub(super) fn lock(&self) -> TimedGuard<'_, T> {
        let guard = self.0.lock();
        TimedGuard { guard: Some(guard), since: Instant::now(), is_fair: false }
    }

    /// Like [`lock`](Self::lock), for a caller that may come straight back: at the end, whoever
    /// waits for the lock gets it first.
    pub(super) fn lock_fairly(&self) -> TimedGuard<'_, T> {
        let mut guard = self.lock();
        guard.is_fair = true;
        guard
    }

    pub(super) fn holds(&self) -> LockHolds {
        self.0.lock().1.clone()
    }
}

pub(super) struct TimedGuard<'a, T> {
    /// `None` only during the drop.
    guard: Option<MutexGuard<'a, (T, LockHolds)>>,
    since: Instant,
    is_fair: bool,
}

impl<T> Deref for TimedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard.as_ref().expect("only the drop takes the guard").0
    }
}

impl<T> DerefMut for TimedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard.as_mut().expect("only the drop takes the guard").0
    }
}

impl<T> Drop for TimedGuard<'_, T> {
    fn drop(&mut self) {
        let Some(mut guard) = self.guard.take() else { return };
        guard.1.record(self.since.elapsed());
        if self.is_fair {
            MutexGuard::unlock_fair(guard);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_counts_in_every_bucket_whose_bound_it_does_not_exceed() {
        let mut holds = LockHolds::default();
        for micros in [10, 11, 5_000, 200_000] {
            holds.record(Duration::from_micros(micros));
        }
        let counts: Vec<u64> = holds.buckets().map(|(_, count)| count).collect();
        assert_eq!(counts, [1, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3]);
        assert_eq!((holds.count(), holds.sum()), (4, Duration::from_micros(205_021)));
    }
}
