//! The rig's own instruments, which every figure depends on.

use std::process::Command;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use warmlane_rig::{Client, MIB, Process, Request, Timings, Usage};

const STREAM: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n\
    a\r\ndata: {}\n\n\r\ne\r\ndata: [DONE]\n\n\r\n0\r\n\r\n";

/// A client of a server that takes one connection, and writes each of `replies` a byte at a time.
async fn client_of(replies: &'static [&str]) -> Client {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await?;
        drop(listener);
        for reply in replies {
            assert!(stream.read(&mut [0; 1024]).await? > 0);
            for byte in reply.bytes() {
                stream.write_all(&[byte]).await?;
                tokio::task::yield_now().await;
            }
        }
        std::io::Result::Ok(())
    });
    client
}

#[tokio::test]
async fn one_connection_carries_a_stream_and_then_a_plain_reply() {
    let mut client = client_of(&[STREAM, "HTTP/1.1 429 No\r\ncontent-length: 2\r\n\r\n{}"]).await;
    let stream = client.send(&Request::chat("hi", 1)).await.unwrap();
    assert!(stream.is_complete_stream() && stream.first_token.is_some());
    assert_eq!((stream.chunks, stream.events().count()), (2, 1));

    let refusal = client.send(&Request::get("/")).await.unwrap();
    assert_eq!((refusal.status, refusal.text().as_str()), (429, "{}"));
    assert!(refusal.json().is_err());
}

#[tokio::test]
async fn a_stream_that_is_left_or_cut_off_is_not_complete() {
    let request = Request::get("/");
    let left = client_of(&[STREAM]).await.send_and_hang_up(&request, 1).await.unwrap();
    assert!(left.hung_up && !left.is_complete_stream());

    const CUT: &str = STREAM.split_at(STREAM.len() - 5).0;
    assert!(client_of(&[CUT]).await.send(&request).await.is_err());
}

#[tokio::test]
async fn a_process_that_ends_early_fails_with_its_log() {
    let mut process = Process::start(Command::new("sh").args(["-c", "echo no port >&2"])).unwrap();
    assert!(process.line_with("listening").await.unwrap_err().to_string().contains("no port"));
}

#[test]
#[cfg(target_os = "linux")]
fn peak_memory_outlasts_an_allocation() {
    drop(std::hint::black_box(vec![1_u8; 64 << 20]));
    let usage = Usage::of(std::process::id()).unwrap();
    assert!(usage.peak_rss >= 64 * MIB && usage.rss < 64 * MIB && usage.descriptors >= 3);
}

#[test]
fn quantiles_are_nearest_ranks() {
    let timings: Timings = (1..=100).rev().map(Duration::from_secs).collect();
    assert_eq!([0.0, 0.5, 0.99, 1.0].map(|at| timings.quantile(at).as_secs()), [1, 50, 99, 100]);
    assert_eq!(Timings::default().quantile(0.5), Duration::ZERO);
}
