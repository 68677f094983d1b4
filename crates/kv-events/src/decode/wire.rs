//! A batch as the engine wrote it: arrays and maps of any release, read into one shape.

use warmlane_core::EngineHash;
use xxhash_rust::xxh3::xxh3_64;

use super::DecodeError::{self, Malformed};
use super::msgpack::{Item, Reader};

/// The order of a store's fields in array form. Older releases stop earlier.
const STORE_FIELDS: &[&str] = &[
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
];
const REMOVAL_FIELDS: &[&str] = &["block_hashes", "medium", "group_idx"];

/// Stands for an id that no tokenizer has, such as an image's placeholder.
const NO_TOKEN: u32 = u32::MAX;

pub(super) struct WireBatch<'a> {
    pub(super) events: Vec<WireEvent<'a>>,
    pub(super) dp_rank: Option<u32>,
}

pub(super) struct WireEvent<'a> {
    pub(super) kind: Kind,
    pub(super) fields: Fields<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Stored,
    Removed,
    Cleared,
}

/// The fields that matter for routing. A removal has only the first five.
#[derive(Default)]
pub(super) struct Fields<'a> {
    pub(super) hashes: Vec<EngineHash>,
    pub(super) medium: Option<&'a [u8]>,
    pub(super) group: Option<u32>,
    /// The storage backend that holds the blocks, if the engine itself does not.
    pub(super) owner: Option<&'a [u8]>,
    /// Whether the blocks are on the engine's machine: `LOCAL` or `REMOTE`.
    pub(super) locality: Option<&'a [u8]>,
    pub(super) parent: Option<EngineHash>,
    pub(super) tokens: Vec<u32>,
    pub(super) block_size: u32,
    pub(super) kind: Option<&'a [u8]>,
    pub(super) lora_id: Option<u64>,
    pub(super) lora_name: Option<&'a [u8]>,
    pub(super) salt: Option<&'a [u8]>,
    /// `salt` is the client's own, even if that is none, and the engine's must not replace it.
    salt_is_clients: bool,
    /// For each block, a list of what else its hash covers.
    pub(super) keys: Option<Reader<'a>>,
}

/// Reads `[timestamp, events, dp_rank, ...]`.
pub(super) fn read_batch(payload: &[u8]) -> Result<WireBatch<'_>, DecodeError> {
    let mut reader = Reader::new(payload);
    let Item::Array(items @ 2..) = reader.item()? else {
        return Err(Malformed("the batch is not an array of a time and events"));
    };
    reader.value()?;
    let mut events = Vec::new();
    for _ in 0..reader.list("the events are not a list")? {
        read_event(&mut reader, &mut events)?;
    }
    let dp_rank = if items > 2 { reader.head()?.small_number() } else { None };
    for _ in 3..items {
        reader.value()?;
    }
    if !reader.rest().is_empty() {
        return Err(Malformed("bytes follow the batch"));
    }
    Ok(WireBatch { events, dp_rank })
}

/// Reads `[tag, fields...]` or `{"type": tag, ...}`. It is added to `events`, unless its tag is unknown.
fn read_event<'a>(
    reader: &mut Reader<'a>,
    events: &mut Vec<WireEvent<'a>>,
) -> Result<(), DecodeError> {
    let start = *reader;
    let (tag, count, named) = match reader.item()? {
        Item::Array(items @ 1..) => (reader.head()?.text(), items - 1, false),
        Item::Map(pairs) => (find_tag(*reader, pairs)?, pairs, true),
        _ => return Err(Malformed("an event is neither a tagged array nor a map")),
    };
    let (order, kind) = match tag.ok_or(Malformed("an event has no tag"))? {
        b"BlockStored" => (STORE_FIELDS, Kind::Stored),
        b"BlockRemoved" => (REMOVAL_FIELDS, Kind::Removed),
        other => {
            *reader = start;
            reader.value()?;
            if other == b"AllBlocksCleared" {
                events.push(WireEvent { kind: Kind::Cleared, fields: Fields::default() });
            }
            return Ok(());
        }
    };
    // vLLM sends a removal for each block, so these are filled in place and never moved.
    let WireEvent { fields, .. } = events.push_mut(WireEvent { kind, fields: Fields::default() });
    let mut has_hashes = false;
    for position in 0..count {
        let name = if named {
            reader.head()?.text()
        } else {
            order.get(position).map(|name| name.as_bytes())
        };
        has_hashes |= name == Some(b"block_hashes");
        fields.read(name.unwrap_or_default(), reader)?;
    }
    if !has_hashes {
        return Err(Malformed("an event has no block_hashes"));
    }
    Ok(())
}

fn find_tag(mut reader: Reader<'_>, pairs: usize) -> Result<Option<&[u8]>, DecodeError> {
    for _ in 0..pairs {
        let (key, value) = (reader.head()?, reader.head()?);
        if key.text() == Some(b"type") {
            return Ok(value.text());
        }
    }
    Ok(None)
}

impl<'a> Fields<'a> {
    /// Whether the event is about this engine's own cache. A backend that names itself, or a tier
    /// on another machine, announces the same ids, but its copies come and go separately.
    pub(super) fn is_own(&self) -> bool {
        self.owner.is_none()
            && !self.locality.is_some_and(|locality| locality.eq_ignore_ascii_case(b"REMOTE"))
    }

    /// Reads the value of the field `name`. The fields that every release has must have the right
    /// type; a later one of another type is some other release's field in the same position.
    fn read(&mut self, name: &[u8], reader: &mut Reader<'a>) -> Result<(), DecodeError> {
        match name {
            b"block_hashes" => self.hashes = read_hashes(reader)?,
            b"token_ids" => self.tokens = read_tokens(reader)?,
            b"parent_block_hash" => {
                let mut value = reader.value()?;
                self.parent = match { value }.item()? {
                    Item::Nil => None,
                    _ => Some(hash(&mut value)?),
                };
            }
            b"block_size" => {
                let size = reader.head()?.small_number();
                self.block_size = size.ok_or(Malformed("block_size is not a size"))?;
            }
            b"lora_id" => {
                if let Item::Unsigned(id @ 1..) = reader.head()? {
                    self.lora_id = Some(id);
                }
            }
            b"medium" => self.medium = reader.head()?.text(),
            b"group_idx" => self.group = reader.head()?.small_number(),
            b"kv_cache_spec_kind" => self.kind = reader.head()?.text(),
            b"lora_name" => self.lora_name = reader.head()?.text(),
            // SGLang may derive a salt of its own. Requests are matched by the client's.
            b"cache_salt" if !self.salt_is_clients => self.salt = reader.head()?.text(),
            b"request_cache_salt" => {
                self.salt = reader.head()?.text();
                self.salt_is_clients = true;
            }
            b"ownership" => self.owner = reader.head()?.text(),
            b"locality" => self.locality = reader.head()?.text(),
            b"extra_keys" | b"mm_routing_spans" => self.keys = Some(reader.value()?),
            _ => _ = reader.head()?,
        }
        Ok(())
    }
}

fn read_hashes(reader: &mut Reader<'_>) -> Result<Vec<EngineHash>, DecodeError> {
    // The reader has checked the count against the bytes that are really there.
    let count = reader.list("block_hashes is not a list")?;
    let mut hashes = Vec::with_capacity(count);
    for _ in 0..count {
        hashes.push(hash(reader)?);
    }
    Ok(hashes)
}

fn read_tokens(reader: &mut Reader<'_>) -> Result<Vec<u32>, DecodeError> {
    let count = reader.list("token_ids is not a list")?;
    let mut tokens = Vec::with_capacity(count);
    loop {
        reader.numbers_into(&mut tokens, count);
        if tokens.len() == count {
            return Ok(tokens);
        }
        tokens.push(token(reader)?);
    }
}

fn hash(reader: &mut Reader<'_>) -> Result<EngineHash, DecodeError> {
    Ok(EngineHash::from_bits(match reader.item()? {
        Item::Unsigned(bits) => bits,
        Item::Negative(bits) => bits.cast_unsigned(),
        Item::Bin(digest) | Item::Str(digest) => xxh3_64(digest),
        _ => return Err(Malformed("a block hash is neither a number nor bytes")),
    }))
}

fn token(reader: &mut Reader<'_>) -> Result<u32, DecodeError> {
    let mut item = reader.item()?;
    // Under EAGLE, SGLang pairs each token with the next.
    if item == Item::Array(2) {
        item = reader.item()?;
        reader.value()?;
    }
    match item {
        Item::Unsigned(id) => Ok(id.try_into().unwrap_or(NO_TOKEN)),
        Item::Negative(_) => Ok(NO_TOKEN),
        _ => Err(Malformed("a token is neither a number nor a pair")),
    }
}
