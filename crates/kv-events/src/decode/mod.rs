//! An engine's payload to cache events.

mod blocks;
mod groups;
mod msgpack;
mod wire;

use std::mem;

use warmlane_core::{BlockSize, CacheEvent, EngineKind, Repeat, Tier};

use self::groups::Groups;
use self::wire::{Fields, Kind, WireEvent};

/// The largest payload that is read: 32 MiB, enough for a prompt of a million tokens in any
/// dialect.
pub const MAX_PAYLOAD_BYTES: usize = 32 << 20;

/// What an engine published in one step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// The changes to the engine's cache, in order.
    pub events: Vec<CacheEvent>,
    /// The size of the blocks that the batch stored on the device, if there were any and it is
    /// certain.
    pub block_size: Option<BlockSize>,
    /// The data-parallel rank that published the batch.
    pub dp_rank: Option<u32>,
}

/// Why a message could not be read. It never quotes the message, which holds prompts and salts.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The payload is larger than [`MAX_PAYLOAD_BYTES`].
    #[error("a message of {bytes} bytes is over the limit of {MAX_PAYLOAD_BYTES}")]
    Oversized {
        /// The payload's size.
        bytes: u64,
    },
    /// The payload ends in the middle of a value.
    #[error("the payload ends in the middle of a value")]
    Truncated,
    /// The message is not laid out as any known release's.
    #[error("not a batch of cache events: {0}")]
    Malformed(&'static str),
}

/// Decodes the payloads of one engine process, in the order that it sent them.
///
/// A decoder tells the release from the bytes. It remembers the model's cache groups and block
/// size, so each stream needs its own, and a new one after a restart.
#[derive(Clone, Debug)]
pub struct Decoder {
    repeat: Repeat,
    groups: Groups,
    /// Whether any block so far depended on a salt, an image or an embedding.
    has_seen_keys: bool,
}

impl Decoder {
    /// A decoder for `engine`, which decides what it means to store a block twice.
    pub fn new(engine: EngineKind) -> Self {
        // Where it is not known, not counting errs towards a miss and not towards a false hit.
        let repeat = if engine == EngineKind::Vllm { Repeat::AddsCopy } else { Repeat::Ignored };
        Self { repeat, groups: Groups::default(), has_seen_keys: false }
    }

    /// Decodes the last frame of a message. Unknown fields, events and media are skipped.
    ///
    /// # Errors
    /// If the payload is corrupt or oversized. The decoder is then as it was before.
    pub fn decode(&mut self, payload: &[u8]) -> Result<Batch, DecodeError> {
        self.decode_with_history(payload).map(|(batch, _)| batch)
    }

    /// Also says what the batch does to the completeness of the history.
    pub(crate) fn decode_with_history(
        &mut self,
        payload: &[u8],
    ) -> Result<(Batch, History), DecodeError> {
        if payload.len() > MAX_PAYLOAD_BYTES {
            return Err(DecodeError::Oversized { bytes: payload.len() as u64 });
        }
        let mut wire = wire::read_batch(payload)?;
        let mut batch = Batch { dp_rank: wire.dp_rank, ..Batch::default() };
        let mut history = History::Continues;
        if self.learn(&wire.events) {
            batch.events.push(CacheEvent::Cleared);
        }
        batch.events.reserve(wire.events.len());
        for WireEvent { kind, fields } in &mut wire.events {
            let event = match kind {
                Kind::Stored => self.stored(fields),
                Kind::Removed => self.tier(fields).map(|tier| CacheEvent::Removed {
                    tier,
                    blocks: mem::take(&mut fields.hashes),
                }),
                Kind::Cleared => {
                    history = History::StartsAfresh;
                    Some(CacheEvent::Cleared)
                }
            };
            if let Some(CacheEvent::Stored { tier: Tier::Device, .. }) = event {
                batch.block_size = self.groups.trusted_size();
            }
            batch.events.extend(event);
        }
        Ok((batch, history))
    }

    /// Looks over a whole batch first, since removals come before the stores that explain them.
    /// True if what earlier batches stored belongs to a group that is no longer indexed.
    fn learn(&mut self, events: &[WireEvent<'_>]) -> bool {
        let stores = events.iter().filter(|event| event.kind == Kind::Stored);
        let stores = stores.map(|event| &event.fields).filter(|store| store.is_own());
        let had_chosen = self.groups.has_chosen();
        let mut displaced = false;
        for store in stores.clone() {
            displaced |= self.groups.learn_kind(store);
        }
        for store in stores {
            self.has_seen_keys = self.has_seen_keys || blocks::has_keys(store);
            if self.tier(store) == Some(Tier::Device) {
                self.groups.learn_size(store);
            }
        }
        had_chosen && displaced
    }

    fn stored(&self, store: &mut Fields<'_>) -> Option<CacheEvent> {
        let (tier, repeat) = (self.tier(store)?, self.repeat);
        // vLLM's offload connector leaves keys out, so a salted block would move to the base model.
        let may_hide_keys = tier != Tier::Device
            && self.has_seen_keys
            && store.keys.is_none()
            && store.salt.is_none();
        let described = !store.tokens.is_empty() && !may_hide_keys;
        let size = if described { BlockSize::new(store.block_size) } else { None };
        match size {
            Some(size) if self.groups.size().is_none_or(|full| full == size) => {
                let (parent, blocks) = blocks::place(store, size)?;
                Some(CacheEvent::Stored { tier, parent, blocks, repeat })
            }
            // A partly filled block, which no request's hashes can match.
            Some(_) if tier == Tier::Device => None,
            // Only the ids are of use, also for an offload in chunks of another size.
            _ => Some(CacheEvent::Copied { tier, blocks: mem::take(&mut store.hashes), repeat }),
        }
    }

    /// The tier that an event changes, unless it changes nothing that is indexed.
    fn tier(&self, event: &Fields<'_>) -> Option<Tier> {
        const MEDIA: [(&str, Tier); 6] = [
            ("GPU", Tier::Device),
            ("CPU", Tier::Host),
            ("CPU_PINNED", Tier::Host),
            ("STORAGE", Tier::Disk),
            ("DISK", Tier::Disk),
            ("EXTERNAL", Tier::Disk),
        ];
        if event.hashes.is_empty() || !event.is_own() || !self.groups.indexes(event.group) {
            return None;
        }
        let Some(medium) = event.medium else { return Some(Tier::Device) };
        let known = MEDIA.iter().find(|(name, _)| medium.eq_ignore_ascii_case(name.as_bytes()));
        known.map(|&(_, tier)| tier)
    }
}

/// Whether what came before a batch still matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum History {
    Continues,
    /// The engine emptied its cache.
    StartsAfresh,
}
