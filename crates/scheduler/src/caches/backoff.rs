//! Whether an engine's cache misses mean that the index is wrong.
//!
//! Hybrid-attention models often deliver less than they hold, and dropping their index at each miss
//! would mend nothing. So each time that the index is dropped, the engine must deliver four times
//! as many hits in a row before another miss counts against the index.

/// How much longer a run of hits is required after each dropped index.
const GROWTH: u32 = 4;
/// A run of hits this long ends the backoff, and no longer run is ever required.
const MAX_REQUIRED_HITS: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct MissBackoff {
    hits_in_a_row: u32,
    required_hits: u32,
}

impl MissBackoff {
    /// Notes that the engine delivered what the pool expected.
    pub(super) fn record_hit(&mut self) {
        self.hits_in_a_row = self.hits_in_a_row.saturating_add(1);
        if self.hits_in_a_row >= MAX_REQUIRED_HITS {
            self.required_hits = 0;
        }
    }

    /// Notes that the engine delivered less, and says whether that counts against the index.
    pub(super) fn record_miss(&mut self) -> bool {
        std::mem::take(&mut self.hits_in_a_row) >= self.required_hits
    }

    /// Notes that the index was dropped because of a miss.
    pub(super) fn back_off(&mut self) {
        self.required_hits = (self.required_hits * GROWTH).clamp(1, MAX_REQUIRED_HITS);
    }
}
