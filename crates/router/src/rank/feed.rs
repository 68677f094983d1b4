//! One rank with its place in its event stream, which a snapshot needs both of at once.

use std::sync::Arc;

use parking_lot::Mutex;
use warmlane_core::{CacheEvent, Layout, Target, View};
use warmlane_fleet::{Rank, StreamNews};
use warmlane_kv_events::{Batch, Cursor};
use warmlane_replica::{LocalRank, Snapshot};
use warmlane_scheduler::{Booking, ImportError};

use super::pause::Pause;

pub(super) struct Feed {
    pub(super) rank: Arc<Rank>,
    pub(super) model: String,
    /// The follower runs under this, and an export or an import pauses it. Events then wait in
    /// their socket, so that the index stays where `progress` says.
    pub(super) events: Pause,
    /// `None` before the first batch.
    progress: Mutex<Option<Progress>>,
}

#[derive(Clone, Copy)]
struct Progress {
    cursor: Cursor,
    /// No batch was missed since the engine's cache was last empty.
    complete: bool,
}

impl Feed {
    pub(super) fn new(rank: Arc<Rank>, model: &str) -> Self {
        Self { rank, model: model.to_owned(), events: Pause::default(), progress: Mutex::default() }
    }

    /// Without a replay socket, no snapshot of it could ever be verified.
    pub(super) fn can_resume(&self) -> bool {
        self.rank.socket().is_some_and(|socket| socket.replay.is_some())
    }

    pub(super) fn cursor(&self) -> Option<Cursor> {
        self.progress.lock().map(|progress| progress.cursor)
    }

    pub(super) fn apply(&self, batch: &Batch, cursor: Cursor) {
        self.rank.apply(&batch.events, batch.block_size);
        let mut progress = self.progress.lock();
        let follows = match *progress {
            Some(last) => last.complete && cursor.seq().checked_sub(1) == Some(last.cursor.seq()),
            None => cursor.seq() == 0,
        };
        let complete = follows || batch.events.contains(&CacheEvent::Cleared);
        *progress = Some(Progress { cursor, complete });
    }

    pub(super) fn reset(&self) {
        self.rank.reset();
        *self.progress.lock() = None;
    }

    /// Takes a snapshot that replay has vouched for, and gives the place to go on from. This blocks.
    pub(super) fn import(&self, snapshot: &Snapshot) -> Result<Cursor, ImportError> {
        let _paused = self.events.hold();
        if !snapshot.segments.is_empty() {
            // As in the events that it came from, its block size beats the advertised one.
            self.rank.apply(&[], Some(snapshot.layout.block_size()));
        }
        self.rank.seat().import(&snapshot.segments)?;
        if !snapshot.complete {
            self.rank.hear(StreamNews::Lost(0));
        }
        let cursor = Cursor::new(snapshot.seq, snapshot.digest);
        *self.progress.lock() = Some(Progress { cursor, complete: snapshot.complete });
        Ok(cursor)
    }
}

impl LocalRank for Feed {
    fn target(&self) -> &Target {
        self.rank.target()
    }

    fn layout(&self) -> Layout {
        self.rank.layout()
    }

    fn book(&self, view: View, prefill_tokens: u32, streamed: bool) -> Booking {
        self.rank.seat().book_elsewhere(view, prefill_tokens, streamed)
    }

    fn has_snapshot(&self) -> bool {
        self.can_resume() && self.cursor().is_some()
    }

    fn snapshot(&self) -> Option<Snapshot> {
        let _paused = self.events.hold();
        let Progress { cursor, complete } = (*self.progress.lock())?;
        let (target, layout) = (self.target().clone(), self.layout());
        let mut snapshot =
            Snapshot::new(target, &self.model, layout, cursor.seq(), cursor.digest());
        // The export fails only if the pool drops the index meanwhile.
        snapshot.segments = self.rank.seat().try_export()?;
        snapshot.complete = complete && !self.rank.seat().load().index_dropped;
        Some(snapshot)
    }
}
