//! Warmlane's index as the scheduler holds it: a trait object behind a mutex.

use parking_lot::Mutex;
use warmlane_core::{BlockHash, CacheEvent, Slot};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};

use super::contender::Contender;
use crate::fleet::Event;
use crate::workload::chain;

pub struct Warmlane {
    index: Mutex<Box<dyn CacheIndex>>,
    overlaps: Overlaps,
}

impl Warmlane {
    pub fn new() -> Self {
        let index = Mutex::new(Box::new(RunIndex::new()) as Box<dyn CacheIndex>);
        Self { index, overlaps: Overlaps::default() }
    }
}

impl Contender for Warmlane {
    const NAME: &str = "Warmlane";
    type Query = Vec<BlockHash>;
    type Event = CacheEvent;

    /// A prompt is chained as its tokens are hashed, which `hashing` measures. Stored blocks are
    /// chained by the index, inside the timer.
    fn query(contents: &[u64]) -> Vec<BlockHash> {
        chain(contents.iter().copied()).collect()
    }

    fn event(_: usize, event: &Event) -> CacheEvent {
        event.for_warmlane()
    }

    fn lookup(&mut self, hashes: &mut Vec<BlockHash>) {
        self.index.lock().lookup(hashes, &mut self.overlaps);
    }

    fn answered(&self, expected: &[u32]) -> bool {
        let rest = expected.strip_prefix(self.overlaps.device());
        rest.is_some_and(|rest| rest.iter().all(|&blocks| blocks == 0))
    }

    fn apply(&mut self, worker: usize, batch: &mut Vec<CacheEvent>) {
        self.index.lock().apply(Slot::new(worker as u32), batch);
    }
}
