//! The recorded messages, and a way to make up more.

use std::path::Path;

use serde_json::{Value, json};
use warmlane_core::{BlockSize, EngineKind, Namespace, Slot, hash_blocks};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};
use warmlane_kv_events::{Batch, Decoder};

pub(crate) fn lines(file: &str) -> Vec<Value> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(file);
    let text = std::fs::read_to_string(path).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Every encoded message of every release.
pub(crate) fn encoded() -> Vec<Value> {
    [lines("encoded-vllm.jsonl"), lines("encoded-sglang.jsonl")].concat()
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub(crate) fn token_ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

pub(crate) fn unhex(hex: &Value) -> Vec<u8> {
    let hex = hex.as_str().unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

pub(crate) fn frames(message: &Value) -> Vec<Vec<u8>> {
    list(&message["frames"]).iter().map(unhex).collect()
}

pub(crate) fn payload(message: &Value) -> Vec<u8> {
    frames(message).pop().unwrap()
}

pub(crate) fn engine(line: &Value) -> EngineKind {
    line["engine"].as_str().unwrap().parse().unwrap()
}

pub(crate) fn decode(line: &Value) -> Batch {
    Decoder::new(engine(line)).decode(&payload(line)).unwrap()
}

/// The payload of a batch of `events`.
pub(crate) fn pack(events: &[Value]) -> Vec<u8> {
    rmp_serde::to_vec(&json!([1.5, events, 0])).unwrap()
}

/// A store in map form, with `more` laid over its fields.
pub(crate) fn store(hashes: &[u64], tokens: &[u32], size: u32, more: Value) -> Value {
    let event = json!({"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": null,
        "token_ids": tokens, "block_size": size, "lora_id": null});
    merge(event, more)
}

pub(crate) fn removal(hashes: &[u64], more: Value) -> Value {
    merge(json!({"type": "BlockRemoved", "block_hashes": hashes}), more)
}

fn merge(mut event: Value, more: Value) -> Value {
    event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    event
}

/// One worker's decoder and index.
pub(crate) struct Worker {
    decoder: Decoder,
    index: RunIndex,
}

impl Worker {
    pub(crate) fn new(engine: EngineKind) -> Self {
        Self { decoder: Decoder::new(engine), index: RunIndex::new() }
    }

    pub(crate) fn hear(&mut self, payload: &[u8]) -> Batch {
        let batch = self.decoder.decode(payload).unwrap();
        self.index.apply(Slot::new(0), &batch.events);
        batch
    }

    /// The leading blocks of a prompt on the device, then on the host, then on disk.
    pub(crate) fn tiers(&self, tokens: &[u32], size: u32, namespace: Namespace) -> [u32; 3] {
        let mut overlaps = Overlaps::default();
        let hashes = hash_blocks(tokens, BlockSize::new(size).unwrap(), namespace);
        self.index.lookup(&hashes, &mut overlaps);
        [overlaps.device(), overlaps.host(), overlaps.disk()]
            .map(|blocks| blocks.first().copied().unwrap_or(0))
    }

    pub(crate) fn overlap(&self, tokens: &[u32], size: u32) -> u32 {
        self.tiers(tokens, size, Namespace::BASE)[0]
    }
}
