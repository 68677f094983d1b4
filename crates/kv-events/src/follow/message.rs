//! The frames around a payload, live and replayed.

use xxhash_rust::xxh3::xxh3_64;

use super::framing::Multipart;
use crate::{Cursor, DecodeError};

/// The sequence number of the marker that ends a replay.
const END: u64 = u64::MAX;

/// A numbered batch, not yet decoded.
#[derive(Clone, Debug)]
pub(super) struct Message {
    pub(super) cursor: Cursor,
    /// An oversized batch has no payload, but keeps its place in the sequence.
    pub(super) payload: Result<Vec<u8>, DecodeError>,
}

impl Message {
    pub(super) fn new(seq: u64, payload: Vec<u8>) -> Self {
        Self { cursor: Cursor::new(seq, xxh3_64(&payload)), payload: Ok(payload) }
    }

    pub(super) fn seq(&self) -> u64 {
        self.cursor.seq()
    }

    pub(super) fn bytes(&self) -> usize {
        self.payload.as_ref().map_or(0, Vec::len)
    }
}

/// A message with its topic. The replies of older releases have none.
pub(super) struct Envelope {
    pub(super) topic: Option<Vec<u8>>,
    pub(super) message: Message,
}

/// Whether a message has a topic frame before its sequence number.
#[derive(Clone, Copy, PartialEq)]
enum Topic {
    Present,
    Absent,
}

impl Envelope {
    /// Reads `[topic, seq, payload]`.
    pub(super) fn live(multipart: Multipart) -> Result<Self, DecodeError> {
        match multipart.frames.len() {
            3 => Self::open(multipart, Topic::Present)?
                .ok_or(DecodeError::Malformed("a stray end marker")),
            _ => Err(DecodeError::Malformed("a message does not have three frames")),
        }
    }

    /// Reads `["", seq, payload]` or `["", topic, seq, payload]`. The end marker gives nothing.
    pub(super) fn replayed(multipart: Multipart) -> Result<Option<Self>, DecodeError> {
        match multipart.frames.len() {
            3 => Self::open(multipart, Topic::Absent),
            4 => Self::open(multipart, Topic::Present),
            _ => Err(DecodeError::Malformed("a reply has neither three nor four frames")),
        }
    }

    fn open(mut multipart: Multipart, topic: Topic) -> Result<Option<Self>, DecodeError> {
        let oversized = multipart.oversized().map(|bytes| DecodeError::Oversized { bytes });
        let mut last = || multipart.frames.pop().unwrap_or_default();
        let (payload, seq, topic) = (last(), last(), (topic == Topic::Present).then(last));
        let Ok(seq) = seq.try_into().map(u64::from_be_bytes) else {
            return Err(
                oversized.unwrap_or(DecodeError::Malformed("a sequence number is not 8 bytes"))
            );
        };
        let mut message = Message::new(seq, payload);
        if let Some(error) = oversized {
            message.payload = Err(error);
        }
        Ok((seq != END).then_some(Self { topic, message }))
    }
}
