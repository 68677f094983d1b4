//! `kv-index`, through its calls that allocate least.

use anyhow::{Result, ensure};
use kv_index::{ChainBlockMap, ChainIndex, ContentHash, SequenceHash, StoredBlock};

use super::contender::Contender;
use crate::fleet::Event;
use crate::workload::Block;

pub struct KvIndex {
    index: ChainIndex,
    maps: Vec<ChainBlockMap>,
    scores: Vec<u32>,
}

pub enum KvEvent {
    Stored(Option<SequenceHash>, Vec<StoredBlock>),
    Removed(Vec<SequenceHash>),
}

impl KvIndex {
    pub fn new(workers: usize) -> Result<Self> {
        let index = ChainIndex::with_max_workers(workers);
        for worker in 0..workers {
            let id = index.intern_worker(&worker.to_string())?;
            ensure!(id as usize == worker, "kv-index did not number its workers in order");
        }
        let maps = (0..workers).map(|_| ChainBlockMap::default()).collect();
        Ok(Self { index, maps, scores: vec![0; workers] })
    }
}

impl Contender for KvIndex {
    const NAME: &str = "kv-index";
    type Query = Vec<u64>;
    type Event = KvEvent;

    fn query(contents: &[u64]) -> Vec<u64> {
        contents.into()
    }

    fn event(_: usize, event: &Event) -> KvEvent {
        let stored = |block: &Block| StoredBlock {
            seq_hash: SequenceHash(block.id),
            content_hash: ContentHash(block.content),
        };
        match event {
            Event::Stored { parent, blocks } => {
                KvEvent::Stored(parent.map(SequenceHash), blocks.iter().map(stored).collect())
            }
            Event::Removed(ids) => {
                KvEvent::Removed(ids.iter().copied().map(SequenceHash).collect())
            }
        }
    }

    fn lookup(&mut self, contents: &mut Vec<u64>) {
        self.scores.fill(0);
        let report = |worker, score| self.scores[worker as usize] = score;
        self.index.score_into(contents, |&content| content, false, report);
    }

    fn answered(&self, expected: &[u32]) -> bool {
        self.scores == expected
    }

    fn apply(&mut self, worker: usize, batch: &mut Vec<KvEvent>) {
        let (map, worker) = (&mut self.maps[worker], worker as u32);
        for event in batch {
            match event {
                // A store that it refuses shows as wrong answers.
                KvEvent::Stored(parent, blocks) => {
                    _ = self.index.apply_stored(worker, blocks, *parent, map);
                }
                KvEvent::Removed(ids) => self.index.apply_removed(worker, ids, map),
            }
        }
    }
}
