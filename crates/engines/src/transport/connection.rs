//! One HTTP/1.1 connection, driven by whoever waits on it.

use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;
use tokio::time::{Instant, Sleep, sleep};

use super::dial::Socket;
use super::muffler::Muffler;
use super::{HUNG_AFTER, TransportError};

/// The most of a reply that is read ahead of its reader, and the largest head.
const READ_BUFFER_BYTES: usize = 64 * 1024;

type Driver = http1::Connection<TokioIo<Box<dyn Socket>>, Full<Bytes>>;

pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    muffler: Muffler,
    engine: Engine,
}

/// What has to be polled for the connection to move or to be given up.
struct Engine {
    /// `None` once the connection has closed.
    driver: Option<Pin<Box<Driver>>>,
    severer: Arc<Notify>,
    severed: Pin<Box<OwnedNotified>>,
    /// Moved on only when it fires, so that a busy stream never touches the timer wheel.
    alarm: Pin<Box<Sleep>>,
    patience: Duration,
    last_heard: Instant,
}

impl Connection {
    pub(super) async fn over(
        socket: Box<dyn Socket>,
        severed: &Arc<Notify>,
    ) -> Result<Self, TransportError> {
        let (sender, driver) = http1::Builder::new()
            .max_buf_size(READ_BUFFER_BYTES)
            .handshake(TokioIo::new(socket))
            .await
            .map_err(broken)?;
        let engine = Engine {
            driver: Some(Box::pin(driver)),
            severer: severed.clone(),
            severed: Box::pin(severed.clone().notified_owned()),
            alarm: Box::pin(sleep(Duration::MAX)),
            patience: Duration::MAX,
            last_heard: Instant::now(),
        };
        Ok(Self { sender, muffler: Muffler::new(), engine })
    }

    pub(super) async fn request(
        &mut self,
        request: Request<Full<Bytes>>,
        patience: Duration,
    ) -> Result<Response<Incoming>, TransportError> {
        let Self { sender, muffler, engine } = self;
        engine.allow(patience);
        let mut response = pin!(sender.send_request(request));
        poll_fn(|cx| {
            muffler.poll(cx.waker(), |cx| engine.drive(cx, |cx| response.as_mut().poll(cx)))
        })
        .await?
        .map_err(broken)
    }

    pub(super) fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut Incoming,
    ) -> Poll<Result<Option<Bytes>, TransportError>> {
        let Self { muffler, engine, .. } = self;
        loop {
            let next =
                |cx: &mut Context<'_>| engine.drive(cx, |cx| Pin::new(&mut *body).poll_frame(cx));
            let Some(frame) = ready!(muffler.poll(cx.waker(), next))? else {
                return Poll::Ready(Ok(None));
            };
            if let Ok(data) = frame.map_err(broken)?.into_data() {
                return Poll::Ready(Ok(Some(data)));
            }
        }
    }

    /// Lets hyper finish the last exchange, and says whether another can follow.
    pub(super) fn rest(&mut self) -> bool {
        let Self { sender, muffler, engine } = self;
        let rested = muffler.poll(Waker::noop(), |cx| engine.drive(cx, |cx| sender.poll_ready(cx)));
        matches!(rested, Poll::Ready(Ok(Ok(())))) && engine.driver.is_some()
    }

    pub(super) fn quiet_for(&self) -> Duration {
        self.engine.last_heard.elapsed()
    }
}

impl Engine {
    fn allow(&mut self, patience: Duration) {
        (self.patience, self.last_heard) = (patience, Instant::now());
        if let Some(due) = self.due().filter(|due| *due < self.alarm.deadline()) {
            self.alarm.as_mut().reset(due);
        }
    }

    fn due(&self) -> Option<Instant> {
        self.last_heard.checked_add(self.patience)
    }

    /// Moves the connection's bytes, then polls `wanted`.
    fn drive<T>(
        &mut self,
        cx: &mut Context<'_>,
        wanted: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, TransportError>> {
        // The driver's errors reach the request or the body, so they need no look here.
        self.driver.take_if(|driver| driver.as_mut().poll(cx).is_ready());
        if let Poll::Ready(value) = wanted(cx) {
            self.last_heard = Instant::now();
            return Poll::Ready(Ok(value));
        }
        while self.severed.as_mut().poll(cx).is_ready() {
            if self.last_heard.elapsed() >= HUNG_AFTER {
                return Poll::Ready(Err(TransportError::Severed));
            }
            self.severed.set(self.severer.clone().notified_owned());
        }
        while self.alarm.as_mut().poll(cx).is_ready() {
            match self.due() {
                Some(due) if due > Instant::now() => self.alarm.as_mut().reset(due),
                Some(_) => return Poll::Ready(Err(TransportError::TimedOut(self.patience))),
                None => self.alarm.set(sleep(Duration::MAX)),
            }
        }
        Poll::Pending
    }
}

fn broken(error: hyper::Error) -> TransportError {
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    TransportError::Broken(cause)
}
