//! What one client can take of the router is bounded.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use warmlane_sim::Stall;

use crate::support::*;

/// Writes `bytes` and reads until the router closes the connection.
async fn until_closed(router: &Router, bytes: &str) -> String {
    let mut socket = TcpStream::connect(&router.public).await.unwrap();
    socket.write_all(bytes.as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    let _ = timeout(DEADLINE, socket.read_to_end(&mut reply)).await.unwrap();
    String::from_utf8(reply).unwrap()
}

const HEAD: &str = "POST /v1/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\n";

#[tokio::test]
async fn an_oversized_body_is_refused_unread_or_as_soon_as_it_passes_the_bound() {
    let engine = engine().await;
    let router = Router::over([&engine], &["--max-body-size=1kB"]).await;
    let declared = format!("{HEAD}content-length: 99999999999\r\nexpect: 100-continue\r\n\r\n");
    let chunked =
        format!("{HEAD}transfer-encoding: chunked\r\n\r\n800\r\n{}\r\n0\r\n\r\n", " ".repeat(2048));
    for request in [declared, chunked] {
        assert!(until_closed(&router, &request).await.starts_with("HTTP/1.1 413"));
    }
}

#[tokio::test]
async fn large_bodies_share_a_budget_and_leave_room_for_small_ones() {
    let engine = engine().await;
    let router =
        Router::over([&engine], &["--max-body-size=1MiB", "--max-bytes-in-flight=2MiB"]).await;
    engine.set_faults(|faults| faults.stall = Some(Stall::BeforeHeaders));
    let large = || router.send(prompt(1, 1).with("padding", " ".repeat(1_000_000)));
    let (first, small) = (tokio::spawn(large()), tokio::spawn(router.send(prompt(2, 1))));
    until_eq!(engine.stats().running, 2);
    assert_eq!(large().await.error(), (429, "bytes_in_flight".into()));

    engine.set_faults(|faults| faults.stall = None);
    assert_eq!([first.await.unwrap().status, small.await.unwrap().status], [200; 2]);
    router.settles().await;
    large().await.worker();
}

#[tokio::test]
async fn a_client_that_stalls_in_its_head_or_body_is_let_go() {
    let flags = ["--header-timeout=200ms", "--client-timeout=200ms"];
    let router = Router::start(Router::command(&flags)).await;
    assert!(!until_closed(&router, HEAD).await.starts_with("HTTP/1.1 200"));
    let reply = until_closed(&router, &format!("{HEAD}content-length: 10\r\n\r\n{{")).await;
    assert!(reply.is_empty() || reply.starts_with("HTTP/1.1 408"), "{reply}");
}

#[tokio::test]
async fn a_connection_past_the_bound_is_told_so() {
    let router = Router::start(Router::command(&["--max-connections=2"])).await;
    let held = [TcpStream::connect(&router.public).await, TcpStream::connect(&router.public).await];
    let reply = until_closed(&router, "GET /health HTTP/1.1\r\nhost: x\r\n\r\n").await;
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("too_many_connections"), "{reply}");
    drop(held);
    let alive = "GET /health HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n";
    until_eq!(until_closed(&router, alive).await.starts_with("HTTP/1.1 200"), true);
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_up_only_its_own_stream_and_not_for_ever() {
    let engine = engine().await;
    let router = Router::over([&engine], &["--client-timeout=2s"]).await;
    // Some 25 MB: more than the sockets on the way can hold.
    let unread = router.open(prompt(1, 1).streamed(100_000)).await;
    assert_eq!(unread.reply.status, 200);
    assert_eq!(router.send(prompt(2, 1).streamed(50)).await.events().len(), 50);
    until_eq!(router.metric("warmlane_requests_total{outcome=\"cancelled\"}").await, 1.0);
    router.settles().await;
    until_eq!(engine.stats().running, 0);
}

#[tokio::test]
async fn an_upload_that_stalls_holds_little_of_the_budget() {
    let engine = engine().await;
    let router =
        Router::over([&engine], &["--max-body-size=1kB", "--max-bytes-in-flight=1kB"]).await;
    let mut stalled = TcpStream::connect(&router.public).await.unwrap();
    stalled.write_all(format!("{HEAD}content-length: 1000\r\n\r\n{{").as_bytes()).await.unwrap();
    until_eq!(router.metric("warmlane_body_bytes").await, 16.0);
    router.send(prompt(1, 1)).await.worker();
}
