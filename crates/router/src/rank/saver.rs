//! Keeps the state folder in step with the ranks' indexes.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use warmlane_core::Target;
use warmlane_kv_events::Cursor;
use warmlane_replica::{LocalRank, StateDir, StateError};

use super::feed::Feed;

/// How long the snapshot of a worker that has left is kept.
const KEEP_ABSENT: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct Saver {
    pub(super) dir: StateDir,
    feeds: Mutex<Vec<Weak<Feed>>>,
    /// Where each file stands. Held through a round, so that rounds do not overlap.
    saved: Mutex<HashMap<Target, Cursor>>,
    working: AtomicBool,
}

impl Saver {
    pub(super) fn new(path: &Path) -> Self {
        let (feeds, saved) = Default::default();
        let saver = Self { dir: StateDir::new(path), feeds, saved, working: true.into() };
        saver.report(saver.dir.claim());
        saver
    }

    /// Saves `feed` for as long as others keep it.
    pub(super) fn watch(&self, feed: &Arc<Feed>) {
        self.feeds.lock().push(Arc::downgrade(feed));
    }

    pub(super) fn is_working(&self) -> bool {
        self.working.load(Ordering::Relaxed)
    }

    pub(super) async fn run(self: Arc<Self>, interval: Duration) {
        loop {
            sleep(interval).await;
            self.save().await;
        }
    }

    pub(super) async fn save(self: &Arc<Self>) {
        let saver = self.clone();
        let _ = spawn_blocking(move || saver.report(saver.round())).await;
    }

    /// One rank at a time, so that only one copy of an index is in memory.
    fn round(&self) -> Result<(), StateError> {
        let mut saved = self.saved.lock();
        let feeds = {
            let mut feeds = self.feeds.lock();
            feeds.retain(|feed| feed.strong_count() > 0);
            feeds.clone()
        };
        self.dir.claim()?;
        let (before, mut present, mut outcome) = (std::mem::take(&mut *saved), Vec::new(), Ok(()));
        for feed in feeds.iter().filter_map(Weak::upgrade) {
            let target = feed.target();
            present.push(target.clone());
            // The snapshot may be a little later than this, which only costs one more write.
            let Some(cursor) = feed.cursor() else { continue };
            let is_current = before.get(target) == Some(&cursor) && self.dir.file(target).exists();
            let written = if is_current {
                Ok(())
            } else {
                // An export that was cut short is tried again in the next round.
                let Some(snapshot) = feed.snapshot() else { continue };
                self.dir.save(&snapshot)
            };
            match written {
                Ok(()) => _ = saved.insert(target.clone(), cursor),
                Err(error) => outcome = Err(error),
            }
        }
        outcome.and(self.dir.prune(&present, KEEP_ABSENT))
    }

    fn report(&self, outcome: Result<(), StateError>) {
        match (self.working.swap(outcome.is_ok(), Ordering::Relaxed), outcome) {
            (true, Err(error)) => tracing::warn!("{error}; until that changes, no index is saved"),
            (false, Ok(())) => tracing::info!("the index is being saved again"),
            _ => {}
        }
    }
}
