//! How much a tokenizer may do for one request.

use crate::PromptError;

/// How much a [`Tokenizer`](crate::Tokenizer) may do for one request. By default it does all the
/// work, on the caller's thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Effort {
    pub(crate) max_new_bytes: usize,
    pub(crate) threads: usize,
}

impl Effort {
    pub(crate) const DEFAULT: Self = Self { max_new_bytes: usize::MAX, threads: 1 };

    /// Gives up with [`TooMuchNewText`](PromptError::TooMuchNewText) rather than encode over
    /// `bytes` of a text that the cache lacks. The caller can then try again where a wait does no harm.
    #[must_use]
    pub const fn with_max_new_bytes(self, bytes: usize) -> Self {
        Self { max_new_bytes: bytes, ..self }
    }

    /// Shares out a long conversation's new messages among up to so many `threads`, of which the
    /// caller's is one. The view is the same.
    #[must_use]
    pub const fn with_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Fails if `bytes` are more than may be encoded.
    pub(crate) fn allow(self, bytes: usize) -> Result<(), PromptError> {
        if bytes > self.max_new_bytes { Err(PromptError::TooMuchNewText) } else { Ok(()) }
    }
}

impl Default for Effort {
    fn default() -> Self {
        Self::DEFAULT
    }
}
