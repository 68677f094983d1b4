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

fn local_hashes(contents: &[u64]) -> Vec<LocalBlockHash> {
    contents.iter().copied().map(LocalBlockHash).collect()
}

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

fn agree(answer: &OverlapScores, expected: &[u32]) -> bool {
    let mut missing: u32 = expected.iter().sum();
    for (worker, &score) in &answer.scores {
        if expected[worker.worker_id as usize] != score {
            return false;
        }
        missing -= score;
    }
    missing == 0
}

pub struct Radix {
    tree: RadixTree,
    answer: OverlapScores,
}

impl Radix {
    pub fn new() -> Self {
        Self { tree: RadixTree::new(), answer: OverlapScores::new() }
    }
}

impl Contender for Radix {
    const NAME: &str = "Dynamo, one thread";
    type Query = Vec<LocalBlockHash>;
    type Event = RouterEvent;

    fn query(contents: &[u64]) -> Self::Query {
        local_hashes(contents)
    }

    fn event(worker: usize, event: &Event) -> RouterEvent {
        router_event(worker, event)
    }

    fn lookup(&mut self, query: &mut Self::Query) {
        self.answer = self.tree.find_matches(std::mem::take(query), false);
    }

    fn answered(&self, expected: &[u32]) -> bool {
        agree(&self.answer, expected)
    }

    fn apply(&mut self, _: usize, batch: &mut Vec<RouterEvent>) {
        // An event that it refuses shows as wrong answers.
        batch.drain(..).for_each(|event| _ = self.tree.apply_event(event));
    }
}

pub struct Concurrent {
    pool: ThreadPoolIndexer<ConcurrentRadixTreeCompressed>,
    runtime: Runtime,
    answer: OverlapScores,
}

impl Concurrent {
    pub fn new(block_size: usize) -> Result<Self> {
        // More writer threads would add CPU time, not save any.
        let pool =
            ThreadPoolIndexer::new(ConcurrentRadixTreeCompressed::new(), 1, block_size as u32);
        let runtime = Builder::new_current_thread().build()?;
        Ok(Self { pool, runtime, answer: OverlapScores::new() })
    }
}

impl Contender for Concurrent {
    const NAME: &str = "Dynamo, concurrent";
    type Query = Vec<LocalBlockHash>;
    type Event = RouterEvent;

    fn query(contents: &[u64]) -> Self::Query {
        local_hashes(contents)
    }

    fn event(worker: usize, event: &Event) -> RouterEvent {
        router_event(worker, event)
    }

    fn lookup(&mut self, query: &mut Self::Query) {
        self.answer = self.pool.backend().find_matches(query, false);
    }

    fn answered(&self, expected: &[u32]) -> bool {
        agree(&self.answer, expected)
    }

    fn apply(&mut self, _: usize, batch: &mut Vec<RouterEvent>) {
        for event in batch.drain(..) {
            self.pool.enqueue_event(event).expect("its writer is running");
        }
    }

    fn settle(&mut self) {
        self.runtime.block_on(self.pool.flush_and_wait()).expect("its writer is running");
    }
}
