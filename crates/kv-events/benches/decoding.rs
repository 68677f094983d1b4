//! How fast stores and removals decode, with hashing.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use serde_json::{Value, json};
use warmlane_core::EngineKind;
use warmlane_kv_events::Decoder;

const TOKENS: usize = 8192;

fn main() {
    let mut random = fastrand::Rng::with_seed(1);
    let tokens: Vec<u32> = (0..TOKENS).map(|_| random.u32(..150_000)).collect();
    let hashes: Vec<u64> = (0..TOKENS).map(|_| random.u64(..)).collect();
    let store = |size: usize| {
        vec![json!({"type": "BlockStored", "block_hashes": hashes[..TOKENS / size],
            "parent_block_hash": null, "token_ids": tokens, "block_size": size, "lora_id": null,
            "medium": "GPU", "group_idx": 0, "kv_cache_spec_kind": "full_attention"})]
    };
    let removal = |hash| json!({"type": "BlockRemoved", "block_hashes": [hash], "medium": "GPU", "group_idx": 0});
    let cases: [(&str, Vec<Value>); 3] = [
        ("store, blocks of 16", store(16)),
        ("store, blocks of 1", store(1)),
        ("removals, blocks of 16", hashes[..TOKENS / 16].iter().map(removal).collect()),
    ];

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("decode 8192 tokens");
    group.throughput(Throughput::Elements(TOKENS as u64));
    for (name, events) in cases {
        let payload = rmp_serde::to_vec(&json!([0.5, events, 0])).expect("JSON fits msgpack");
        let mut decoder = Decoder::new(EngineKind::Vllm);
        group.bench_function(name, |bench| {
            bench.iter(|| decoder.decode(black_box(&payload)).expect("a valid batch"));
        });
    }
    group.finish();
    criterion.final_summary();
}
