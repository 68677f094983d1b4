//! Pooled HTTP/1.1 connections to one host.
//!
//! A connection has no task of its own: whoever reads a reply drives it. So a streamed chunk goes
//! from one socket to the other without crossing tasks, a slow reader slows just its own upstream,
//! and dropping a reply closes its socket at once, which is how engines learn to stop.

mod connection;
mod dial;
mod error;
mod spliced;
mod stall;
mod tunnel;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, HeaderMap, HeaderValue};
use http::response::Parts;
use http::{Method, Request, Uri};
use http_body::Body;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;
use warmlane_fleet::Cause;

use self::connection::Connection;
pub(crate) use self::dial::Dialer;
pub use self::error::TransportError;
pub(crate) use self::spliced::Spliced;
pub(crate) use self::stall::Stall;

/// Engines close idle connections after 5 s, so the router stops reusing its own sooner.
const MAX_IDLE_TIME: Duration = Duration::from_secs(4);
const MAX_IDLE_CONNECTIONS: usize = 256;
/// A reused connection that fails this soon may have been closed by its peer while it was idle.
const STALE_WITHIN: Duration = Duration::from_secs(1);

/// One host and port, with its idle connections.
pub(crate) struct Origin {
    dialer: Dialer,
    authority: Option<HeaderValue>,
    /// The idle connections, oldest first.
    idle: Mutex<Vec<Connection>>,
}

/// A request that can be sent more than once.
pub(crate) struct Outgoing<'a> {
    pub(crate) method: Method,
    pub(crate) path: Uri,
    pub(crate) headers: &'a (dyn Fn() -> HeaderMap + Sync),
    pub(crate) body: Spliced,
    /// The longest silence before the reply's head, or within its body.
    pub(crate) read_timeout: Duration,
    /// What may have the exchange given up before that.
    pub(crate) stall: Option<&'a Stall>,
}

impl Origin {
    pub(crate) fn new(dialer: Dialer) -> Arc<Self> {
        let authority = dialer.authority().parse().ok();
        Arc::new(Self { dialer, authority, idle: Mutex::default() })
    }

    pub(crate) async fn send(
        self: &Arc<Self>,
        outgoing: Outgoing<'_>,
    ) -> Result<(Parts, Exchange), TransportError> {
        let mut broke_after_sending = None;
        if let Some(connection) = self.take_idle() {
            let began = Instant::now();
            match self.send_on(connection, &outgoing).await {
                Err(TransportError::NotSent) => {}
                Err(error @ TransportError::Broken(_)) if began.elapsed() < STALE_WITHIN => {
                    broke_after_sending = Some(error);
                }
                result => return result,
            }
        }
        // The future is boxed, or every request's would carry the state of a TLS handshake.
        let sent_again = match Box::pin(self.connect()).await {
            Ok(connection) => match self.send_on(connection, &outgoing).await {
                // A server that accepts a connection and drops it has been reached.
                Err(error @ TransportError::NotSent) => {
                    Err(TransportError::Broken(error.to_string()))
                }
                result => result,
            },
            Err(error) => Err(error),
        };
        match (sent_again, broke_after_sending) {
            // The server is gone, and it may be this request that killed it. Calling that "never
            // sent" would give the request free attempts at killing others.
            (Err(error), Some(first)) if !error.cause().was_sent() => Err(first),
            (result, _) => result,
        }
    }

    /// Tries a new connection, and gives the error if nothing listens on the port.
    pub(crate) async fn refusal(&self) -> Option<TransportError> {
        self.dialer.connect().await.err().filter(|error| error.cause() == Cause::Refused)
    }

    async fn connect(&self) -> Result<Connection, TransportError> {
        Connection::over(self.dialer.connect().await?).await
    }

    async fn send_on(
        self: &Arc<Self>,
        mut connection: Connection,
        outgoing: &Outgoing<'_>,
    ) -> Result<(Parts, Exchange), TransportError> {
        let mut request = Request::new(outgoing.body.to_body());
        *request.method_mut() = outgoing.method.clone();
        *request.uri_mut() = outgoing.path.clone();
        *request.headers_mut() = (outgoing.headers)();
        if let Some(authority) = &self.authority {
            // A request to a proxy names the server behind it instead.
            request.headers_mut().entry(HOST).or_insert_with(|| authority.clone());
        }
        let (head, body) = connection.request(request, outgoing).await?.into_parts();
        Ok((head, Exchange { connection: Some(connection), body, origin: self.clone() }))
    }

    /// Closes the connections that have been idle for too long.
    pub(crate) fn sweep(&self) {
        let mut idle = self.idle.lock();
        let expired = idle.partition_point(|one| one.idle_time() >= MAX_IDLE_TIME);
        idle.drain(..expired);
    }

    /// Only a connection of the caller's runtime will do. With another's, each chunk would wake two
    /// threads.
    fn take_idle(&self) -> Option<Connection> {
        let (here, mut idle) = (Handle::current().id(), self.idle.lock());
        let newest = idle.iter().rposition(|one| one.runtime == here)?;
        (idle[newest].idle_time() < MAX_IDLE_TIME).then(|| idle.remove(newest))
    }

    fn keep(&self, connection: Option<Connection>) {
        if let Some(mut connection) = connection
            && connection.finish_exchange()
        {
            let mut idle = self.idle.lock();
            // The oldest gives way, so that one runtime's burst does not leave the others without any.
            if idle.len() == MAX_IDLE_CONNECTIONS {
                idle.remove(0);
            }
            idle.push(connection);
        }
    }
}

/// The body of a reply. Its connection is reused if the body is read to its end, and closed if not.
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
        match data {
            Ok(Some(_)) => {}
            Ok(None) => self.origin.keep(self.connection.take()),
            Err(_) => self.connection = None,
        }
        Poll::Ready(data)
    }

    pub(crate) async fn data(&mut self) -> Result<Option<Bytes>, TransportError> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    /// Reads until the body ends or more than `limit` bytes are held, and says whether it ended.
    pub(crate) async fn read_some(
        &mut self,
        limit: usize,
    ) -> Result<(Bytes, bool), TransportError> {
        self.read_while(limit, |_| true).await
    }

    /// Like [`read_some`](Self::read_some), but also stops when `may_grow` says no. It is asked before
    /// the buffer grows, with the new capacity. The result may pass the last
    /// capacity that was allowed by one piece.
    pub(crate) async fn read_while(
        &mut self,
        limit: usize,
        mut may_grow: impl FnMut(usize) -> bool,
    ) -> Result<(Bytes, bool), TransportError> {
        let declared = self.body.size_hint().exact().and_then(|bytes| usize::try_from(bytes).ok());
        let Some(first) = self.data().await? else { return Ok((Bytes::new(), true)) };
        let Some(mut piece) = self.data().await? else { return Ok((first, true)) };
        let mut held = Vec::from(&first[..]);
        loop {
            let needed = held.len() + piece.len();
            if needed > held.capacity() {
                let capacity = declared.unwrap_or(needed.next_power_of_two()).min(limit);
                if needed > capacity || !may_grow(capacity) {
                    held.reserve_exact(piece.len());
                    held.extend_from_slice(&piece);
                    return Ok((held.into(), false));
                }
                held.reserve_exact(capacity - held.len());
            }
            held.extend_from_slice(&piece);
            match self.data().await? {
                Some(next) => piece = next,
                None => return Ok((held.into(), true)),
            }
        }
    }

    pub(crate) async fn read_all(mut self, limit: usize) -> Result<Bytes, TransportError> {
        match self.read_some(limit).await? {
            (body, true) if body.len() <= limit => Ok(body),
            _ => Err(TransportError::TooLarge(limit)),
        }
    }
}
