//! The default policy keeps conversations together without piling them on one worker.

use futures_util::future::join_all;
use tokio::task::JoinSet;
use warmlane_core::{EngineKind, PoolRole};
use warmlane_sim::{SimServer, Stall};

use crate::support::*;

/// Sends `requests` so that all are in flight at once, and gives each engine's count.
async fn burst(router: &Router, engines: &[SimServer], requests: Vec<Post>) -> Vec<u64> {
    let count = requests.len();
    engines.iter().for_each(|engine| engine.set_faults(|f| f.stall = Some(Stall::AfterTokens(1))));
    let clients: JoinSet<_> =
        requests.into_iter().map(|one| router.send(one.streamed(2))).collect();
    until_eq!(running_on(engines), count);
    engines.iter().for_each(|engine| engine.set_faults(|faults| faults.stall = None));
    assert!(clients.join_all().await.iter().all(|reply| reply.status == 200));
    requests_of(engines)
}

fn mostly_common(seed: u32) -> Post {
    completion(&[tokens(0, 0..1800), tokens(seed, 0..200)].concat())
}

#[tokio::test]
async fn a_shared_system_prompt_does_not_capture_the_fleet() {
    let engines = engines(8).await;
    let router = Router::over(&engines, &[]).await;
    router.send(mostly_common(99)).await.worker();
    let counts = burst(&router, &engines, (1..=64).map(mostly_common).collect()).await;
    assert!(counts.iter().all(|count| (1..16).contains(count)), "{counts:?}");
}

#[tokio::test]
async fn nor_does_it_when_conversations_come_one_at_a_time() {
    let engines = engines(8).await;
    let router = Router::over(&engines, &[]).await;
    for seed in 1..=128 {
        router.send(mostly_common(seed).streamed(2)).await.worker();
    }
    let counts = requests_of(&engines);
    assert!(counts.iter().all(|count| (1..32).contains(count)), "{counts:?}");
}

#[tokio::test]
async fn a_burst_of_cold_requests_spreads_evenly() {
    let engines = engines(4).await;
    let router = Router::over(&engines, &[]).await;
    let counts = burst(&router, &engines, (0..100).map(|seed| prompt(seed, 20)).collect()).await;
    assert!(counts.iter().all(|count| (20..=30).contains(count)), "{counts:?}");
}

#[tokio::test]
async fn no_decode_worker_starves() {
    let prefill = engine_as(EngineKind::Vllm, PoolRole::Prefill).await;
    let decoders = join_all((0..5).map(|_| engine_as(EngineKind::Vllm, PoolRole::Decode))).await;
    let router = Router::over(decoders.iter().chain([&prefill]), &[]).await;
    let counts = burst(&router, &decoders, (0..256).map(|seed| prompt(seed, 2)).collect()).await;
    assert!(counts.iter().all(|count| (39..=64).contains(count)), "{counts:?}");
}

#[tokio::test]
async fn follow_ups_return_though_all_chats_share_a_system_prompt() {
    for role in [PoolRole::Aggregated, PoolRole::Prefill] {
        let mut engines = join_all((0..4).map(|_| engine_as(EngineKind::Vllm, role))).await;
        if role == PoolRole::Prefill {
            engines.push(engine_as(EngineKind::Vllm, PoolRole::Decode).await);
        }
        let router = Router::over(&engines, &[]).await;
        let mut chats = vec![(vec![says("system", 0, 100)], None); 32];
        let mut returned = 0;
        for _turn in 0..5 {
            for (seed, (messages, home)) in (1..).zip(&mut chats) {
                messages.push(says("user", seed, 60));
                let before = requests_of(&engines[..4]);
                router.send(chat(messages).streamed(2)).await.worker();
                let worker =
                    requests_of(&engines[..4]).iter().zip(before).position(|(now, was)| *now > was);
                returned += usize::from(home.replace(worker) == Some(worker));
                messages.push(says("assistant", seed, 4));
            }
        }
        assert!(returned * 100 >= 95 * 32 * 4, "{role}: {returned} of 128");
    }
}
