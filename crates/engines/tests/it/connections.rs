//! Which failures count as never sent, on real sockets.

use http::HeaderMap;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use warmlane_core::Target;
use warmlane_engines::{Api, Call, Engines};
use warmlane_host::{Backend, Cause};

async fn worker() -> (TcpListener, Engines) {
    let (listener, engines) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Engines::default());
    engines.add("w".into(), listener.local_addr().unwrap().to_string().parse().unwrap());
    (listener, engines)
}

async fn send(engines: &Engines) -> Result<(), Cause> {
    let call = Call::new(Api::Completions, HeaderMap::new(), "{}".into()).unwrap();
    engines.trial(&call, &Target::new("w", 0)).await.map(drop).map_err(|failure| failure.cause())
}

async fn read_request(socket: &mut TcpStream) {
    while socket.read_u8().await.unwrap() != b'}' {}
}

async fn answer(socket: &mut TcpStream) {
    read_request(socket).await;
    socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}").await.unwrap();
}

/// Serves one request, and gives the connection that the router then keeps.
async fn first_exchange(listener: &TcpListener, engines: &Engines) -> TcpStream {
    let server = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        answer(&mut socket).await;
        socket
    };
    let (socket, sent) = tokio::join!(server, send(engines));
    assert_eq!(sent, Ok(()));
    socket
}

#[tokio::test]
async fn a_request_that_kills_its_engine_on_a_reused_connection_counts_as_sent() {
    let (listener, engines) = worker().await;
    let mut socket = first_exchange(&listener, &engines).await;
    let crash = async move {
        read_request(&mut socket).await;
        drop((listener, socket));
    };
    assert_eq!(tokio::join!(crash, send(&engines)).1, Err(Cause::Broken));
    assert_eq!(send(&engines).await, Err(Cause::Refused));
}

#[tokio::test]
async fn a_connection_that_the_engine_closed_while_idle_costs_the_request_nothing() {
    let (listener, engines) = worker().await;
    drop(first_exchange(&listener, &engines).await);
    first_exchange(&listener, &engines).await;
}

#[tokio::test]
async fn a_stream_outlives_its_engines_listener_while_it_flows_but_not_once_it_is_silent() {
    let (listener, engines) = worker().await;
    let endpoint = engines.get("w").unwrap();
    let request = tokio::spawn(async move { send(&engines).await });
    let (mut socket, _) = listener.accept().await.unwrap();
    drop(listener);
    read_request(&mut socket).await;
    socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n").await.unwrap();
    // The clock moves only here, so that it never runs ahead of a socket.
    let probe_after_five_seconds = async || {
        tokio::time::pause();
        tokio::time::advance(std::time::Duration::from_secs(5)).await;
        tokio::time::resume();
        assert_eq!(endpoint.check_health().await.unwrap_err().cause(), Cause::Refused);
        tokio::task::yield_now().await;
    };
    for _ in 0..20 {
        socket.write_all(b"data: {}\n\n").await.unwrap();
        probe_after_five_seconds().await;
    }
    assert!(!request.is_finished());
    for _ in 0..7 {
        probe_after_five_seconds().await;
    }
    assert!(request.is_finished());
    assert_eq!(request.await.unwrap(), Err(Cause::TimedOut));
}

#[tokio::test]
async fn keep_alives_are_held_for_eight_seconds_and_then_relayed() {
    let (listener, engines) = worker().await;
    let call = Call::new(Api::Chat, HeaderMap::new(), "{}".into()).unwrap();
    let request =
        tokio::spawn(async move { engines.send(&call, &Target::new("w", 0), None).await });
    let (mut socket, _) = listener.accept().await.unwrap();
    read_request(&mut socket).await;
    socket
        .write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n: wait\n\n")
        .await
        .unwrap();
    tokio::time::pause();
    let began = tokio::time::Instant::now();
    while !request.is_finished() {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    assert!(began.elapsed().as_secs() >= 8);
    let mut body = request.await.unwrap().unwrap().relay(()).into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), ": wait\n\n");
}

#[tokio::test]
async fn a_connection_is_reused_only_by_the_runtime_that_opened_it() {
    let (listener, engines) = worker().await;
    let mut ours = first_exchange(&listener, &engines).await;
    let shared = engines.clone();
    let elsewhere = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(send(&shared))
    });
    answer(&mut listener.accept().await.unwrap().0).await;
    assert_eq!(elsewhere.await.unwrap(), Ok(()));
    assert_eq!(tokio::join!(answer(&mut ours), send(&engines)).1, Ok(()));
}

#[tokio::test]
async fn a_probe_that_a_dying_engine_cuts_off_finds_its_port_closed() {
    for (is_reused, dies) in [(true, true), (false, true), (false, false)] {
        let (listener, engines) = worker().await;
        let reused = if is_reused { Some(first_exchange(&listener, &engines).await) } else { None };
        let cut_off = async move {
            let mut socket = match reused {
                Some(socket) => socket,
                None => listener.accept().await.unwrap().0,
            };
            socket.read_u8().await.unwrap();
            (!dies).then_some(listener)
        };
        let endpoint = engines.get("w").unwrap();
        let (_listener, health) = tokio::join!(cut_off, endpoint.check_health());
        let expected = if dies { Cause::Refused } else { Cause::Broken };
        assert_eq!(health.unwrap_err().cause(), expected, "{is_reused}");
    }
}
