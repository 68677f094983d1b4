//! The wall clock, for the timestamps in replies and events.

use std::time::{Duration, SystemTime};

pub(super) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
