//! What replicas tell each other about their bookings.

use std::sync::Arc;

use bincode::de::Decoder;
use bincode::enc::Encoder;
use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode};
use warmlane_core::{BlockHash, Target};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{HEADER_BYTES, MAX_MESSAGE_BYTES, Payload};

#[derive(Debug, Encode, Decode)]
pub(crate) struct Message {
    pub(crate) sender: u64,
    /// Rises with each message, and a later message always tells of a later state.
    pub(crate) seq: u64,
    pub(crate) items: Vec<Item>,
}

impl Message {
    pub(crate) const EMPTY_BYTES: usize = HEADER_BYTES + 24;
}

impl Payload for Message {
    const KIND: u16 = 1;
    const NAME: &'static str = "load message";
    const MAX_BYTES: usize = MAX_MESSAGE_BYTES;
}

#[derive(Debug, Encode, Decode)]
pub(crate) enum Item {
    /// The sender's clock in milliseconds, and the latest clock that it has heard of each replica.
    Beat {
        clock: u64,
        echoes: Vec<(u64, u64)>,
    },
    /// All of the sender's bookings with ids from `first` to `last`, in order.
    Roll {
        first: u64,
        last: u64,
        bookings: Vec<Brief>,
    },
    Booked {
        brief: Brief,
        prompt: Prompt,
    },
    Prefilled {
        id: u64,
    },
    Released {
        id: u64,
        finished: bool,
    },
    /// The sender lacks the prompts of these bookings of `replica`.
    Want {
        replica: u64,
        ids: Vec<u64>,
    },
}

impl Item {
    pub(crate) fn encoded_bytes(&self) -> usize {
        4 + match self {
            Self::Beat { echoes, .. } => 16 + 16 * echoes.len(),
            Self::Roll { bookings, .. } => 24 + Brief::BYTES * bookings.len(),
            Self::Booked { prompt, .. } => Brief::BYTES + 13 + 8 * prompt.hashes.0.len(),
            Self::Prefilled { .. } => 8,
            Self::Released { .. } => 9,
            Self::Want { ids, .. } => 16 + 8 * ids.len(),
        }
    }
}

/// A booking's counts.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(crate) struct Brief {
    pub(crate) id: u64,
    pub(crate) rank: RankKey,
    pub(crate) prompt_tokens: u32,
    pub(crate) prefill_tokens: u32,
    pub(crate) streamed: bool,
    pub(crate) prefilled: bool,
}

impl Brief {
    pub(crate) const BYTES: usize = 26;
}

/// A booking's leading blocks.
#[derive(Clone, Debug, Encode, Decode)]
pub(crate) struct Prompt {
    pub(crate) block_size: u32,
    /// The hashes are of text or media, and not of the engine's tokens.
    pub(crate) of_text: bool,
    pub(crate) hashes: Hashes,
}

/// Shares a view's hashes, so that a message is put together without copying them.
#[derive(Clone, Debug)]
pub(crate) struct Hashes(pub(crate) Arc<[BlockHash]>);

impl Encode for Hashes {
    fn encode<E: Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        (self.0.len() as u64).encode(encoder)?;
        self.0.iter().try_for_each(|hash| hash.to_bits().encode(encoder))
    }
}

impl<C> Decode<C> for Hashes {
    fn decode<D: Decoder<Context = C>>(decoder: &mut D) -> Result<Self, DecodeError> {
        Ok(Self(Vec::<u64>::decode(decoder)?.into_iter().map(BlockHash::from_bits).collect()))
    }
}

bincode::impl_borrow_decode!(Hashes);

/// Stands for a worker's name and a rank's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct RankKey(pub(crate) u64);

impl RankKey {
    pub(crate) fn of(target: &Target) -> Self {
        Self(xxh3_64_with_seed(target.worker().as_bytes(), target.dp_rank().into()))
    }
}
