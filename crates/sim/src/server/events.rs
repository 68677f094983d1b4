//! Cache events in the engines' MessagePack layouts.

use std::sync::Arc;

use rmp::encode::{self, ByteBuf};
use warmlane_core::{BlockHash, EngineKind};

use super::clock::unix_time;
use super::config::ServerConfig;
use super::sequence::Sequence;
use crate::engine::Report;

/// Is mixed into each published hash. A real engine's hashes differ from the router's, so a router
/// that mistook one for the other must fail here too.
const HASH_MASK: u64 = 0x5bd1_e995_a3c5_9ac3;

/// A value in an event.
#[derive(Clone)]
enum Field<'a> {
    Nil,
    /// An optional field that has no value: maps leave it out.
    Unset,
    Number(usize),
    Signed(i64),
    Text(&'a str),
    Hash(BlockHash),
    Hashes(&'a [BlockHash]),
    Tokens(&'a [u32]),
    /// Each token but the last, paired with the next.
    Pairs(&'a [u32]),
    List(Vec<Field<'a>>),
}

struct Event<'a>(&'static str, Vec<(&'static str, Field<'a>)>);

pub(super) struct Encoder {
    rank: u32,
    block_size: usize,
    sglang: bool,
    arrays: bool,
    eagle: bool,
    /// Whether a reset is still to be announced.
    clear_pending: bool,
}

impl Encoder {
    pub(super) fn new(config: &ServerConfig, rank: u32) -> Self {
        Self {
            rank,
            block_size: config.block_size.get() as usize,
            sglang: config.engine == EngineKind::Sglang,
            arrays: config.array_events,
            eagle: config.eagle,
            clear_pending: false,
        }
    }

    /// The batch that announces a reset. vLLM holds that back until it has something else to say.
    pub(super) fn cleared(&mut self) -> Option<Vec<u8>> {
        self.clear_pending = true;
        self.sglang.then(|| self.encode(&[]))
    }

    /// The batch for one step's reports, if they changed the cache.
    pub(super) fn batch(&mut self, reports: &[Report<Arc<Sequence>>]) -> Option<Vec<u8>> {
        let mut events = Vec::new();
        for report in reports {
            match report {
                Report::Stored { tag, first, parent, hashes } => {
                    events.push(self.stored(tag, *first, *parent, hashes));
                }
                Report::Evicted(hashes) => {
                    let per_event = if self.sglang { hashes.len() } else { 1 };
                    events.extend(hashes.chunks(per_event).map(|hashes| self.removed(hashes)));
                }
                Report::Admitted { .. } | Report::Output { .. } => {}
            }
        }
        (!events.is_empty()).then(|| self.encode(&events))
    }

    fn stored<'a>(
        &self,
        sequence: &'a Sequence,
        first: usize,
        parent: Option<BlockHash>,
        hashes: &'a [BlockHash],
    ) -> Event<'a> {
        let (start, end) = (first * self.block_size, (first + hashes.len()) * self.block_size);
        // At least one output token follows any stored block.
        let tokens = if self.eagle {
            Field::Pairs(&sequence.tokens[start..=end])
        } else {
            Field::Tokens(&sequence.tokens[start..end])
        };
        let lora = sequence.lora.as_ref().map(|lora| Field::Text(&lora.name));
        let salt = sequence.salt.as_deref().map(Field::Text);
        let lora_id = if self.sglang { None } else { sequence.lora.as_ref().map(|lora| lora.id) };
        let mut fields = vec![
            ("block_hashes", Field::Hashes(hashes)),
            ("parent_block_hash", parent.map_or(Field::Nil, Field::Hash)),
            ("token_ids", tokens),
            ("block_size", Field::Number(self.block_size)),
            ("lora_id", lora_id.map_or(Field::Nil, Field::Number)),
            ("medium", Field::Text("GPU")),
        ];
        if !self.sglang {
            let extra_keys = (first..first + hashes.len()).map(|block| {
                let mut keys = Vec::from_iter(lora.clone());
                for (identifier, offset) in sequence.media_keys(block, self.block_size) {
                    keys.push(Field::List(vec![Field::Text(identifier), Field::Signed(offset)]));
                }
                if block == 0 {
                    keys.extend(salt.clone());
                }
                if keys.is_empty() { Field::Nil } else { Field::List(keys) }
            });
            fields.extend([
                ("lora_name", lora.clone().unwrap_or(Field::Nil)),
                ("extra_keys", Field::List(extra_keys.collect())),
                ("group_idx", Field::Number(0)),
                ("kv_cache_spec_kind", Field::Text("full_attention")),
                ("kv_cache_spec_sliding_window", Field::Unset),
            ]);
        } else if !self.arrays {
            fields.push(("cache_salt", salt.unwrap_or(Field::Unset)));
            fields.push(("lora_name", lora.unwrap_or(Field::Unset)));
        }
        Event("BlockStored", fields)
    }

    fn removed<'a>(&self, hashes: &'a [BlockHash]) -> Event<'a> {
        let mut fields =
            vec![("block_hashes", Field::Hashes(hashes)), ("medium", Field::Text("GPU"))];
        fields.extend((!self.sglang).then_some(("group_idx", Field::Number(0))));
        Event("BlockRemoved", fields)
    }

    fn encode(&mut self, events: &[Event<'_>]) -> Vec<u8> {
        let clear = std::mem::take(&mut self.clear_pending);
        let clear = clear.then(|| Event("AllBlocksCleared", Vec::new()));
        // Writes to a `ByteBuf` cannot fail.
        let out = &mut ByteBuf::new();
        let _ = encode::write_array_len(out, 3);
        let _ = encode::write_f64(out, unix_time().as_secs_f64());
        let _ = encode::write_array_len(out, (events.len() + clear.iter().len()) as u32);
        for Event(tag, fields) in clear.iter().chain(events) {
            let kept = || fields.iter().filter(|(_, v)| self.arrays || !matches!(v, Field::Unset));
            let length = kept().count() as u32 + 1;
            let _ = if self.arrays {
                encode::write_array_len(out, length)
            } else {
                encode::write_map_len(out, length)
            };
            for (name, value) in [("type", Field::Text(tag))].iter().chain(kept()) {
                if !self.arrays {
                    let _ = encode::write_str(out, name);
                }
                self.write(out, value);
            }
        }
        let _ = encode::write_uint(out, self.rank.into());
        std::mem::take(out).into_vec()
    }

    fn write(&self, out: &mut ByteBuf, field: &Field<'_>) {
        let list = |out: &mut ByteBuf, length: usize| {
            let _ = encode::write_array_len(out, length as u32);
        };
        match *field {
            Field::Nil | Field::Unset => _ = encode::write_nil(out),
            Field::Number(number) => _ = encode::write_uint(out, number as u64),
            Field::Signed(number) => _ = encode::write_sint(out, number),
            Field::Text(text) => _ = encode::write_str(out, text),
            Field::Hash(hash) if self.sglang => {
                _ = encode::write_sint(out, (hash.to_bits() ^ HASH_MASK).cast_signed());
            }
            Field::Hash(hash) => _ = encode::write_uint(out, hash.to_bits() ^ HASH_MASK),
            Field::Hashes(hashes) => {
                list(out, hashes.len());
                for hash in hashes {
                    self.write(out, &Field::Hash(*hash));
                }
            }
            Field::Tokens(tokens) => {
                list(out, tokens.len());
                for token in tokens {
                    let _ = encode::write_uint(out, (*token).into());
                }
            }
            Field::Pairs(tokens) => {
                list(out, tokens.windows(2).len());
                for pair in tokens.windows(2) {
                    self.write(out, &Field::Tokens(pair));
                }
            }
            Field::List(ref items) => {
                list(out, items.len());
                for item in items {
                    self.write(out, item);
                }
            }
        }
    }
}
