//! A rank's event batches, between the engine that makes them and the sockets that send them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::config::ServerConfig;

/// The most batches that wait for the PUB socket. As in the engines, later ones are lost.
const HIGH_WATER_MARK: usize = 100_000;
const MAX_REPLAY_BYTES: usize = 64 << 20;

/// A sequence number and a payload.
pub(super) type Batch = (u64, Bytes);

#[derive(Default)]
struct ReplayBuffer {
    batches: VecDeque<Batch>,
    bytes: usize,
    next_seq: u64,
}

/// Numbers a rank's batches and keeps the latest.
pub(super) struct EventLog {
    pub(super) topic: Bytes,
    /// The releases that send arrays leave the topic out of a replay.
    pub(super) topic_in_replay: bool,
    capacity: usize,
    kept: Mutex<ReplayBuffer>,
    outbox: mpsc::Sender<Batch>,
    /// The other end of `outbox`, until the publisher takes it.
    receiver: Mutex<Option<mpsc::Receiver<Batch>>>,
    subscribers: AtomicUsize,
}

impl EventLog {
    pub(super) fn new(config: &ServerConfig) -> Self {
        let (outbox, receiver) = mpsc::channel(HIGH_WATER_MARK);
        Self {
            topic: config.topic.clone().into(),
            topic_in_replay: !config.array_events,
            capacity: config.replay_batches,
            kept: Mutex::default(),
            outbox,
            receiver: Mutex::new(Some(receiver)),
            subscribers: AtomicUsize::new(0),
        }
    }

    pub(super) fn take_receiver(&self) -> Option<mpsc::Receiver<Batch>> {
        self.receiver.lock().take()
    }

    pub(super) fn subscribers(&self) -> usize {
        self.subscribers.load(Ordering::Relaxed)
    }

    pub(super) fn set_subscribers(&self, count: usize) {
        self.subscribers.store(count, Ordering::Relaxed);
    }

    /// Keeps a batch for replay, and queues it for the PUB socket. The rank calls this under its
    /// own lock, so batches are queued in the order of their numbers.
    pub(super) fn publish(&self, payload: Bytes) {
        let seq = self.keep(payload.clone());
        let _ = self.outbox.try_send((seq, payload));
    }

    /// Keeps a batch for replay only, and returns its number.
    pub(super) fn keep(&self, payload: Bytes) -> u64 {
        let mut kept = self.kept.lock();
        let seq = kept.next_seq;
        let batch = (seq, payload);
        kept.next_seq += 1;
        kept.bytes += batch.1.len();
        kept.batches.push_back(batch);
        while (kept.batches.len() > self.capacity || kept.bytes > MAX_REPLAY_BYTES)
            && let Some((_, oldest)) = kept.batches.pop_front()
        {
            kept.bytes -= oldest.len();
        }
        seq
    }

    pub(super) fn since(&self, start: u64) -> Vec<Batch> {
        let batches = &self.kept.lock().batches;
        batches.range(batches.partition_point(|(seq, _)| *seq < start)..).cloned().collect()
    }
}
