//! Corrupt messages and wrong endpoints are named, and stop nothing.

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};
use warmlane_core::EngineKind;
use warmlane_kv_events::{DecodeError, MAX_PAYLOAD_BYTES, Notice, Source};

use crate::engine::{Engine, marked};
use crate::recorder::Follower;

fn source(address: std::net::SocketAddr) -> Source {
    Source::new(format!("tcp://{address}"), EngineKind::Vllm)
}

/// A port that is ours, but refuses connections until it listens.
fn closed_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket
}

async fn greet_as_publisher(stream: &mut (impl AsyncWrite + Unpin)) {
    let greeting = [&b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL"[..], &[0; 48]].concat();
    stream.write_all(&greeting).await.unwrap();
    stream.write_all(b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB").await.unwrap();
}

/// Sends a message whose payload claims `length` bytes.
async fn send(stream: &mut (impl AsyncWrite + Unpin), seq: u64, length: u64, payload: &[u8]) {
    let head = [&[1, 0, 1, 8][..], &seq.to_be_bytes(), &[2], &length.to_be_bytes()].concat();
    stream.write_all(&head).await.unwrap();
    stream.write_all(payload).await.unwrap();
}

async fn send_marked(stream: &mut (impl AsyncWrite + Unpin), seq: u64) {
    send(stream, seq, marked(seq).len() as u64, &marked(seq)).await;
}

#[tokio::test]
async fn corrupt_messages_are_noticed_and_the_stream_goes_on() {
    let mut engine = Engine::start().await;
    let follower = Follower::start(engine.source.clone());
    engine.subscribed(1).await;
    engine.publish([0]).await;
    engine.publish_payload(b"\x93\x01".to_vec()).await;
    engine.send(&[b"one frame"]).await;
    engine.send(&[b"kv", b"short", b""]).await;
    engine.send(&[b"kv", &[0xff; 8], b""]).await;
    engine.publish([2]).await;

    follower.has([0, 2]).await;
    let corrupt = |notice: &&Notice| matches!(notice, Notice::Corrupt(_));
    let heard = follower.until(|heard| heard.notices.iter().filter(corrupt).count() == 4).await;
    assert_eq!((heard.count(&Notice::Connected), heard.resets), (1, vec![]));
}

#[tokio::test]
async fn an_oversized_frame_is_passed_over_and_an_absurd_length_is_not_believed() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let follower = Follower::start(source(listener.local_addr().unwrap()));
    let (mut stream, _) = listener.accept().await.unwrap();
    greet_as_publisher(&mut stream).await;

    let length = MAX_PAYLOAD_BYTES + 10_000;
    send(&mut stream, 0, length as u64, &vec![0; length]).await;
    send_marked(&mut stream, 1).await;
    let oversized = Notice::Corrupt(DecodeError::Oversized { bytes: length as u64 + 8 });
    assert_eq!(follower.has([1]).await.notices[2..], [oversized]);

    send(&mut stream, 2, 1 << 60, b"and no more").await;
    stream.shutdown().await.unwrap();
    follower.failed("closed the connection").await;
}

#[tokio::test]
async fn a_dead_port_is_reported_and_joined_when_it_opens() {
    let port = closed_port();
    let follower = Follower::start(source(port.local_addr().unwrap()));
    follower.failed("refused").await;

    let (mut stream, _) = port.listen(1).unwrap().accept().await.unwrap();
    greet_as_publisher(&mut stream).await;
    send_marked(&mut stream, 0).await;
    assert_eq!(follower.has([0]).await.notices[1], Notice::Connected);
}

#[cfg(unix)]
#[tokio::test]
async fn an_ipc_endpoint_works() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("events");
    let listener = tokio::net::UnixListener::bind(&path).unwrap();
    let follower =
        Follower::start(Source::new(format!("ipc://{}", path.display()), EngineKind::Sglang));
    let (mut stream, _) = listener.accept().await.unwrap();
    greet_as_publisher(&mut stream).await;
    send_marked(&mut stream, 0).await;
    follower.has([0]).await;
}

#[tokio::test]
async fn a_wrong_event_endpoint_is_explained() {
    let at = |endpoint: &str| Follower::start(Source::new(endpoint, EngineKind::Vllm));
    at("tcp://*:5557").failed("name the engine's host").await;
    at("5557").failed("tcp://HOST:PORT").await;

    let engine = Engine::start().await;
    at(engine.source.replay.as_ref().unwrap()).failed("it is a ROUTER socket, not a PUB").await;

    let web = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let follower = Follower::start(source(web.local_addr().unwrap()));
    let (mut stream, _) = web.accept().await.unwrap();
    stream.read_exact(&mut [0; 64]).await.unwrap();
    stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
    drop(stream);
    follower.failed("does not answer as a ZeroMQ socket").await;
}

#[tokio::test]
async fn a_dead_replay_port_is_named_and_live_batches_still_arrive() {
    let (mut engine, port) = (Engine::start().await, closed_port());
    engine.source.replay = Some(source(port.local_addr().unwrap()).endpoint);
    engine.lose([0]);
    let follower = Follower::start(engine.source.clone());
    engine.subscribed(1).await;
    engine.publish([1]).await;
    follower.failed("refused").await;
    engine.lose([2]);
    engine.publish([3]).await;

    let heard = follower.has([1, 3]).await;
    assert_eq!(
        heard.notices[2..],
        [Notice::CaughtUp { complete: false }, Notice::Lost { batches: 1 }]
    );
}

#[tokio::test]
async fn another_engine_s_replay_socket_is_found_out() {
    for ahead in [10, 300] {
        let (mut engine, mut other) = (Engine::start().await, Engine::start().await);
        other.lose(100..100 + ahead);
        engine.source.replay = other.source.replay.clone();
        let follower = Follower::start(engine.source.clone());
        for connection in 1..=3 {
            engine.subscribed(connection).await;
            follower.has(100..100 + ahead).await;
            engine.publish([connection.into()]).await;
        }
        follower.failed("another engine's").await;
        engine.subscribed(4).await;
        engine.publish([4]).await;
        follower.has([4]).await;
    }
}
