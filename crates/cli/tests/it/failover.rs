//! Workers fail; clients should notice as little as can be, and never be misled.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use warmlane_sim::Stall;

use crate::support::*;

const ROUND_ROBIN: &str = "--policy=round-robin";

#[tokio::test]
async fn a_failure_before_the_first_event_moves_to_another_worker() {
    for in_stream in [false, true] {
        let engines = engines(2).await;
        let router = Router::over(&engines, &[ROUND_ROBIN]).await;
        engines[0].set_faults(|f| {
            (f.reject, f.reject_in_stream) = (Some((500, Duration::ZERO)), in_stream)
        });
        for seed in 0..2 {
            let reply = router.send(prompt(seed, 1).streamed(2).id("moved")).await;
            assert_eq!((reply.worker(), reply.events().len()), ("b", 2));
        }
        let failed = requests_of(&engines)[0] as usize;
        let decisions = router.get("/admin/decisions/moved").await["decisions"].clone();
        assert!(failed >= 1);
        assert_eq!(decisions.as_array().unwrap().len(), 2 + failed, "one for each attempt");
        assert_eq!(router.metric("warmlane_retries_total").await, failed as f64);
        router.settles().await;
    }
}

#[tokio::test]
async fn requests_that_a_killed_worker_had_not_begun_to_answer_succeed_elsewhere() {
    let mut engines = engines(2).await;
    let router = Router::over(&engines, &[ROUND_ROBIN]).await;
    engines[0].set_faults(|faults| faults.stall = Some(Stall::BeforeHeaders));
    let clients: JoinSet<_> = (0..20).map(|seed| router.send(prompt(seed, 1))).collect();
    until_eq!(requests_of(&engines), [10, 10]);
    engines[0].kill().await;
    assert!(clients.join_all().await.iter().all(|reply| reply.worker() == "b"));
    until_eq!(router.column("state").await, ["down", "healthy"]);
    until_eq!(router.problems().await, ["unreachable"]);
    assert_eq!(
        router.send(prompt(1, 1).pin("a")).await.error(),
        (503, "worker_unavailable".into())
    );

    engines[1].kill().await;
    assert_eq!(router.send(prompt(1, 1)).await.error().0 / 100, 5);
    until_eq!(router.send(Post::bare("GET", "/ready")).await.status, 503);
    assert_eq!(router.send(Post::bare("GET", "/health")).await.status, 200);

    engines[0].set_faults(|faults| faults.stall = None);
    engines[0].restart().await.unwrap();
    until_eq!(router.column("state").await, ["healthy", "down"]);
    assert_eq!(router.send(prompt(1, 1)).await.worker(), "a");
    router.settles().await;
}

#[tokio::test]
async fn retries_are_bounded_and_the_engines_status_comes_through() {
    let engines = engines(5).await;
    let router = Router::over(&engines, &[]).await;
    engines.iter().for_each(|engine| engine.set_faults(|f| f.reject = Some((503, Duration::ZERO))));
    assert_eq!(router.send(prompt(1, 1)).await.error(), (503, "worker_failed".into()));
    assert_eq!(requests_of(&engines).iter().filter(|&&count| count == 1).count(), 3);
    router.settles().await;
}

#[tokio::test]
async fn a_worker_that_fails_every_request_is_taken_out_though_its_probes_pass() {
    let engines = engines(2).await;
    let router = Router::over(&engines, &[ROUND_ROBIN]).await;
    engines[0].set_faults(|faults| faults.reject = Some((500, Duration::ZERO)));
    for seed in 0..8 {
        assert_eq!(router.send(prompt(seed, 1)).await.worker(), "b");
    }
    until_eq!(router.rows("worker is down").is_empty(), false);
    assert_eq!(router.rows("worker is down")[0]["worker"], "a");
}

#[tokio::test]
async fn a_clients_mistake_passes_through_and_counts_against_nobody() {
    let engines = engines(2).await;
    let router = Router::over(&engines, &[]).await;
    for round in 0..100 {
        for engine in &engines {
            engine.set_faults(|faults| {
                faults.reject = Some((400, Duration::ZERO));
                faults.reject_in_stream = round % 3 == 2;
            });
        }
        let reply = router.send(prompt(1, 1).with("stream", round % 3 > 0)).await;
        assert_eq!((reply.status, &reply.json()["error"]["code"]), (400, &400.into()));
    }
    engines.iter().for_each(|engine| engine.set_faults(|faults| faults.reject = None));
    router.send(prompt(1, 1)).await.worker();
    assert_eq!(requests_of(&engines).iter().sum::<u64>(), 101);
    until_eq!(router.rows("finished").len(), 101);
    assert_eq!(router.rows("worker is down").len(), 0);
}

#[tokio::test]
async fn a_stream_that_breaks_ends_with_an_error_event_and_repeats_nothing() {
    let engines = engines(2).await;
    let router = Router::over(&engines, &[]).await;
    for mid_frame in [false, true] {
        engines
            .iter()
            .for_each(|e| e.set_faults(|f| (f.die_after, f.die_mid_frame) = (Some(5), mid_frame)));
        let mut events = router.send(prompt(1, 1).streamed(20)).await.events();
        assert_eq!(events.pop().unwrap()["error"]["code"], "worker_failed");
        assert_eq!(events.len(), 5);
    }
    assert_eq!(requests_of(&engines).iter().sum::<u64>(), 2);
    until_eq!(router.metric("warmlane_requests_total{outcome=\"failed\"}").await, 2.0);
    router.settles().await;
}

#[tokio::test]
async fn a_silent_worker_is_given_up_after_the_worker_timeout() {
    let engine = engine().await;
    let router = Router::over([&engine], &["--worker-timeout=200ms"]).await;
    engine.set_faults(|faults| faults.stall = Some(Stall::AfterHeaders));
    assert_eq!(router.send(prompt(1, 1).streamed(3)).await.error(), (502, "worker_failed".into()));
    until_eq!(engine.stats().running, 0);
}

/// Relays one connection to `engine`, but closes it when a completion comes as any request but its
/// first. An engine does that when its idle timer fires just as the request is on its way.
async fn relay_until_reused(mut router: TcpStream, engine: SocketAddr, closed: Arc<AtomicUsize>) {
    let mut engine = TcpStream::connect(engine).await.unwrap();
    let (mut from_router, mut to_router) = router.split();
    let (mut from_engine, mut to_engine) = engine.split();
    let requests = async {
        let mut buffer = [0; 4096];
        let mut is_reused = false;
        while let Ok(length @ 1..) = from_router.read(&mut buffer).await {
            if is_reused && buffer[..length].starts_with(b"POST /v1/completions") {
                closed.fetch_add(1, Ordering::Relaxed);
                break;
            }
            is_reused = true;
            let _ = to_engine.write_all(&buffer[..length]).await;
        }
    };
    tokio::select! {
        () = requests => {}
        _ = tokio::io::copy(&mut from_engine, &mut to_router) => {}
    }
}

#[tokio::test]
async fn an_engine_that_closes_idle_connections_causes_no_error() {
    let engine = engine().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let worker = format!("--worker={}", listener.local_addr().unwrap());
    let closed = Arc::new(AtomicUsize::new(0));
    let (address, counter) = (engine.config().listen, closed.clone());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(relay_until_reused(socket, address, counter.clone()));
        }
    });

    let router = Router::ready(&[&worker, "--retries=0"]).await;
    let mut sent = 0;
    until_eq!(
        {
            router.send(prompt(1, 1)).await.worker();
            sent += 1;
            closed.load(Ordering::Relaxed) >= 5
        },
        true
    );
    assert_eq!(engine.stats().requests, sent);
}

#[tokio::test]
async fn a_request_that_fails_everywhere_counts_against_nobody() {
    let engines = engines(4).await;
    let router = Router::over(&engines, &[]).await;
    for (status, attempts) in [(501, 1), (500, 3)] {
        engines.iter().for_each(|e| e.set_faults(|f| f.reject = Some((status, Duration::ZERO))));
        let before: u64 = requests_of(&engines).iter().sum();
        for seed in 0..20 {
            assert_eq!(router.send(prompt(seed, 1)).await.status, status);
        }
        assert_eq!(requests_of(&engines).iter().sum::<u64>() - before, 20 * attempts);
        assert_eq!(router.column("state").await, ["healthy"; 4]);
    }
}
