//! A rank's PUB socket and its replay socket.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use zeromq::{PubSocket, RouterSocket, Socket, SocketEvent, SocketRecv, SocketSend, ZmqMessage};

use super::ServerConfig;
use super::rank::Rank;

/// Batches that wait for the socket. As in the engines, later ones are lost.
const HIGH_WATER_MARK: usize = 100_000;
const MAX_REPLAY_BYTES: usize = 64 << 20;
/// How long one reader can hold up the replay socket.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(10);

type Batch = (u64, Bytes);

#[derive(Default)]
struct Kept {
    batches: VecDeque<Batch>,
    bytes: usize,
    next_seq: u64,
}

/// Numbers a rank's batches and keeps the latest.
pub(super) struct EventLog {
    topic: Bytes,
    /// The releases that send arrays leave the topic out of a replay.
    topic_in_replay: bool,
    capacity: usize,
    kept: Mutex<Kept>,
    outbox: mpsc::Sender<Batch>,
    unclaimed: Mutex<Option<mpsc::Receiver<Batch>>>,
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
            unclaimed: Mutex::new(Some(receiver)),
        }
    }

    pub(super) fn append(&self, payload: Bytes, publish: bool) {
        let mut kept = self.kept.lock();
        let batch = (kept.next_seq, payload);
        if publish {
            let _ = self.outbox.try_send(batch.clone());
        }
        kept.next_seq += 1;
        kept.bytes += batch.1.len();
        kept.batches.push_back(batch);
        while (kept.batches.len() > self.capacity || kept.bytes > MAX_REPLAY_BYTES)
            && let Some((_, oldest)) = kept.batches.pop_front()
        {
            kept.bytes -= oldest.len();
        }
    }

    fn since(&self, start: u64) -> Vec<Batch> {
        let batches = &self.kept.lock().batches;
        batches.range(batches.partition_point(|(seq, _)| *seq < start)..).cloned().collect()
    }
}

fn message(envelope: impl IntoIterator<Item = Bytes>, (seq, payload): Batch) -> ZmqMessage {
    let mut message = ZmqMessage::from(Bytes::copy_from_slice(&seq.to_be_bytes()));
    message.push_back(payload);
    let envelope: Vec<_> = envelope.into_iter().collect();
    envelope.into_iter().rev().for_each(|frame| message.push_front(frame));
    message
}

/// Opens the PUB socket, and returns the task that feeds it.
pub(super) async fn publish(
    rank: Arc<Rank>,
    listener: TcpListener,
) -> io::Result<impl Future<Output = ()>> {
    let mut socket = PubSocket::new();
    let mut monitor = socket.monitor();
    socket.bind_listener(listener.into_std()?).await.map_err(io::Error::other)?;
    let outbox = rank.log.unclaimed.lock().take();
    Ok(async move {
        let Some(mut outbox) = outbox else { return };
        let mut peers = foldhash::HashSet::default();
        loop {
            tokio::select! {
                Some(batch) = outbox.recv() => {
                    let _ = socket.send(message([rank.log.topic.clone()], batch)).await;
                }
                Some(event) = monitor.next() => {
                    match event {
                        SocketEvent::Accepted(_, peer) => peers.insert(peer),
                        SocketEvent::Disconnected(peer) => peers.remove(&peer),
                        _ => continue,
                    };
                    rank.subscribers.store(peers.len(), Ordering::Relaxed);
                }
                else => return,
            }
        }
    })
}

/// Opens the replay socket, and returns the task that answers it.
pub(super) async fn replay(
    rank: Arc<Rank>,
    listener: TcpListener,
) -> io::Result<impl Future<Output = ()>> {
    let mut socket = RouterSocket::new();
    socket.bind_listener(listener.into_std()?).await.map_err(io::Error::other)?;
    Ok(async move {
        while let Ok(request) = socket.recv().await {
            let Ok([peer, _, start]) = <[Bytes; 3]>::try_from(request.into_vec()) else { continue };
            let Ok(start) = start[..].try_into().map(u64::from_be_bytes) else { continue };
            let log = &rank.log;
            let kept = log.since(start).into_iter().map(|batch| (log.topic.clone(), batch));
            let answer = async {
                for (topic, batch) in kept.chain([(Bytes::new(), (u64::MAX, Bytes::new()))]) {
                    let topic = log.topic_in_replay.then_some(topic);
                    let envelope = [peer.clone(), Bytes::new()].into_iter().chain(topic);
                    if socket.send(message(envelope, batch)).await.is_err() {
                        break;
                    }
                }
            };
            let _ = tokio::time::timeout(REPLAY_TIMEOUT, answer).await;
        }
    })
}
