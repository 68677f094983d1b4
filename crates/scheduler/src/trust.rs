//! Whether an engine's misses mean that the index is wrong.
//!
//! Hybrid-attention models often deliver less than they hold, and forgetting their cache at each
//! miss would mend nothing. So after each correction an engine must keep four times as many
//! promises in a row before another miss is believed.

/// A run of kept promises this long wipes the record clean, and no longer one is ever asked for.
const SPOTLESS: u32 = 256;

#[derive(Debug, Default)]
pub(crate) struct Trust {
    kept: u32,
    required: u32,
}

impl Trust {
    /// The engine delivered what the pool expected.
    pub(crate) fn promise_kept(&mut self) {
        self.kept = self.kept.saturating_add(1);
        if self.kept >= SPOTLESS {
            self.required = 0;
        }
    }

    /// The engine delivered less. Says whether that is unlike it.
    pub(crate) fn promise_broken(&mut self) -> bool {
        std::mem::take(&mut self.kept) >= self.required
    }

    /// The index was dropped on the engine's word.
    pub(crate) fn corrected(&mut self) {
        self.required = (self.required * 4).clamp(1, SPOTLESS);
    }
}
