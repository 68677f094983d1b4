//! A request's body, whose long middle can stay in the buffer that it came in.

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use http_body_util::Full;

/// A body in three parts, of which any may be empty. They go out in one vectored write.
#[derive(Clone, Default)]
pub(crate) struct Spliced(pub(crate) [Bytes; 3]);

pub(super) type SplicedBody = Full<Chain<Chain<Bytes, Bytes>, Bytes>>;

impl Spliced {
    /// The body in one buffer, which takes a copy only if it has several parts.
    pub(crate) fn joined(self) -> Bytes {
        match self.0 {
            [before, whole, after] if before.is_empty() && after.is_empty() => whole,
            parts => parts.concat().into(),
        }
    }

    pub(super) fn to_body(&self) -> SplicedBody {
        let [before, middle, after] = self.0.clone();
        Full::new(before.chain(middle).chain(after))
    }
}

impl From<Bytes> for Spliced {
    fn from(whole: Bytes) -> Self {
        Self([Bytes::new(), whole, Bytes::new()])
    }
}
