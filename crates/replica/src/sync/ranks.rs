//! The ranks that this router knows, by the key that replicas use for them.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use warmlane_core::{Layout, Target, View};
use warmlane_scheduler::Booking;

use crate::Snapshot;
use crate::format::RankKey;

/// One data-parallel rank of a worker, as this router knows it.
pub trait LocalRank: Send + Sync {
    /// The rank's name, which must be the same on every replica.
    fn target(&self) -> &Target;

    /// How the rank cuts a request into blocks.
    fn layout(&self) -> Layout;

    /// Counts a request that another replica has sent there. Unless it is `streamed`, the end of
    /// its prefill may go unreported.
    fn book(&self, view: View, prefill_tokens: u32, streamed: bool) -> Booking;

    /// Whether the rank has an index worth offering to a peer. This must be quick.
    fn has_snapshot(&self) -> bool {
        false
    }

    /// The rank's index. This may block.
    fn snapshot(&self) -> Option<Snapshot> {
        None
    }
}

#[derive(Clone)]
pub(crate) struct Attached {
    pub(crate) rank: Arc<dyn LocalRank>,
    /// Tells it from an earlier rank of the same name.
    pub(super) serial: u64,
}

#[derive(Default)]
pub(crate) struct Ranks(Mutex<Directory>);

#[derive(Default)]
struct Directory {
    ranks: HashMap<RankKey, Attached>,
    changes: u64,
}

impl Ranks {
    pub(crate) fn get(&self, key: RankKey) -> Option<Attached> {
        self.0.lock().ranks.get(&key).cloned()
    }

    /// Rises whenever a rank comes or goes.
    pub(super) fn changes(&self) -> u64 {
        self.0.lock().changes
    }

    /// Returns the rank's serial number.
    pub(super) fn insert(&self, key: RankKey, rank: Arc<dyn LocalRank>) -> u64 {
        let mut directory = self.0.lock();
        directory.changes += 1;
        let serial = directory.changes;
        let replaced = directory.ranks.insert(key, Attached { rank, serial });
        // The last handle to a rank frees its index, which is no work to do under this lock.
        drop(directory);
        drop(replaced);
        serial
    }

    pub(super) fn remove(&self, key: RankKey, serial: u64) -> Option<Attached> {
        let mut directory = self.0.lock();
        directory.ranks.get(&key).filter(|attached| attached.serial == serial)?;
        directory.changes += 1;
        directory.ranks.remove(&key)
    }
}
