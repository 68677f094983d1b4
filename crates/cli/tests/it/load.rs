//! The books follow every request, through the queue and to any ending.

use futures_util::future::join_all;
use serde_json::json;
use tokio::task::JoinSet;
use warmlane_sim::Stall;

use crate::support::*;

#[tokio::test]
async fn output_blocks_do_not_depend_on_how_the_engine_cuts_its_stream() {
    let engine = engine().await;
    for (flag, blocks) in
        [("--router-track-output-blocks", 4), ("--router-track-output-blocks=off", 1)]
    {
        let router = Router::over([&engine], &[flag]).await;
        for chunks in [vec![1], vec![1, 32, 15], vec![48]] {
            engine.set_faults(|faults| {
                (faults.chunk_tokens, faults.stall) = (chunks, Some(Stall::AfterTokens(48)));
            });
            let stream = router.open(completion(&tokens(1, 0..16)).streamed(49)).await;
            until_eq!(router.column("prefill_tokens").await, [0]);
            until_eq!(router.column("active_blocks").await, [blocks]);
            drop(stream);
            router.settles().await;
        }
    }
}

#[tokio::test]
async fn clients_that_leave_at_any_stage_leave_no_load_and_close_their_upstream() {
    let engines = engines(2).await;
    let router = Router::over(&engines, &["--max-concurrency=50"]).await;
    for stall in [Stall::BeforeHeaders, Stall::AfterHeaders, Stall::AfterTokens(2)] {
        engines.iter().for_each(|engine| engine.set_faults(|faults| faults.stall = Some(stall)));
        let clients: JoinSet<_> =
            (0..200).map(|seed| router.send(prompt(seed, 2).streamed(9))).collect();
        until_eq!(
            (running_on(&engines), router.metric("warmlane_queue_depth").await),
            (100, 100.0)
        );
        drop(clients);
        router.settles().await;
        until_eq!(running_on(&engines), 0);
    }
    until_eq!(router.metric("warmlane_requests_total{outcome=\"cancelled\"}").await, 600.0);
    assert_eq!(router.column("state").await, ["healthy"; 2]);
}

#[tokio::test]
async fn every_forwarded_route_counts_as_load() {
    let engines = engines(4).await;
    let router = Router::over(&engines, &["--policy=least-loaded"]).await;
    for path in ["/v1/responses", "/v1/messages", "/v1/embeddings"] {
        engines
            .iter()
            .for_each(|engine| engine.set_faults(|f| f.stall = Some(Stall::BeforeHeaders)));
        let request = |seed| {
            let message = says("user", seed, 40);
            let body = json!({"model": MODEL, "input": message["content"], "messages": [message], "max_tokens": 2});
            router.send(Post::json(path, body).with("stream", path != "/v1/embeddings"))
        };
        let clients: JoinSet<_> = (0..80).map(request).collect();
        until_eq!(running_on(&engines), 80);
        assert_eq!(router.column("active_requests").await, [20; 4], "{path}");
        assert!(engines.iter().all(|engine| engine.stats().running == 20), "{path}");

        engines.iter().for_each(|engine| engine.set_faults(|faults| faults.stall = None));
        assert!(clients.join_all().await.iter().all(|reply| reply.status == 200));
        router.settles().await;
    }
    until_eq!(router.metric("warmlane_requests_total{outcome=\"completed\"}").await, 240.0);
}

#[tokio::test]
async fn a_cap_is_never_passed_and_a_request_that_waited_logs_under_its_own_id() {
    let engine = engine().await;
    let router = Router::over([&engine], &["--max-concurrency=8"]).await;
    engine.set_faults(|faults| faults.stall = Some(Stall::AfterTokens(1)));
    let request = |seed| router.send(prompt(seed, 1).streamed(3).id(&format!("r{seed}")));
    let clients: JoinSet<_> = (0..108).map(request).collect();
    until_eq!((engine.stats().running, router.metric("warmlane_queue_depth").await), (8, 100.0));
    engine.set_faults(|faults| faults.stall = None);

    assert!(clients.join_all().await.iter().all(|reply| reply.status == 200));
    assert_eq!(engine.stats().peak_running, 8);
    until_eq!(router.rows("selected").len(), 108);
    let mut rows = router.rows("selected");
    assert!(rows.iter().filter(|row| row["queued_ms"].as_f64() > Some(0.0)).count() >= 100);
    rows.sort_by_key(|row| row["request_id"].to_string());
    rows.dedup_by_key(|row| row["request_id"].clone());
    assert_eq!(rows.iter().filter(|row| row["span"] == "request").count(), 108);
}

#[tokio::test]
async fn a_full_queue_answers_429_and_pinned_waiters_block_nobody() {
    let engines = engines(2).await;
    let router = Router::over(&engines, &["--max-concurrency=1", "--queue-depth=3"]).await;
    engines[0].set_faults(|faults| faults.stall = Some(Stall::AfterTokens(1)));
    let _running = router.open(prompt(0, 1).streamed(3).pin("a")).await;
    let impatient = router.send(prompt(9, 1).pin("a").header("x-warmlane-max-wait-ms", "1")).await;
    assert_eq!(impatient.error(), (429, "queue_wait".into()));

    let waiting: JoinSet<_> = (1..4).map(|seed| router.send(prompt(seed, 1).pin("a"))).collect();
    until_eq!(router.metric("warmlane_queue_depth").await, 3.0);
    let refused = router.send(prompt(4, 1).pin("a")).await;
    assert_eq!(
        (refused.error(), refused.header("retry-after")),
        ((429, "queue_depth".into()), "1")
    );
    assert_eq!(router.send(prompt(5, 1)).await.worker(), "b");

    drop(waiting);
    until_eq!(router.metric("warmlane_queue_depth").await, 0.0);
    assert_eq!(requests_of(&engines), [1, 1]);
}

#[tokio::test]
async fn higher_priorities_leave_the_queue_first_by_header_or_by_body() {
    let engine = engine().await;
    let router = Router::over([&engine], &["--max-concurrency=1"]).await;
    engine.set_faults(|faults| faults.stall = Some(Stall::AfterTokens(1)));
    let running = router.open(prompt(0, 1).streamed(3).id("first")).await;
    let mut waiting = Vec::new();
    for request in [
        prompt(1, 1).id("plain"),
        prompt(2, 1).id("body").with("nvext", json!({"agent_hints": {"priority": 5}})),
        prompt(3, 1).id("header").header("x-warmlane-priority", "9"),
    ] {
        waiting.push(tokio::spawn(router.send(request)));
        until_eq!(router.metric("warmlane_queue_depth").await, waiting.len() as f64);
    }
    engine.set_faults(|faults| faults.stall = None);
    running.finish().await;
    join_all(waiting).await;
    let order =
        Vec::from_iter(engine.received().into_iter().map(|r| r.headers["x-request-id"].clone()));
    assert_eq!(order, ["first", "header", "body", "plain"]);
}
