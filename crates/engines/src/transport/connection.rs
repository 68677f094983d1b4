//! One HTTP/1.1 connection, driven by whoever waits on it.

use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::runtime::{self, Handle};
use tokio::time::{Instant, Sleep, sleep};

use super::Outgoing;
use super::dial::Socket;
use super::error::TransportError;
use super::spliced::SplicedBody;
use super::stall::{Listener, Stall};

/// The most of a reply that is read ahead of its reader, and the largest head.
const READ_BUFFER_BYTES: usize = 64 * 1024;

type Http1 = http1::Connection<TokioIo<Box<dyn Socket>>, SplicedBody>;

pub(super) struct Connection {
    sender: http1::SendRequest<SplicedBody>,
    driver: Driver,
    /// The runtime that watches the socket and the timer.
    pub(super) runtime: runtime::Id,
}

/// What has to be polled for the connection to move or to be given up.
struct Driver {
    /// This is `None` once the connection has closed.
    http1: Option<Pin<Box<Http1>>>,
    stall: Option<Listener>,
    /// The timer is moved on only when it fires, so that a busy stream never touches the timer wheel.
    timer: Pin<Box<Sleep>>,
    read_timeout: Duration,
    last_read: Instant,
}

impl Connection {
    pub(super) async fn over(socket: Box<dyn Socket>) -> Result<Self, TransportError> {
        let (sender, http1) = http1::Builder::new()
            .max_buf_size(READ_BUFFER_BYTES)
            .handshake(TokioIo::new(socket))
            .await
            .map_err(broken)?;
        let driver = Driver {
            http1: Some(Box::pin(http1)),
            stall: None,
            timer: Box::pin(sleep(Duration::MAX)),
            read_timeout: Duration::MAX,
            last_read: Instant::now(),
        };
        Ok(Self { sender, driver, runtime: Handle::current().id() })
    }

    pub(super) async fn request(
        &mut self,
        request: Request<SplicedBody>,
        outgoing: &Outgoing<'_>,
    ) -> Result<Response<Incoming>, TransportError> {
        let Self { sender, driver, .. } = self;
        driver.restart_timeout(outgoing.read_timeout);
        driver.stall = outgoing.stall.map(Stall::listen);
        let mut response = pin!(sender.try_send_request(request));
        let response = poll_fn(|cx| driver.drive(cx, |cx| response.as_mut().poll(cx)));
        // hyper hands a request back if it has written none of it.
        response.await?.map_err(|mut error| match error.take_message() {
            Some(_) => TransportError::NotSent,
            None => broken(error.into_error()),
        })
    }

    pub(super) fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut Incoming,
    ) -> Poll<Result<Option<Bytes>, TransportError>> {
        loop {
            let next = self.driver.drive(cx, |cx| Pin::new(&mut *body).poll_frame(cx));
            let Some(frame) = ready!(next)? else {
                return Poll::Ready(Ok(None));
            };
            if let Ok(data) = frame.map_err(broken)?.into_data() {
                return Poll::Ready(Ok(Some(data)));
            }
        }
    }

    /// Lets hyper finish the last exchange, and says whether another can follow.
    pub(super) fn finish_exchange(&mut self) -> bool {
        let Self { sender, driver, .. } = self;
        driver.stall = None;
        let ready =
            driver.drive(&mut Context::from_waker(Waker::noop()), |cx| sender.poll_ready(cx));
        matches!(ready, Poll::Ready(Ok(Ok(())))) && driver.http1.is_some()
    }

    pub(super) fn idle_time(&self) -> Duration {
        self.driver.last_read.elapsed()
    }
}

impl Driver {
    fn restart_timeout(&mut self, read_timeout: Duration) {
        self.read_timeout = read_timeout;
        self.last_read = Instant::now();
        if let Some(due) = self.due().filter(|due| *due < self.timer.deadline()) {
            self.timer.as_mut().reset(due);
        }
    }

    fn due(&self) -> Option<Instant> {
        self.last_read.checked_add(self.read_timeout)
    }

    /// Moves the connection's bytes, then polls `wanted`.
    fn drive<T>(
        &mut self,
        cx: &mut Context<'_>,
        wanted: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, TransportError>> {
        // The connection's errors reach the request or the body, so they are ignored here.
        if self.http1.as_mut().is_some_and(|http1| http1.as_mut().poll(cx).is_ready()) {
            self.http1 = None;
        }
        if let Poll::Ready(value) = wanted(cx) {
            self.last_read = Instant::now();
            return Poll::Ready(Ok(value));
        }
        if self.stall.as_mut().is_some_and(|stall| stall.is_aborted(cx)) {
            return Poll::Ready(Err(TransportError::Severed));
        }
        while self.timer.as_mut().poll(cx).is_ready() {
            match self.due() {
                Some(due) if due > Instant::now() => self.timer.as_mut().reset(due),
                Some(_) => return Poll::Ready(Err(TransportError::TimedOut(self.read_timeout))),
                None => self.timer.set(sleep(Duration::MAX)),
            }
        }
        Poll::Pending
    }
}

fn broken(error: hyper::Error) -> TransportError {
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    TransportError::Broken(cause)
}
