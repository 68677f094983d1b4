//! Conversations stay together, and bursts do not pile up on one worker.
//!
//! The default policy learns speeds from the clock, so how it spreads traffic is tested on virtual
//! time, in the scheduler's crate. Here it decides only where nothing has been timed yet.

use futures_util::future::join_all;
use tokio::task::JoinSet;
use warmlane_core::{EngineKind, PoolRole};
use warmlane_sim::{SimServer, Stall};

use crate::support::*;

/// Sends `count` new prompts so that all are in flight at once, and gives each engine's share.
async fn burst(router: &Router, engines: &[SimServer], count: u32) -> Vec<u64> {
    for engine in engines {
        engine.set_faults(|faults| faults.stall = Some(Stall::BeforeHeaders));
    }
    let clients: JoinSet<_> =
        (0..count).map(|seed| router.send(prompt(seed, 2).streamed(2))).collect();
    until_eq!(running_on(engines), count as usize);
    for engine in engines {
        engine.set_faults(|faults| faults.stall = None);
    }
    assert!(clients.join_all().await.iter().all(|reply| reply.status == 200));
    requests_of(engines)
}

#[tokio::test]
async fn a_burst_of_cold_requests_spreads_evenly() {
    let engines = engines(4).await;
    let router = Router::over(&engines, &[LINEAR]).await;
    assert_eq!(burst(&router, &engines, 100).await, [25; 4]);
}

#[tokio::test]
async fn no_decode_worker_starves() {
    let prefill = engine_as(EngineKind::Vllm, PoolRole::Prefill).await;
    let decoders = join_all((0..5).map(|_| engine_as(EngineKind::Vllm, PoolRole::Decode))).await;
    let router = Router::over(decoders.iter().chain([&prefill]), &[LINEAR]).await;
    assert_eq!(burst(&router, &decoders, 250).await, [50; 5]);
}

#[tokio::test]
async fn follow_ups_return_though_all_chats_share_a_system_prompt() {
    let engines = engines(4).await;
    let opening = |seed| vec![says("system", 0, 100), says("user", seed, 60)];
    let follow_up = |seed| chat(&[opening(seed), vec![says("user", 0, 20)]].concat());
    // The chats begin straight on the engines, so that the router times no prefill.
    for (seed, engine) in (1..).zip(&engines) {
        chat(&opening(seed)).send(engine.config().listen.to_string()).await;
    }
    let router = Router::over(&engines, &[]).await;
    until_eq!(router.column("indexed_blocks").await.iter().all(|blocks| blocks != 0), true);
    for (seed, home) in (1..).zip(["a", "b", "c", "d"]) {
        assert_eq!(router.decide(follow_up(seed)).await["winner"]["worker"], home);
    }
    assert_eq!(router.send(follow_up(3)).await.worker(), "c");
}

#[tokio::test]
async fn follow_ups_return_to_their_prefill_worker() {
    let prefills = join_all((0..4).map(|_| engine_as(EngineKind::Vllm, PoolRole::Prefill))).await;
    let decode = engine_as(EngineKind::Vllm, PoolRole::Decode).await;
    let router = Router::over(prefills.iter().chain([&decode]), &[LINEAR]).await;
    let indexed = async || -> u64 {
        router.column("indexed_blocks").await[..4].iter().filter_map(|n| n.as_u64()).sum()
    };
    for seed in 0..8 {
        router.send(prompt(seed, 8)).await.worker();
    }
    until_eq!(indexed().await, 8 * 8);
    for seed in 0..8 {
        router.settles().await;
        assert_eq!(router.send(prompt(seed, 12)).await.cached_tokens(), 8 * 16);
    }
}
