//! Every byte that leaves the process: `bincode` inside a versioned, checksummed envelope.
//!
//! `docs/formats.md` describes the layout. Fields and variants are written by position, so any
//! change to the types here takes a new [`VERSION`].

mod index;
mod load;
#[cfg(feature = "nats")]
mod transfer;

use bincode::config::{self, Config};
use bincode::{Decode, Encode};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use self::load::{Brief, Hashes, Item, Message, Prompt, RankKey};
#[cfg(feature = "nats")]
pub(crate) use self::transfer::Transfer;

const MAGIC: &[u8; 8] = b"WARMLANE";
const VERSION: u16 = 1;
pub(crate) const HEADER_BYTES: usize = 24;
pub(crate) const MAX_MESSAGE_BYTES: usize = 256 << 10;
pub(crate) const MAX_SNAPSHOT_BYTES: usize = 1 << 30;

/// Why bytes could not be read as a snapshot or a message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// The bytes are something else.
    #[error("it is not a Warmlane {0}")]
    Foreign(&'static str),
    /// The bytes end too early.
    #[error("it is truncated, at {0} bytes")]
    Truncated(usize),
    /// The bytes are more than the format allows.
    #[error("it is larger than the limit of {0} bytes")]
    TooLarge(usize),
    /// The bytes have changed since they were written.
    #[error("it is corrupt: its checksum does not match")]
    Corrupt,
    /// The bytes are whole, but in the newer version of the format that is given.
    #[error("a newer Warmlane wrote it, in format {0}; this one reads format {VERSION}")]
    Newer(u16),
    /// The bytes are whole, but make no sense.
    #[error("it is malformed: {0}")]
    Malformed(String),
}

/// What an envelope can hold.
pub(crate) trait Payload: Encode + Decode<()> {
    const KIND: u16;
    const NAME: &'static str;
    /// With the header.
    const MAX_BYTES: usize;
}

/// `MEMORY` bounds what a length inside the payload can make the decoder allocate.
fn config<const MEMORY: usize>() -> impl Config {
    config::standard().with_little_endian().with_fixed_int_encoding().with_limit::<MEMORY>()
}

pub(crate) fn seal<P: Payload>(payload: &P) -> Result<Vec<u8>, FormatError> {
    let mut bytes = vec![0; HEADER_BYTES];
    bincode::encode_into_std_write(payload, &mut bytes, config::<0>()).map_err(malformed)?;
    if bytes.len() > P::MAX_BYTES {
        return Err(FormatError::TooLarge(P::MAX_BYTES));
    }
    let (head, body) = bytes.split_at_mut(HEADER_BYTES);
    let label = u64::from(P::KIND) | u64::from(VERSION) << 16 | (body.len() as u64) << 32;
    let checksum = xxh3_64_with_seed(body, label);
    head.copy_from_slice([*MAGIC, label.to_le_bytes(), checksum.to_le_bytes()].as_flattened());
    Ok(bytes)
}

pub(crate) fn open<P: Payload>(bytes: &[u8]) -> Result<P, FormatError> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(FormatError::Foreign(P::NAME));
    }
    let header = Header::read(bytes).ok_or(FormatError::Truncated(bytes.len()))?;
    let body = &bytes[HEADER_BYTES..];
    if bytes.len() > P::MAX_BYTES {
        return Err(FormatError::TooLarge(P::MAX_BYTES));
    } else if body.len() < header.length() {
        return Err(FormatError::Truncated(bytes.len()));
    } else if xxh3_64_with_seed(body, header.label) != header.checksum {
        return Err(FormatError::Corrupt);
    } else if let Some(version) = header.newer_version() {
        return Err(FormatError::Newer(version));
    } else if header.label as u16 != P::KIND {
        return Err(FormatError::Foreign(P::NAME));
    }
    // A value in memory can be several times the size of its encoding.
    let decoded = match P::MAX_BYTES {
        ..=MAX_MESSAGE_BYTES => bincode::decode_from_slice(body, config::<{ 8 << 20 }>()),
        _ => bincode::decode_from_slice(body, config::<{ 2 << 30 }>()),
    };
    match decoded.map_err(malformed)? {
        (payload, read) if read == body.len() => Ok(payload),
        _ => Err(malformed("bytes follow its end")),
    }
}

/// An envelope's first bytes, whose layout is the same in every version.
pub(crate) struct Header {
    /// The kind, the version and the length, from the lowest bits up.
    label: u64,
    checksum: u64,
}

impl Header {
    pub(crate) fn read(bytes: &[u8]) -> Option<Self> {
        let ([magic, label, checksum, ..], _) = bytes.as_chunks::<8>() else { return None };
        let (label, checksum) = (u64::from_le_bytes(*label), u64::from_le_bytes(*checksum));
        (magic == MAGIC).then_some(Self { label, checksum })
    }

    pub(crate) fn newer_version(&self) -> Option<u16> {
        Some((self.label >> 16) as u16).filter(|&version| version > VERSION)
    }

    fn length(&self) -> usize {
        (self.label >> 32) as usize
    }
}

fn malformed(why: impl ToString) -> FormatError {
    FormatError::Malformed(why.to_string())
}
