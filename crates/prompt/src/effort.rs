//! How much a tokenizer may do for one request.

use crate::{PromptError, Request};

/// How much [`view_within`](crate::Tokenize::view_within) may do. By default it does all
/// the work, on the caller's thread.
///
/// Past a bound it gives up with [`NeedsMoreEffort`](PromptError::NeedsMoreEffort). The caller can
/// then try again where a wait does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Effort {
    max_bytes: usize,
    max_objects: usize,
    max_new_bytes: usize,
    pub(crate) threads: usize,
}

impl Effort {
    /// Bounds the `bytes` of a request that are parsed and rendered, and the JSON `objects` in its
    /// messages and tools. A history that is known and can be skipped does not count.
    #[must_use]
    pub const fn with_max_size(self, bytes: usize, objects: usize) -> Self {
        Self { max_bytes: bytes, max_objects: objects, ..self }
    }

    /// Bounds the `bytes` of a text that the cache lacks, and that so have to be encoded.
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

    /// Whether all of `request` is within the [bounds on size](Self::with_max_size).
    pub fn covers(self, request: &Request<'_>) -> bool {
        let lists = ["messages", "input", "tools"].into_iter().filter_map(|key| request.raw(key));
        let bytes = request.bytes();
        // Counting takes time too, and a request cannot have more objects than bytes.
        bytes <= self.max_bytes
            && (bytes <= self.max_objects
                || lists.map(count_objects).sum::<usize>() <= self.max_objects)
    }

    /// Whether so many `bytes` of new text [may be encoded](Self::with_max_new_bytes).
    pub const fn allows_new_bytes(self, bytes: usize) -> bool {
        bytes <= self.max_new_bytes
    }

    /// Fails if `request` is more than may be read.
    pub(crate) fn allow_reading(self, request: &Request<'_>) -> Result<(), PromptError> {
        if self.covers(request) { Ok(()) } else { Err(PromptError::NeedsMoreEffort) }
    }

    /// Fails if `bytes` are more than may be encoded.
    pub(crate) fn allow_encoding(self, bytes: usize) -> Result<(), PromptError> {
        if self.allows_new_bytes(bytes) { Ok(()) } else { Err(PromptError::NeedsMoreEffort) }
    }
}

impl Default for Effort {
    fn default() -> Self {
        let any = usize::MAX;
        Self { max_bytes: any, max_objects: any, max_new_bytes: any, threads: 1 }
    }
}

/// Counts the braces that a key follows. Within a string, a quote has a backslash before it.
fn count_objects(json: &str) -> usize {
    let opens_object = |&brace: &usize| json[brace + 1..].trim_ascii_start().starts_with('"');
    memchr::memchr_iter(b'{', json.as_bytes()).filter(opens_object).count()
}
