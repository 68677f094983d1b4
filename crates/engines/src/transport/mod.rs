//! Pooled HTTP/1.1 connections to one host.
//!
//! A connection has no task of its own: whoever reads a reply drives it. So a streamed chunk goes
//! from one socket to the other without crossing tasks, a slow reader slows just its own upstream,
//! and dropping a reply closes its socket at once, which is how engines learn to stop.

mod connection;
mod dial;
mod muffler;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::{HOST, HeaderMap, HeaderValue};
use http::response::Parts;
use http::{Method, Request, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::connection::Connection;

/// Engines close idle connections after 5 s; ours must go first.
const MAX_IDLE_TIME: Duration = Duration::from_secs(4);
const MAX_IDLE_CONNECTIONS: usize = 256;
/// How long an exchange must have been silent for [`Origin::sever`] to fail it.
pub(crate) const HUNG_AFTER: Duration = Duration::from_secs(20);
/// A reused connection that fails this soon was closed by its peer while idle.
const STALE_WITHIN: Duration = Duration::from_secs(1);

/// Why an exchange with a server failed. It never names the server's address.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransportError {
    /// No connection could be made.
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    /// The router itself lacks the descriptors or ports for another connection.
    #[error("the router cannot open another connection: {0}")]
    Exhausted(io::Error),
    /// The connection ended before the reply did.
    #[error("the connection broke: {0}")]
    Broken(String),
    /// Nothing came for this long.
    #[error("nothing came for {0:?}")]
    TimedOut(Duration),
    /// The router gave the server up.
    #[error("the worker stopped answering health probes")]
    Severed,
    /// A reply had more than this many bytes.
    #[error("the reply is larger than {0} bytes")]
    TooLarge(usize),
}

impl TransportError {
    /// Whether the server's machine answered that nothing listens there.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused)
    }
}

/// One host and port, with its idle connections.
pub(crate) struct Origin {
    tls: bool,
    host: String,
    port: u16,
    authority: Option<HeaderValue>,
    /// Oldest first.
    idle: Mutex<Vec<Connection>>,
    severed: Arc<Notify>,
}

/// A request that can be sent more than once.
pub(crate) struct Outgoing<'a> {
    pub(crate) method: Method,
    pub(crate) path: Uri,
    pub(crate) headers: &'a (dyn Fn() -> HeaderMap + Sync),
    pub(crate) body: Bytes,
    /// The longest silence before the reply's head, or within its body.
    pub(crate) patience: Duration,
}

impl Origin {
    pub(crate) fn new(tls: bool, host: &str, port: u16) -> Arc<Self> {
        let name = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        let usual_port = if tls { 443 } else { 80 };
        let authority = if port == usual_port { name } else { format!("{name}:{port}") };
        Arc::new(Self {
            tls,
            host: host.to_owned(),
            port,
            authority: authority.parse().ok(),
            idle: Mutex::default(),
            severed: Arc::default(),
        })
    }

    pub(crate) async fn send(
        self: &Arc<Self>,
        outgoing: Outgoing<'_>,
    ) -> Result<(Parts, Exchange), TransportError> {
        if let Some(connection) = self.take_idle() {
            let began = Instant::now();
            match self.send_on(connection, &outgoing).await {
                Err(TransportError::Broken(_)) if began.elapsed() < STALE_WITHIN => {}
                result => return result,
            }
        }
        // Boxed, or every request's future would carry the state of a TLS handshake.
        let socket = Box::pin(dial::connect(self.tls, &self.host, self.port)).await?;
        let connection = Box::pin(Connection::over(socket, &self.severed)).await?;
        self.send_on(connection, &outgoing).await
    }

    async fn send_on(
        self: &Arc<Self>,
        mut connection: Connection,
        outgoing: &Outgoing<'_>,
    ) -> Result<(Parts, Exchange), TransportError> {
        let mut request = Request::new(Full::new(outgoing.body.clone()));
        *request.method_mut() = outgoing.method.clone();
        *request.uri_mut() = outgoing.path.clone();
        *request.headers_mut() = (outgoing.headers)();
        request.headers_mut().extend(self.authority.clone().map(|value| (HOST, value)));
        let (head, body) = connection.request(request, outgoing.patience).await?.into_parts();
        Ok((head, Exchange { connection: Some(connection), body, origin: self.clone() }))
    }

    /// Closes the connections that have been idle for too long.
    pub(crate) fn sweep(&self) {
        let mut idle = self.idle.lock();
        let expired = idle.partition_point(|one| one.quiet_for() >= MAX_IDLE_TIME);
        idle.drain(..expired);
    }

    /// Fails every exchange that has been silent for [`HUNG_AFTER`], and closes the idle connections.
    pub(crate) fn sever(&self) {
        self.idle.lock().clear();
        self.severed.notify_waiters();
    }

    fn take_idle(&self) -> Option<Connection> {
        self.idle.lock().pop().filter(|newest| newest.quiet_for() < MAX_IDLE_TIME)
    }

    fn keep(&self, mut connection: Connection) {
        if connection.rest() {
            let mut idle = self.idle.lock();
            if idle.len() < MAX_IDLE_CONNECTIONS {
                idle.push(connection);
            }
        }
    }
}

/// The body of a reply. Read to its end, its connection is used again; dropped, it is closed.
pub(crate) struct Exchange {
    connection: Option<Connection>,
    body: Incoming,
    origin: Arc<Origin>,
}

impl Exchange {
    pub(crate) fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, TransportError>> {
        let Some(connection) = &mut self.connection else { return Poll::Ready(Ok(None)) };
        let data = ready!(connection.poll_data(cx, &mut self.body));
        if let Some(connection) = self.connection.take_if(|_| !matches!(data, Ok(Some(_))))
            && data.is_ok()
        {
            self.origin.keep(connection);
        }
        Poll::Ready(data)
    }

    pub(crate) async fn data(&mut self) -> Result<Option<Bytes>, TransportError> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    /// Reads until the end or until more than `limit` bytes are held, and says if it was the end.
    pub(crate) async fn read_some(
        &mut self,
        limit: usize,
    ) -> Result<(Bytes, bool), TransportError> {
        let Some(first) = self.data().await? else { return Ok((Bytes::new(), true)) };
        let Some(second) = self.data().await? else { return Ok((first, true)) };
        let mut held = BytesMut::from(&first[..]);
        held.extend_from_slice(&second);
        while held.len() <= limit {
            match self.data().await? {
                Some(more) => held.extend_from_slice(&more),
                None => return Ok((held.freeze(), true)),
            }
        }
        Ok((held.freeze(), false))
    }

    pub(crate) async fn read_all(mut self, limit: usize) -> Result<Bytes, TransportError> {
        match self.read_some(limit).await? {
            (body, true) if body.len() <= limit => Ok(body),
            _ => Err(TransportError::TooLarge(limit)),
        }
    }
}
