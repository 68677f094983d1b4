//! Accepts connections up to a bound, and lets them finish when asked to stop.

mod cores;
mod write_timeout;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use http::StatusCode;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use warmlane_core::RequestId;
use warmlane_observe::{Observer, Subject};

pub use self::cores::Cores;
use self::write_timeout::WriteTimeout;
use crate::Limits;
use crate::error::{ApiError, Shape};

/// The largest request head, and about the most that is buffered for a slow reader.
const BUFFER_BYTES: usize = 64 * 1024;
/// The most connections over the bound that are being sent a 503 at once. Any more are just closed.
const MAX_REFUSALS: usize = 256;
const REFUSAL_TIME: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

/// Serves `routes` over HTTP/1.1 until `stop` completes. Then it closes the port, and returns when
/// the last request in progress has been answered. `observer` hears of refused connections.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    limits: Limits,
    observer: Arc<dyn Observer>,
    stop: impl Future<Output = ()>,
) {
    serve_port(None, listener, routes, limits, observer, stop).await;
}

impl Cores {
    /// Like [`serve`], but each connection is served by one of these threads, which takes less CPU
    /// time. The caller's runtime only accepts them.
    pub async fn serve(
        self,
        listener: TcpListener,
        routes: Router,
        limits: Limits,
        observer: Arc<dyn Observer>,
        stop: impl Future<Output = ()>,
    ) {
        serve_port(Some(&self), listener, routes, limits, observer, stop).await;
    }
}

async fn serve_port(
    cores: Option<&Cores>,
    listener: TcpListener,
    routes: Router,
    limits: Limits,
    observer: Arc<dyn Observer>,
    stop: impl Future<Output = ()>,
) {
    let connections = Arc::new(Semaphore::new(limits.max_connections.min(Semaphore::MAX_PERMITS)));
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    let stopping = watch::Sender::new(());
    let mut stop = pin!(stop);
    loop {
        let stream = tokio::select! {
            () = &mut stop => break,
            stream = accept(&listener) => stream,
        };
        if let Ok(permit) = connections.clone().try_acquire_owned() {
            let (routes, stopping) = (routes.clone(), stopping.subscribe());
            let serve = move |stream| async move {
                serve_connection(stream, routes, limits, stopping).await;
                drop(permit);
            };
            match cores {
                Some(cores) => cores.adopt(stream, serve),
                None => drop(tokio::spawn(serve(stream))),
            }
            continue;
        }
        let message = format!("the router already has {} connections", limits.max_connections);
        let error =
            ApiError::rejection(StatusCode::SERVICE_UNAVAILABLE, "too_many_connections", message);
        error.report(&*observer, &Subject::new(RequestId::anonymous()));
        if let Ok(permit) = refusals.clone().try_acquire_owned() {
            tokio::spawn(async move {
                let _ = timeout(REFUSAL_TIME, refuse(stream, &error)).await;
                drop(permit);
            });
        }
    }
    drop(listener);
    stopping.send_replace(());
    stopping.closed().await;
}

/// The next connection. An error, as when descriptors run out, is logged and waited out.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Serves one connection. If the client leaves, this returns and drops its request, at any stage.
async fn serve_connection(
    stream: TcpStream,
    routes: Router,
    limits: Limits,
    mut stopping: watch::Receiver<()>,
) {
    let _ = stream.set_nodelay(true);
    let socket = TokioIo::new(WriteTimeout::new(stream, limits.client_timeout));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits.header_timeout)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(socket, TowerToHyperService::new(routes))
    );
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

async fn refuse(mut stream: TcpStream, error: &ApiError) -> std::io::Result<()> {
    let body = error.body(Shape::OpenAi).to_string();
    let reply = format!(
        "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\n\
         connection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(reply.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with the request unread would reset the connection and lose the reply.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}
