//! A rank's PUB socket and its replay socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::net::TcpListener;
use zeromq::{PubSocket, RouterSocket, Socket, SocketEvent, SocketRecv, SocketSend, ZmqMessage};

use super::event_log::{Batch, EventLog};

/// How long one reader can hold up the replay socket.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(10);

fn message(envelope: impl IntoIterator<Item = Bytes>, (seq, payload): Batch) -> ZmqMessage {
    let mut message = ZmqMessage::from(Bytes::copy_from_slice(&seq.to_be_bytes()));
    message.push_back(payload);
    let envelope: Vec<_> = envelope.into_iter().collect();
    for frame in envelope.into_iter().rev() {
        message.push_front(frame);
    }
    message
}

/// Opens the PUB socket, and returns the task that feeds it.
pub(super) async fn publish(
    log: Arc<EventLog>,
    listener: TcpListener,
) -> io::Result<impl Future<Output = ()>> {
    let mut socket = PubSocket::new();
    let mut monitor = socket.monitor();
    socket.bind_listener(listener.into_std()?).await.map_err(io::Error::other)?;
    let outbox = log.take_receiver();
    Ok(async move {
        let Some(mut outbox) = outbox else { return };
        let mut peers = foldhash::HashSet::default();
        loop {
            tokio::select! {
                Some(batch) = outbox.recv() => {
                    let _ = socket.send(message([log.topic.clone()], batch)).await;
                }
                Some(event) = monitor.next() => {
                    match event {
                        SocketEvent::Accepted(_, peer) => peers.insert(peer),
                        SocketEvent::Disconnected(peer) => peers.remove(&peer),
                        _ => continue,
                    };
                    log.set_subscribers(peers.len());
                }
                else => return,
            }
        }
    })
}

/// Opens the replay socket, and returns the task that answers it.
pub(super) async fn replay(
    log: Arc<EventLog>,
    listener: TcpListener,
) -> io::Result<impl Future<Output = ()>> {
    let mut socket = RouterSocket::new();
    socket.bind_listener(listener.into_std()?).await.map_err(io::Error::other)?;
    Ok(async move {
        while let Ok(request) = socket.recv().await {
            let Ok([peer, _, start]) = <[Bytes; 3]>::try_from(request.into_vec()) else { continue };
            let Ok(start) = start[..].try_into().map(u64::from_be_bytes) else { continue };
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
