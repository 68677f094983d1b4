use warmlane_router::Router;

use crate::support::*;

#[tokio::test]
async fn a_state_folder_brings_back_what_replay_cannot_unless_the_engine_has_restarted() {
    let mut engine = engine_with(|config| config.replay_batches = 1).await;
    let folder = tempfile::tempdir().unwrap();
    let worker_a = spec(&engine, "name=a");
    let builder = || Router::builder().workers([worker_a.clone()]).state_dir(folder.path());

    let router = started(builder()).await;
    until(|| engine.stats().subscribers == 1).await;
    for seed in 1..=3 {
        chat(&router, seed).await;
        until(|| worker(&router, "a").events.stored >= 10 * u64::from(seed)).await;
    }
    router.save().await;
    drop(router);

    let router = started(builder()).await;
    until(|| worker(&router, "a").indexed_blocks >= 30).await;
    drop(router);

    engine.restart().await.unwrap();
    let router = started(builder()).await;
    until(|| engine.stats().subscribers == 1).await;
    assert!(warm(&router, 4).await < 20, "{:?}", router.workers());
}
