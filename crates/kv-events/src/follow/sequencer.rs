//! Merges live and replayed batches into one ordered stream from one engine process.
//!
//! It has no socket and no clock: it is told what happened, and leaves a [`Command`].
//!
//! Every replay request starts at the last batch delivered, the *anchor*, and not after it. The
//! same bytes coming back prove that the same process answers, and that what follows belongs.

use std::mem;

use super::backlog::Backlog;
use super::delivery::Delivery;
use super::message::Message;
use crate::{Cursor, Notice, Reset, Sink, Source};

/// Requests in a row that may bring nothing new before what is missing is given up.
const ATTEMPTS: u32 = 3;
/// So many contradictions in a row mean that the two sockets belong to different engines.
const CONTRADICTIONS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    /// Ask replay for the batches from this one on, and drop any unfinished answer.
    Ask(u64),
    /// Drop both connections for this reason, and connect again.
    Reconnect(&'static str),
}

/// A replay request whose answer has not ended.
struct Request {
    anchor: Option<Cursor>,
    /// The number of the latest reply.
    reached: Option<u64>,
    /// Whether the event socket has shown since, or just before, that it is alive.
    heard_live: bool,
}

/// What holds only for one connection to the event socket.
#[derive(Default)]
struct Link {
    /// Whether the sink's state is known to come from the process now connected.
    verified: bool,
    last_live: Option<Cursor>,
    backlog: Backlog,
    request: Option<Request>,
    failed_attempts: u32,
    repaired: u64,
    /// Repairs since the event socket last spoke.
    silent_repairs: u32,
}

pub(super) struct Sequencer<'a> {
    out: Delivery<'a>,
    has_replay: bool,
    replay_is_down: bool,
    contradictions: u32,
    /// Whether the connection is ending because it was told to.
    reconnecting: bool,
    link: Link,
    command: Option<Command>,
}

impl<'a> Sequencer<'a> {
    pub(super) fn new(source: &Source, sink: &'a dyn Sink) -> Self {
        Self {
            out: Delivery::new(sink, source.engine, source.resume),
            has_replay: source.replay.is_some(),
            replay_is_down: false,
            contradictions: 0,
            reconnecting: false,
            link: Link::default(),
            command: None,
        }
    }

    /// What to do next. To be taken after each of the other calls.
    pub(super) fn command(&mut self) -> Option<Command> {
        self.command.take()
    }

    /// The event socket has a new connection, perhaps to a new process.
    pub(super) fn connected(&mut self) {
        if !mem::take(&mut self.reconnecting) {
            self.contradictions = 0;
        }
        self.link = Link { verified: self.out.cursor().is_none(), ..Link::default() };
        self.out.fall_behind();
        if self.link.verified {
            // An earlier process may have been known to be empty.
            self.out.reset(Reset::Unverifiable);
        }
        if self.can_replay() { self.ask() } else { self.give_up() }
    }

    /// The event socket has been silent for a while, which may hide a lost batch or a dead link.
    pub(super) fn quiet(&mut self) {
        if self.can_replay() && self.link.request.is_none() {
            self.ask();
        }
    }

    /// The event socket brought something that is not a batch of this stream.
    pub(super) fn heard_live(&mut self) {
        self.link.silent_repairs = 0;
        if let Some(request) = &mut self.link.request {
            request.heard_live = true;
        }
    }

    pub(super) fn live(&mut self, message: Message) {
        self.heard_live();
        match self.link.last_live.replace(message.cursor) {
            Some(last) if last == message.cursor => return,
            // A restart behind a forwarder, which keeps the connection open.
            Some(last) if last.seq() >= message.seq() => {
                self.out.reset(Reset::Restarted);
                self.link =
                    Link { verified: true, last_live: Some(message.cursor), ..Link::default() };
                self.link.backlog.push(message);
                return if self.can_replay() { self.ask() } else { self.give_up() };
            }
            // Live batches may lag behind those that replay has delivered. But if a connection's
            // first batch is this far behind, another process is counting from the start.
            None if self.link.verified && self.out.is_long_past(message.seq()) => {
                return self.contradicted(Reset::Restarted);
            }
            _ => self.link.backlog.push(message),
        }
        if !self.release(None) || self.link.backlog.is_empty() || self.link.request.is_some() {
            return;
        }
        if self.can_replay() && !self.replay_is_down {
            self.ask();
        } else {
            self.give_up();
            // Live traffic does not wait for a broken replay socket, but finds out if it mended.
            self.quiet();
        }
    }

    pub(super) fn replayed(&mut self, message: Message) {
        let Some(request) = &mut self.link.request else { return };
        let (anchor, heard_live) = (request.anchor, request.heard_live);
        if anchor.is_some_and(|anchor| message.seq() < anchor.seq()) {
            return;
        }
        let reached = request.reached.replace(message.seq());
        self.replay_is_down = false;

        // Only the first reply of an answer is compared with the anchor.
        let expected = if reached.is_none() { anchor } else { None };
        match expected {
            Some(anchor) if message.cursor == anchor => self.link.verified = true,
            Some(anchor) if message.seq() == anchor.seq() => {
                return self.start_over(Reset::Restarted);
            }
            // The anchor has left the engine's buffer. Only an unbroken event socket can vouch.
            Some(_) if !(self.link.verified && heard_live) => {
                return self.start_over(Reset::Unverifiable);
            }
            _ => {}
        }

        // An answer starts where the buffer does. A later gap is most likely a dropped reply.
        if reached.is_some_and(|reached| message.seq() > reached + 1) && self.ask_again() {
            return;
        }
        if !self.release(message.seq().checked_sub(1)) {
            return;
        }
        if message.seq() >= self.out.next() {
            self.link.repaired += u64::from(self.out.is_caught_up());
            self.out.deliver(message);
        } else if self.out.agrees_with(message.cursor) == Some(false) {
            return self.contradicted(Reset::Restarted);
        } else if self.link.last_live == Some(message.cursor) {
            self.contradictions = 0;
        }
        self.release(None);
    }

    pub(super) fn replay_ended(&mut self) {
        let Some(request) = &self.link.request else { return };
        self.replay_is_down = false;
        if request.reached.is_none() {
            match request.anchor {
                // This process has not got as far as the anchor.
                Some(_) if !(self.link.verified && request.heard_live) => {
                    return self.start_over(Reset::Restarted);
                }
                None if !request.heard_live => self.out.history_is_complete(),
                _ => {}
            }
        }
        if self.link.backlog.is_empty() || !self.ask_again() {
            self.give_up();
        }
    }

    pub(super) fn replay_failed(&mut self, why: String) {
        if self.link.request.is_none() {
            return;
        }
        // A socket known to be down is worth waiting for only when the sink's state is at stake.
        let worth_retrying = !self.replay_is_down || !self.link.verified;
        if worth_retrying && self.ask_again() {
            return;
        }
        if !mem::replace(&mut self.replay_is_down, true) {
            self.out.notice(Notice::ReplayFailed(why));
        }
        self.give_up();
    }

    fn can_replay(&self) -> bool {
        self.has_replay && self.contradictions < CONTRADICTIONS
    }

    fn ask(&mut self) {
        let (anchor, heard_live) = (self.out.cursor(), !self.link.backlog.is_empty());
        self.link.request = Some(Request { anchor, reached: None, heard_live });
        self.command = Some(Command::Ask(anchor.map_or(0, Cursor::seq)));
    }

    /// Repeats the request, unless that has stopped helping.
    fn ask_again(&mut self) -> bool {
        let helped = self.link.request.as_ref().is_some_and(|request| {
            request.reached.is_some() && request.anchor != self.out.cursor()
        });
        self.link.failed_attempts = if helped { 0 } else { self.link.failed_attempts + 1 };
        let again = self.link.failed_attempts < ATTEMPTS;
        if again {
            self.ask();
        }
        again
    }

    /// Delivers the waiting batches that are due, and all up to `through` even across gaps.
    /// False if one of them contradicted what replay had said.
    fn release(&mut self, through: Option<u64>) -> bool {
        while self.link.verified
            && let Some(message) =
                self.link.backlog.pop_through(self.out.next().max(through.unwrap_or(0)))
        {
            if message.seq() >= self.out.next() {
                self.out.deliver(message);
                continue;
            }
            match self.out.agrees_with(message.cursor) {
                Some(true) => self.contradictions = 0,
                Some(false) => {
                    self.contradicted(Reset::Restarted);
                    return false;
                }
                None => {}
            }
        }
        true
    }

    /// Replay has no more to give: go on with what there is.
    fn give_up(&mut self) {
        self.link.request = None;
        self.link.failed_attempts = 0;
        if !mem::replace(&mut self.link.verified, true) {
            self.out.reset(Reset::Unverifiable);
        }
        if !self.release(Some(u64::MAX)) {
            return;
        }
        self.out.catch_up();
        let batches = mem::take(&mut self.link.repaired);
        if batches > 0 {
            self.out.notice(Notice::Repaired { batches });
            self.link.silent_repairs += 1;
            // Once is a lost batch. Twice, with nothing live between, is a dead connection.
            if self.link.silent_repairs > 1 {
                self.reconnect("the event socket is silent while the engine publishes");
            }
        }
    }

    /// Replay does not know the anchor, so the sink's state is not this process's.
    fn start_over(&mut self, why: Reset) {
        if self.link.verified {
            return self.contradicted(why);
        }
        self.out.reset(why);
        self.link.verified = true;
        self.link.failed_attempts = 0;
        self.ask();
    }

    /// The two sockets tell different stories. Most likely the event socket's process is gone.
    fn contradicted(&mut self, why: Reset) {
        self.out.reset(why);
        self.contradictions += u32::from(why == Reset::Restarted && self.link.last_live.is_some());
        if self.contradictions == CONTRADICTIONS {
            self.out.notice(Notice::ReplayFailed(
                "it does not hold what the event socket sends, so it is no longer asked; \
                 is it another engine's or another rank's?"
                    .to_owned(),
            ));
        }
        self.reconnect("the replay socket contradicts the event socket");
    }

    fn reconnect(&mut self, why: &'static str) {
        self.reconnecting = true;
        self.link = Link::default();
        self.command = Some(Command::Reconnect(why));
    }
}
