//! Warmlane's index as the scheduler holds it: a trait object behind a mutex.

use parking_lot::Mutex;
use warmlane_core::{BlockHash, CacheEvent, Slot};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};

use super::contender::Contender;
use crate::fleet::Event;
use crate::workload::chain;

pub struct Warmlane {
    index: Mutex<Box<dyn CacheIndex>>,
    hashes: Vec<BlockHash>,
    overlaps: Overlaps,
}

impl Warmlane {
    pub fn new() -> Self {
        let index = Mutex::new(Box::new(RunIndex::new()) as Box<dyn CacheIndex>);
        Self { index, hashes: Vec::new(), overlaps: Overlaps::default() }
    }
}

impl Contender for Warmlane {
    const NAME: &str = "Warmlane";
    type Query = Vec<u64>;
    type Event = CacheEvent;

    fn query(contents: &[u64]) -> Vec<u64> {
        contents.into()
    }

    fn event(_: usize, event: &Event) -> CacheEvent {
        event.for_warmlane()
    }

    /// The peers look up unchained hashes, so chaining them is charged to Warmlane, and as a
    /// pass of its own, though the router does it while it hashes the tokens.
    fn before_lookup(&mut self, contents: &Vec<u64>) {
        self.hashes.clear();
        self.hashes.extend(chain(contents.iter().copied()));
    }

    fn lookup(&mut self, _: &mut Vec<u64>) {
        self.index.lock().lookup(&self.hashes, &mut self.overlaps);
    }

    fn answered(&self, expected: &[u32]) -> bool {
        let rest = expected.strip_prefix(self.overlaps.device());
        rest.is_some_and(|rest| rest.iter().all(|&blocks| blocks == 0))
    }

    fn apply(&mut self, worker: usize, batch: &mut Vec<CacheEvent>) {
        self.index.lock().apply(Slot::new(worker as u32), batch);
    }
}
