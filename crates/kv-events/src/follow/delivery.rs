//! Hands batches and notices to the sink, and keeps track of what it has been told.

use std::collections::VecDeque;

use warmlane_core::EngineKind;

use super::message::Message;
use crate::decode::History;
use crate::{Cursor, Decoder, Notice, Reset, Sink};

/// How many delivered batches are remembered, to compare with their second arrival.
const REMEMBERED: usize = 256;

pub(super) struct Delivery<'a> {
    sink: &'a dyn Sink,
    engine: EngineKind,
    decoder: Decoder,
    /// The latest batches, oldest first.
    recent: VecDeque<Cursor>,
    /// Whether the sink knows the engine's whole cache.
    complete: bool,
    /// Whether the sink has had `CaughtUp` since the last connection or reset.
    caught_up: bool,
}

impl<'a> Delivery<'a> {
    pub(super) fn new(sink: &'a dyn Sink, engine: EngineKind, resume: Option<Cursor>) -> Self {
        Self {
            sink,
            engine,
            decoder: Decoder::new(engine),
            recent: resume.into_iter().collect(),
            complete: resume.is_some(),
            caught_up: false,
        }
    }

    pub(super) fn cursor(&self) -> Option<Cursor> {
        self.recent.back().copied()
    }

    /// The sequence number that is due.
    pub(super) fn next(&self) -> u64 {
        self.cursor().map_or(0, |cursor| cursor.seq().saturating_add(1))
    }

    /// Whether the batch delivered under this number had the same bytes, if it is remembered.
    pub(super) fn agrees_with(&self, other: Cursor) -> Option<bool> {
        let place = self.recent.binary_search_by_key(&other.seq(), |cursor| cursor.seq()).ok()?;
        Some(self.recent[place] == other)
    }

    /// Whether so many batches have followed number `seq` that it is forgotten.
    pub(super) fn is_long_past(&self, seq: u64) -> bool {
        self.recent.len() == REMEMBERED && seq < self.recent[0].seq()
    }

    pub(super) fn is_caught_up(&self) -> bool {
        self.caught_up
    }

    pub(super) fn notice(&self, notice: Notice) {
        self.sink.notice(notice);
    }

    /// Delivers a batch numbered [`next`](Self::next) or later. Any between are lost.
    pub(super) fn deliver(&mut self, message: Message) {
        let skipped = message.seq().saturating_sub(self.next());
        // Batches from before a late join do not count as lost.
        if skipped > 0 && (self.cursor().is_some() || self.complete) {
            self.notice(Notice::Lost { batches: skipped });
            self.complete = false;
        }
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(message.cursor);

        match message.payload.and_then(|payload| self.decoder.decode_with_history(&payload)) {
            Ok((batch, history)) => {
                self.sink.batch(batch, message.cursor);
                if message.cursor.seq() == 0 || history == History::StartsAfresh {
                    self.history_is_complete();
                }
            }
            Err(error) => {
                self.complete = false;
                self.notice(Notice::Corrupt(error));
            }
        }
    }

    pub(super) fn history_is_complete(&mut self) {
        if !self.complete && self.caught_up {
            self.notice(Notice::CaughtUp { complete: true });
        }
        self.complete = true;
    }

    pub(super) fn fall_behind(&mut self) {
        self.caught_up = false;
    }

    pub(super) fn catch_up(&mut self) {
        if !self.caught_up {
            self.caught_up = true;
            self.notice(Notice::CaughtUp { complete: self.complete });
        }
    }

    pub(super) fn reset(&mut self, why: Reset) {
        if self.cursor().is_some() {
            self.sink.reset(why);
        }
        *self = Self::new(self.sink, self.engine, None);
    }
}
