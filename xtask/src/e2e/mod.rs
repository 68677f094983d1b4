//! `cargo xtask e2e NAME`: the release binary in front of real engines, too slow for every CI run.

use crate::Task;

pub(crate) const ALL: &[Task] = &[];
