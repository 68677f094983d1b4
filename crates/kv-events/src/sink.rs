//! What a follower reports, and to whom.

use std::fmt;

use crate::{Batch, DecodeError};

/// Receives one engine's stream. The calls come from one task, and should return quickly.
pub trait Sink: Send + Sync {
    /// The next batch. Batches come in order, each once.
    fn batch(&self, batch: Batch, cursor: Cursor);

    /// Drop all that this stream has said, and all that was restored for
    /// [`Source::resume`](crate::Source::resume).
    fn reset(&self, why: Reset);

    /// News about the stream's health.
    fn notice(&self, notice: Notice);
}

/// A place in a stream: a batch, and proof of which engine process sent it.
///
/// Engines name no epoch, but a batch holds a timestamp, so another process never sends the same
/// bytes under the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cursor {
    seq: u64,
    digest: u64,
}

impl Cursor {
    /// The cursor whose [`seq`](Self::seq) and [`digest`](Self::digest) were kept.
    pub const fn new(seq: u64, digest: u64) -> Self {
        Self { seq, digest }
    }

    /// The batch's sequence number.
    pub const fn seq(self) -> u64 {
        self.seq
    }

    /// The XXH3-64 hash of the batch's payload.
    pub const fn digest(self) -> u64 {
        self.digest
    }
}

/// Why a stream's past no longer counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reset {
    /// Another process now runs the engine.
    Restarted,
    /// The stream was interrupted, and nothing shows that the same process still runs the engine.
    Unverifiable,
}

impl fmt::Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Restarted => "the engine restarted",
            Self::Unverifiable => "replay could not show that the engine is still the same one",
        })
    }
}

/// News about a stream's health.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// The event socket is connected.
    Connected,
    /// The event socket was lost, or could not be reached, and why. Attempts that go on failing
    /// for the same reason are not reported again.
    Disconnected(String),
    /// All that the engine could tell of its past has been delivered. Sent after each connection
    /// and each reset, and again when an incomplete history becomes complete.
    CaughtUp {
        /// Whether the history reaches back, unbroken, to the engine's start, to a clear or to
        /// [`Source::resume`](crate::Source::resume).
        complete: bool,
    },
    /// Batches that the event socket missed came through replay.
    Repaired {
        /// How many.
        batches: u64,
    },
    /// Batches are gone for good, so the sink may miss some blocks and keep evicted ones.
    Lost {
        /// How many.
        batches: u64,
    },
    /// A message could not be read, and was skipped.
    Corrupt(DecodeError),
    /// The engine publishes under this topic, which is not the source's. Its first 128 bytes are
    /// given, once for a run of such messages.
    OtherTopic(String),
    /// The replay socket does not work, and why. Not repeated until it has worked again.
    ReplayFailed(String),
}
