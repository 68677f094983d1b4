//! What a check expected, and whether it held.

use anyhow::{Result, ensure};

/// Prints each expectation, so that one run shows all that is wrong.
#[derive(Debug, Default)]
#[must_use]
pub struct Verdict {
    misses: usize,
}

impl Verdict {
    /// Records whether `what` holds.
    pub fn expect(&mut self, holds: bool, what: impl AsRef<str>) {
        println!("{}  {}", if holds { "ok  " } else { "MISS" }, what.as_ref());
        self.misses += usize::from(!holds);
    }

    /// Fails if anything was missed.
    pub fn finish(self) -> Result<()> {
        ensure!(self.misses == 0, "{} expectations were missed", self.misses);
        Ok(())
    }
}
