//! Asks a replay socket for batches, one request at a time.

use std::future::{Future, pending};
use std::io::{self, Error};
use std::mem;
use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::message::Envelope;
use super::socket::Socket;

/// The longest silence within an answer. An idle engine looks for requests ten times a second.
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// An engine binds its replay socket a moment after its event socket.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

#[derive(Default)]
enum State {
    #[default]
    Closed,
    Failed,
    Idle(Socket),
    Asking(Pin<Box<dyn Future<Output = io::Result<Socket>> + Send>>),
    Reading(Socket, Instant),
}

#[derive(Default)]
pub(super) struct Replay(State);

impl Replay {
    /// Asks for the batches from `seq` on. Replies do not name their request, so the connection of
    /// an unfinished answer is dropped.
    pub(super) fn ask(&mut self, endpoint: &str, seq: u64) {
        let (endpoint, before) = (endpoint.to_owned(), mem::take(&mut self.0));
        let failed = matches!(before, State::Failed);
        let idle = if let State::Idle(socket) = before { Some(socket) } else { None };
        self.0 = State::Asking(Box::pin(async move {
            if failed {
                sleep(PAUSE_AFTER_FAILURE).await;
            }
            let mut socket = match idle {
                Some(socket) => socket,
                None => Socket::dealer(&endpoint).await?,
            };
            timeout(REPLY_TIMEOUT, socket.send(&[b"", &seq.to_be_bytes()])).await??;
            Ok(socket)
        }));
    }

    /// The next batch of the answer, or nothing at its end. Never ready while nothing is asked.
    /// Dropping the future loses nothing.
    pub(super) async fn next(&mut self) -> io::Result<Option<Envelope>> {
        let reply = self.reply().await;
        self.0 = match (&reply, mem::take(&mut self.0)) {
            (Ok(Some(_)), State::Reading(socket, _)) => reading(socket),
            (Ok(None), State::Reading(socket, _)) => State::Idle(socket),
            _ => State::Failed,
        };
        reply
    }

    async fn reply(&mut self) -> io::Result<Option<Envelope>> {
        if let State::Asking(asking) = &mut self.0 {
            self.0 = reading(asking.await?);
        }
        let State::Reading(socket, deadline) = &mut self.0 else { return pending().await };
        match timeout_at(*deadline, socket.receive()).await {
            Ok(multipart) => Envelope::replayed(multipart?).map_err(Error::other),
            Err(_) => Err(Error::other(format!("no reply for {REPLY_TIMEOUT:?}"))),
        }
    }
}

fn reading(socket: Socket) -> State {
    State::Reading(socket, Instant::now() + REPLY_TIMEOUT)
}
