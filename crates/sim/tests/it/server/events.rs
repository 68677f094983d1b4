//! The events, read by the router's own follower into the router's own index.

use std::sync::Arc;

use parking_lot::Mutex;
use warmlane_core::EngineKind::{Sglang, Vllm};
use warmlane_core::{BlockSize, Namespace, Slot, hash_blocks};
use warmlane_indexer::{CacheIndex, RunIndex};
use warmlane_kv_events::{Batch, Cursor, Notice, Reset, Sink, Source, follow};

use super::*;

const SLOT: Slot = Slot::new(0);

#[derive(Default)]
struct Mirror {
    index: Mutex<RunIndex>,
    notices: Mutex<Vec<Notice>>,
}

impl Sink for Mirror {
    fn batch(&self, batch: Batch, _: Cursor) {
        let applied = self.index.lock().apply(SLOT, &batch.events);
        assert_eq!((applied.orphans, applied.unknown), (0, 0));
    }

    fn reset(&self, _: Reset) {
        self.index.lock().drop_slot(SLOT);
    }

    fn notice(&self, notice: Notice) {
        self.notices.lock().push(notice);
    }
}

impl Mirror {
    async fn of(server: &SimServer, rank: u32) -> Arc<Self> {
        let mut source = Source::new(server.events_endpoint(rank).unwrap(), server.config().engine);
        source.replay = server.replay_endpoint(rank);
        let mirror = Arc::new(Self::default());
        let sink = Arc::clone(&mirror);
        tokio::spawn(async move { follow(source, &*sink).await });
        mirror.wait_for_notice(|notice| matches!(notice, Notice::CaughtUp { .. })).await;
        eventually("a subscriber", || server.stats().subscribers > 0).await;
        mirror
    }

    async fn wait_for_notice(&self, wanted: fn(&Notice) -> bool) {
        eventually("a notice", || self.notices.lock().iter().any(wanted)).await;
    }

    /// The indexed blocks of the 64 tokens from `first`.
    fn overlap(&self, first: u32, namespace: Namespace) -> u32 {
        let tokens: Vec<_> = (first..first + 64).collect();
        self.index.lock().overlap(SLOT, &hash_blocks(&tokens, BlockSize::DEFAULT, namespace))
    }

    async fn wait_for_prompt(&self, first: u32, namespace: Namespace) {
        eventually("the prompt is indexed", || self.overlap(first, namespace) == 4).await;
    }
}

async fn send(server: &SimServer, first: u32) -> u64 {
    post(server, COMPLETIONS, &completion(first, 64, json!({}))).await.cached_tokens()
}

#[tokio::test]
async fn every_layout_tells_of_stores_namespaces_and_evictions() {
    for (engine, arrays, eagle) in
        [(Vllm, false, false), (Vllm, true, false), (Sglang, false, true), (Sglang, true, false)]
    {
        let server = start(engine, |config| {
            config.array_events = arrays;
            config.eagle = eagle;
            config.kv_tokens = 7 * 16;
            config.topic = "kv".to_owned();
            config.loras = vec!["sql".to_owned()];
        })
        .await;
        send(&server, 100).await;
        let mirror = Mirror::of(&server, 0).await;
        assert_eq!(mirror.overlap(100, Namespace::BASE), 4, "{engine} replays");

        post(
            &server,
            COMPLETIONS,
            &completion(200, 64, json!({ "model": "sql", "cache_salt": "s" })),
        )
        .await;
        // SGLang's arrays predate the fields that name a namespace.
        let named =
            if (engine, arrays) == (Sglang, true) { None } else { Some(("sql", "s")) }.unzip();
        mirror.wait_for_prompt(200, Namespace::new(named.0, named.1)).await;
        assert_eq!(mirror.overlap(100, Namespace::BASE), 2, "the tail went first");
        assert_eq!(send(&server, 100).await, 32);
    }
}

#[tokio::test]
async fn a_dropped_batch_is_in_the_replay() {
    let server = start(Vllm, |_| {}).await;
    let mirror = Mirror::of(&server, 0).await;
    send(&server, 100).await;
    mirror.wait_for_prompt(100, Namespace::BASE).await;
    server.set_faults(|faults| faults.drop_batches = 1);
    send(&server, 200).await;
    send(&server, 300).await;
    mirror.wait_for_prompt(200, Namespace::BASE).await;
    mirror.wait_for_notice(|notice| matches!(notice, Notice::Repaired { .. })).await;
}

#[tokio::test]
async fn replay_keeps_only_the_latest_batches() {
    let server = start(Vllm, |config| config.replay_batches = 1).await;
    send(&server, 100).await;
    send(&server, 200).await;
    let mirror = Mirror::of(&server, 0).await;
    assert_eq!([100, 200].map(|first| mirror.overlap(first, Namespace::BASE)), [0, 4]);
}

#[tokio::test]
async fn a_reset_is_announced_and_a_silent_clear_is_not() {
    for (engine, reset) in [(Vllm, "/reset_prefix_cache"), (Sglang, "/flush_cache")] {
        let server = start(engine, |_| {}).await;
        let mirror = Mirror::of(&server, 0).await;
        send(&server, 100).await;
        server.clear_cache_silently();
        send(&server, 200).await;
        mirror.wait_for_prompt(200, Namespace::BASE).await;
        assert_eq!((mirror.overlap(100, Namespace::BASE), send(&server, 100).await), (4, 0));

        assert_eq!(post(&server, reset, &json!({})).await.status, 200);
        send(&server, 300).await;
        mirror.wait_for_prompt(300, Namespace::BASE).await;
        assert_eq!((mirror.overlap(200, Namespace::BASE), send(&server, 200).await), (0, 0));
    }
}

#[tokio::test]
async fn each_rank_has_its_own_cache_and_port_and_a_restart_is_seen() {
    let mut server = start(Sglang, |config| config.ranks = 3).await;
    let mirror = Mirror::of(&server, 2).await;
    let to_rank = async |server: &SimServer, rank, first| {
        let body = completion(first, 64, json!({}));
        let reply = open(server, COMPLETIONS, &[("X-Data-Parallel-Rank", rank)], &body).await;
        Reply::read(reply.unwrap()).await.cached_tokens()
    };
    to_rank(&server, "1", 100).await;
    server.set_faults(|faults| faults.silent_ranks = vec![2]);
    assert_eq!(to_rank(&server, "2", 100).await, 0);
    server.set_faults(|faults| faults.silent_ranks.clear());
    to_rank(&server, "2", 200).await;
    mirror.wait_for_prompt(200, Namespace::BASE).await;
    assert_eq!(mirror.overlap(100, Namespace::BASE), 0);

    server.restart().await.unwrap();
    to_rank(&server, "2", 300).await;
    mirror.wait_for_prompt(300, Namespace::BASE).await;
    assert_eq!(mirror.overlap(200, Namespace::BASE), 0);
}

#[tokio::test]
async fn the_blocks_of_an_image_match_no_plain_tokens_on_vllm() {
    let server = start(Vllm, |_| {}).await;
    let body = with(chat_with_image("one"), json!({ "return_token_ids": true }));
    let ids = post(&server, CHAT, &body).await.json()["prompt_token_ids"].clone();
    let ids: Vec<u32> = serde_json::from_value(ids).unwrap();
    let image_start = ids.windows(16).position(|run| run.iter().all(|id| *id == run[0])).unwrap();
    assert!(image_start >= 16);

    let mirror = Mirror::of(&server, 0).await;
    let hashes = hash_blocks(&ids, BlockSize::DEFAULT, Namespace::BASE);
    assert_eq!(mirror.index.lock().overlap(SLOT, &hashes) as usize, image_start / 16);
}
