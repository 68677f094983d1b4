//! Dynamo's two trees: the single-threaded one, with no lock, and its default.

use anyhow::Result;
use dynamo_kv_router::protocols::{
    ExternalSequenceBlockHash, KvCacheEvent, KvCacheEventData, KvCacheRemoveData, KvCacheStoreData,
    KvCacheStoredBlockData,
};
use dynamo_kv_router::{
    ConcurrentRadixTreeCompressed, LocalBlockHash, OverlapScores, RadixTree, RouterEvent,
    SyncIndexer, ThreadPoolIndexer,
};
use tokio::runtime::{Builder, Runtime};

use super::contender::Contender;
use crate::fleet::Event;
use crate::workload::Block;

fn router_event(worker: usize, event: &Event) -> RouterEvent {
    let stored = |block: &Block| KvCacheStoredBlockData {
        block_hash: ExternalSequenceBlockHash(block.id),
        tokens_hash: LocalBlockHash(block.content),
        mm_extra_info: None,
    };
    let data = match event {
        Event::Stored { parent, blocks } => KvCacheEventData::Stored(KvCacheStoreData {
            parent_hash: parent.map(ExternalSequenceBlockHash),
            start_position: None,
            blocks: blocks.iter().map(stored).collect(),
        }),
        Event::Removed(ids) => KvCacheEventData::Removed(KvCacheRemoveData {
            block_hashes: ids.iter().copied().map(ExternalSequenceBlockHash).collect(),
        }),
    };
    RouterEvent::new(worker as u64, KvCacheEvent { event_id: 0, data, dp_rank: 0 })
}

/// What differs between the two.
pub trait Tree {
    const NAME: &str;

    fn find(&self, query: &mut Vec<LocalBlockHash>) -> OverlapScores;
    /// An event that it refuses shows as wrong answers.
    fn apply(&mut self, event: RouterEvent);
    fn wait_for_writes(&self) {}
}

pub struct Dynamo<T> {
    tree: T,
    answer: OverlapScores,
}

impl<T> Dynamo<T> {
    pub fn new(tree: T) -> Self {
        Self { tree, answer: OverlapScores::new() }
    }
}

impl<T: Tree> Contender for Dynamo<T> {
    const NAME: &str = T::NAME;
    type Query = Vec<LocalBlockHash>;
    type Event = RouterEvent;

    fn query(contents: &[u64]) -> Self::Query {
        contents.iter().copied().map(LocalBlockHash).collect()
    }

    fn event(worker: usize, event: &Event) -> RouterEvent {
        router_event(worker, event)
    }

    fn lookup(&mut self, query: &mut Self::Query) {
        self.answer = self.tree.find(query);
    }

    fn answered(&self, expected: &[u32]) -> bool {
        let mut missing: u32 = expected.iter().sum();
        for (worker, &score) in &self.answer.scores {
            if expected[worker.worker_id as usize] != score {
                return false;
            }
            missing -= score;
        }
        missing == 0
    }

    fn apply(&mut self, _: usize, batch: &mut Vec<RouterEvent>) {
        batch.drain(..).for_each(|event| self.tree.apply(event));
    }

    fn wait_for_writes(&mut self) {
        self.tree.wait_for_writes();
    }
}

impl Tree for RadixTree {
    const NAME: &str = "Dynamo, one thread";

    fn find(&self, query: &mut Vec<LocalBlockHash>) -> OverlapScores {
        self.find_matches(std::mem::take(query), false)
    }

    fn apply(&mut self, event: RouterEvent) {
        _ = self.apply_event(event);
    }
}

pub struct Concurrent {
    pool: ThreadPoolIndexer<ConcurrentRadixTreeCompressed>,
    runtime: Runtime,
}

impl Concurrent {
    pub fn new(block_size: usize) -> Result<Self> {
        // More writer threads would add CPU time, not save any.
        let pool =
            ThreadPoolIndexer::new(ConcurrentRadixTreeCompressed::new(), 1, block_size as u32);
        Ok(Self { pool, runtime: Builder::new_current_thread().build()? })
    }
}

impl Tree for Concurrent {
    const NAME: &str = "Dynamo, concurrent";

    fn find(&self, query: &mut Vec<LocalBlockHash>) -> OverlapScores {
        self.pool.backend().find_matches(query, false)
    }

    fn apply(&mut self, event: RouterEvent) {
        self.pool.enqueue_event(event).expect("its writer is running");
    }

    fn wait_for_writes(&self) {
        self.runtime.block_on(self.pool.flush_and_wait()).expect("its writer is running");
    }
}
