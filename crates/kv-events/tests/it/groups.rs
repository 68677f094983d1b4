//! Hybrid models: several cache groups that announce the same hashes.

use serde_json::{Value, json};
use warmlane_core::{BlockSize, CacheEvent, EngineKind, Namespace};

use crate::fixtures::{Worker, pack, removal, store};

const PROMPT: [u32; 8] = [1, 2, 3, 4, 5, 6, 7, 8];

fn group(index: u32, kind: &str) -> Value {
    json!({"group_idx": index, "kv_cache_spec_kind": kind})
}

fn evict(hashes: &[u64], index: u32) -> Value {
    removal(hashes, json!({"group_idx": index}))
}

#[test]
fn only_one_dense_group_counts_and_it_need_not_be_the_first() {
    let mut worker = Worker::new(EngineKind::Vllm);
    let batch = worker.hear(&pack(&[
        store(&[11, 1, 12, 2], &PROMPT, 2, group(0, "sliding_window")),
        store(&[2], &PROMPT, 4, group(1, "mamba")),
        store(&[1, 2], &PROMPT, 4, group(2, "full_attention")),
        store(&[1, 2], &PROMPT, 4, group(3, "full_attention")),
        store(&[1], &[], 0, json!({"group_idx": 0, "medium": "CPU"})),
    ]));
    assert_eq!((batch.events.len(), batch.block_size), (1, BlockSize::new(4)));

    worker.hear(&pack(&[evict(&[1, 2], 0), evict(&[2], 1), evict(&[2], 3)]));
    assert_eq!(worker.overlap(&PROMPT, 4), 2);
    worker.hear(&pack(&[evict(&[2], 2)]));
    assert_eq!(worker.overlap(&PROMPT, 4), 1);
}

#[test]
fn a_sliding_window_is_indexed_until_a_dense_group_appears() {
    let mut worker = Worker::new(EngineKind::Vllm);
    worker.hear(&pack(&[store(&[1, 2], &PROMPT[..4], 2, group(0, "sliding_window"))]));
    assert_eq!(worker.overlap(&PROMPT, 2), 2);

    // It does not say which hashes it skipped, so nothing of this can be placed.
    let skipping = worker.hear(&pack(&[store(&[9], &[7, 7, 8, 8], 2, group(0, "sliding_window"))]));
    assert_eq!(skipping.events, []);

    worker.hear(&pack(&[store(&[2, 4], &PROMPT, 4, group(1, "mla_attention"))]));
    assert_eq!((worker.overlap(&PROMPT, 2), worker.overlap(&PROMPT, 4)), (0, 2));
}

#[test]
fn after_a_resume_removals_count_unless_their_batch_shows_them_sparse() {
    let resumed = |events: &[Value]| Worker::new(EngineKind::Vllm).hear(&pack(events)).events;
    assert!(matches!(resumed(&[evict(&[1], 0)])[..], [CacheEvent::Removed { .. }]));
    assert_eq!(resumed(&[evict(&[1], 1), store(&[], &PROMPT, 4, group(1, "mamba"))]), []);
}

#[test]
fn a_partly_filled_block_is_neither_indexed_nor_taken_for_the_block_size() {
    let dense = || group(0, "full_attention");
    let mut worker = Worker::new(EngineKind::Vllm);
    let short = [store(&[7], &[9, 9], 2, dense()), store(&[7], &[9, 9], 2, group(1, "mamba"))];
    assert_eq!(worker.hear(&pack(&short)).block_size, None);

    let mut tail = store(&[3], &[9, 10], 2, dense());
    tail["parent_block_hash"] = json!(2);
    let batch = worker.hear(&pack(&[store(&[1, 2], &PROMPT, 4, dense()), tail.clone()]));
    assert_eq!((batch.events.len(), batch.block_size), (1, BlockSize::new(4)));
    let batch = worker.hear(&pack(&[tail]));
    assert_eq!((batch.events.len(), batch.block_size), (0, None));

    let mut worker = Worker::new(EngineKind::Sglang);
    let batch = worker.hear(&pack(&[store(&[1, 2], &PROMPT[..6], 4, json!({}))]));
    assert!(matches!(&batch.events[..], [CacheEvent::Stored { blocks, .. }] if blocks.len() == 1));
}

#[test]
fn an_offload_in_larger_chunks_does_not_change_the_block_size() {
    let mut worker = Worker::new(EngineKind::Vllm);
    let offload = store(&[2], &PROMPT, 8, json!({"medium": "CPU"}));
    let batch = worker.hear(&pack(&[offload, store(&[1, 2], &PROMPT, 4, json!({}))]));
    assert_eq!(batch.block_size, BlockSize::new(4));
    assert_eq!(worker.tiers(&PROMPT, 4, Namespace::BASE), [2, 0, 0]);
}
