//! The last few outcomes of one check.

/// Sixteen pass-or-fail outcomes, the newest in the lowest bit.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Window(u16);

impl Window {
    pub(crate) fn record(&mut self, failed: bool) {
        self.0 = self.0 << 1 | u16::from(failed);
    }

    pub(crate) fn failures(self) -> u32 {
        self.0.count_ones()
    }

    pub(crate) fn failures_in_a_row(self) -> u32 {
        self.0.trailing_ones()
    }
}
