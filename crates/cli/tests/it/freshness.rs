//! The index heals.

use warmlane_core::EngineKind;

use crate::support::*;

#[tokio::test]
async fn a_restarted_engine_has_nothing_cached_and_its_new_events_count() {
    for replay_batches in [100, 0] {
        let mut engine = engine_with(|config| config.replay_batches = replay_batches).await;
        let router = Router::over([&engine], &[LINEAR]).await;
        until_eq!(engine.stats().subscribers > 0, true);
        router.send(prompt(1, 8)).await;
        until_eq!(router.overlaps(prompt(1, 8)).await, [8.0]);

        engine.restart().await.unwrap();
        // Straight to the engine, so that its new numbers overtake the old ones.
        for seed in 2..6 {
            prompt(seed, 8).send(engine.config().listen.to_string()).await;
        }
        let mut seed = 10;
        until_eq!(
            {
                seed += 1;
                let served = router.send(prompt(seed, 8)).await.status == 200;
                served && router.overlaps(prompt(seed, 8)).await == [8.0]
            },
            true
        );
        until_eq!(router.overlaps(prompt(1, 8)).await, [0.0]);
    }
}

#[tokio::test]
async fn a_cleared_cache_loses_its_credit_whether_or_not_the_engine_says_so() {
    let (vllm, sglang) = (EngineKind::Vllm, EngineKind::Sglang);
    for (kind, silently) in [(vllm, false), (vllm, true), (sglang, true)] {
        let engine = engine_with(|config| config.engine = kind).await;
        let router = Router::over([&engine], &[LINEAR]).await;
        for seed in [1, 2] {
            router.send(prompt(seed, 8)).await;
            until_eq!(router.overlaps(prompt(seed, 8)).await, [8.0]);
        }
        if silently {
            engine.clear_cache_silently();
        } else {
            Post::bare("POST", "/reset_prefix_cache")
                .send(engine.config().listen.to_string())
                .await;
        }
        assert_eq!(router.send(prompt(1, 8)).await.cached_tokens(), 0);
        until_eq!(router.overlaps(prompt(2, 8)).await, [0.0]);
        until_eq!(router.overlaps(prompt(1, 8)).await, [8.0]);
    }
}

#[tokio::test]
async fn a_lost_batch_is_replayed_or_else_the_worker_is_flagged() {
    for replay_batches in [100, 0] {
        // Room for one prompt, so the lost batch holds a removal and a store.
        let engine =
            engine_with(|c| (c.replay_batches, c.kv_tokens) = (replay_batches, 16 * 9)).await;
        let router = Router::over([&engine], &[LINEAR]).await;
        until_eq!(engine.stats().subscribers > 0, true);
        router.send(prompt(1, 8)).await;
        until_eq!(router.overlaps(prompt(1, 8)).await, [8.0]);
        engine.set_faults(|faults| faults.drop_batches = 1);
        router.send(prompt(2, 8)).await.worker();
        router.send(prompt(3, 4)).await.worker();

        if replay_batches == 0 {
            until_eq!(router.problems().await, ["index_incomplete"]);
            router.send(prompt(4, 4)).await.worker();
        } else {
            until_eq!(router.overlaps(prompt(3, 4)).await, [4.0]);
            assert_eq!(router.overlaps(prompt(1, 8)).await, [0.0]);
            assert_eq!(router.column("indexed_blocks").await, [8]);
            until_eq!(router.problems().await, [""; 0]);
        }
    }
}

#[tokio::test]
async fn a_new_router_learns_the_caches_by_replay() {
    let engines = engines(2).await;
    Router::over(&engines, &[]).await.send(prompt(1, 8).pin("b")).await.worker();
    let router = Router::over(&engines, &[LINEAR]).await;
    until_eq!(router.overlaps(prompt(1, 8)).await, [0.0, 8.0]);
}

#[tokio::test]
async fn without_replay_a_new_router_counts_orphans_and_affinity_recovers() {
    let no_replay = || engine_with(|config| config.replay_batches = 0);
    let engines = [no_replay().await, no_replay().await];
    Router::over(&engines, &[]).await.send(prompt(1, 8).pin("a")).await.worker();
    let router = Router::over(&engines, &[LINEAR]).await;
    let mut blocks = 8;
    until_eq!(
        {
            blocks += 1;
            router.send(prompt(1, blocks).pin("a")).await.worker();
            router.overlaps(prompt(1, blocks)).await == [f64::from(blocks), 0.0]
        },
        true
    );
    let orphans = "warmlane_kv_event_blocks_total{worker=\"a\",kind=\"orphaned\"}";
    until_eq!(router.metric(orphans).await > 0.0, true);
    until_eq!(router.problems().await, ["index_incomplete"]);
}

#[tokio::test]
async fn the_miss_of_a_request_that_passes_over_the_cache_is_not_held_against_the_index() {
    let engine = engine().await;
    let router = Router::over([&engine], &[LINEAR]).await;
    router.send(prompt(1, 8)).await;
    engine.clear_cache_silently();
    assert_eq!(router.send(prompt(1, 8).with("prompt_logprobs", 1)).await.cached_tokens(), 0);
    until_eq!(router.rows("finished").len(), 2);
    assert_eq!(
        router.metric("warmlane_reported_prompt_tokens_total").await,
        129.0,
        "only the first"
    );
}
