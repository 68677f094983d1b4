//! An engine's two sockets, served by an independent ZeroMQ implementation.
//!
//! Each sits behind a relay that keeps its port through restarts, and can cut or stall it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use warmlane_core::EngineKind;
use warmlane_kv_events::Source;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use crate::fixtures::{pack, removal};

const ANY_PORT: &str = "tcp://127.0.0.1:0";
/// How a subscription to every topic ends a follower's handshake.
const SUBSCRIPTION: &[u8] = &[0, 1, 1];

/// A batch that tests can tell from others by `mark`.
pub(crate) fn marked(mark: u64) -> Vec<u8> {
    pack(&[removal(&[mark], json!({}))])
}

fn message(frames: &[&[u8]]) -> ZmqMessage {
    let mut message = ZmqMessage::from(frames[0].to_vec());
    frames[1..].iter().for_each(|frame| message.push_back(frame.to_vec().into()));
    message
}

/// What the replay socket holds, and how it behaves.
#[derive(Default)]
pub(crate) struct Buffer {
    pub(crate) batches: Vec<(u64, Vec<u8>)>,
    /// Replies lack the topic, as up to vLLM 0.23.
    pub(crate) old_shape: bool,
    /// The next answers stop after this many replies, without an end marker.
    pub(crate) break_off: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
struct Lines {
    cuts: u32,
    stalls: u32,
    subscribed: u32,
    open: u32,
}

pub(crate) struct Engine {
    pub(crate) source: Source,
    pub(crate) buffer: Arc<Mutex<Buffer>>,
    publisher: PubSocket,
    next: u64,
    lines: watch::Sender<Lines>,
    _tasks: JoinSet<()>,
}

impl Engine {
    pub(crate) async fn start() -> Self {
        let (mut publisher, mut router) = (PubSocket::new(), RouterSocket::new());
        let bound = [publisher.bind(ANY_PORT).await.unwrap(), router.bind(ANY_PORT).await.unwrap()];
        let (buffer, lines) = (Arc::default(), watch::Sender::new(Lines::default()));
        let mut tasks = JoinSet::new();
        tasks.spawn(serve_replay(router, Arc::clone(&buffer)));

        let mut endpoints = Vec::new();
        for (inner, stallable) in bound.iter().zip([true, false]) {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            endpoints.push(format!("tcp://{}", listener.local_addr().unwrap()));
            let inner = inner.to_string().replace("tcp://", "");
            tasks.spawn(relay(listener, inner, lines.clone(), stallable));
        }
        let mut source = Source::new(&endpoints[0], EngineKind::Vllm);
        source.replay = endpoints.pop();
        Self { source, buffer, publisher, next: 0, lines, _tasks: tasks }
    }

    pub(crate) fn without_replay(&self) -> Source {
        Source::new(&self.source.endpoint, EngineKind::Vllm)
    }

    /// Waits until the publisher has had its `nth` subscriber.
    pub(crate) async fn subscribed(&self, nth: u32) {
        self.wait(|lines| lines.subscribed >= nth).await;
        // The publisher's own task, on this same thread, has yet to read the subscription.
        for _ in 0..5 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub(crate) async fn all_closed(&self) {
        self.wait(|lines| lines.open == 0).await;
    }

    async fn wait(&self, done: impl FnMut(&Lines) -> bool) {
        let mut lines = self.lines.subscribe();
        tokio::time::timeout(Duration::from_secs(30), lines.wait_for(done)).await.unwrap().unwrap();
    }

    /// Publishes batches that only replay will have.
    pub(crate) fn lose(&mut self, marks: impl IntoIterator<Item = u64>) {
        for mark in marks {
            self.keep(marked(mark));
        }
    }

    pub(crate) async fn publish(&mut self, marks: impl IntoIterator<Item = u64>) {
        for mark in marks {
            self.publish_payload(marked(mark)).await;
        }
    }

    pub(crate) async fn publish_payload(&mut self, payload: Vec<u8>) {
        let seq = self.keep(payload.clone());
        self.send(&[b"kv", &seq.to_be_bytes(), &payload]).await;
    }

    pub(crate) async fn send(&mut self, frames: &[&[u8]]) {
        self.publisher.send(message(frames)).await.unwrap();
    }

    fn keep(&mut self, payload: Vec<u8>) -> u64 {
        self.buffer.lock().batches.push((self.next, payload));
        self.next += 1;
        self.next - 1
    }

    /// Drops all but the last `kept` batches from the replay buffer.
    pub(crate) fn keep_only(&self, kept: u64) {
        self.buffer.lock().batches.retain(|(seq, _)| seq + kept >= self.next);
    }

    /// Becomes a new process. Connections stay as they are.
    pub(crate) fn restart(&mut self) {
        self.next = 0;
        self.buffer.lock().batches.clear();
    }

    /// Closes every connection.
    pub(crate) fn cut(&self) {
        self.lines.send_modify(|lines| lines.cuts += 1);
    }

    /// Leaves the event socket's connections open, but dead.
    pub(crate) fn stall(&self) {
        self.lines.send_modify(|lines| lines.stalls += 1);
    }
}

async fn serve_replay(mut router: RouterSocket, buffer: Arc<Mutex<Buffer>>) {
    loop {
        let Ok(request) = router.recv().await else { continue };
        let [peer, empty, from] = &request.into_vec()[..] else { panic!("not a replay request") };
        assert!(empty.is_empty());
        let from = u64::from_be_bytes(from[..].try_into().unwrap());
        let (mut replies, old_shape, limit) = {
            let mut buffer = buffer.lock();
            (buffer.batches.clone(), buffer.old_shape, buffer.break_off.pop())
        };
        replies.retain(|(seq, _)| *seq >= from);
        replies.push((u64::MAX, Vec::new()));
        for (seq, payload) in replies.iter().take(limit.unwrap_or(usize::MAX)) {
            let (topic, seq) = (if *seq == u64::MAX { "" } else { "kv" }, seq.to_be_bytes());
            let mut frames: Vec<&[u8]> = vec![peer, b"", topic.as_bytes(), &seq, payload];
            if old_shape {
                frames.remove(2);
            }
            // The follower may have hung up on an answer that it no longer needs.
            _ = router.send(message(&frames)).await;
        }
    }
}

async fn relay(listener: TcpListener, inner: String, lines: watch::Sender<Lines>, stallable: bool) {
    let mut connections = JoinSet::new();
    while let Ok((outer, _)) = listener.accept().await {
        let (inner, lines) = (TcpStream::connect(&inner).await.unwrap(), lines.clone());
        connections.spawn(async move {
            lines.send_modify(|lines| lines.open += 1);
            _ = carry(outer, inner, &lines, stallable).await;
            lines.send_modify(|lines| lines.open -= 1);
        });
    }
}

async fn carry(
    mut outer: TcpStream,
    mut inner: TcpStream,
    lines: &watch::Sender<Lines>,
    stallable: bool,
) -> std::io::Result<()> {
    outer.set_nodelay(true)?;
    inner.set_nodelay(true)?;
    let (start, mut changes) = (*lines.borrow(), lines.subscribe());
    let (mut up, mut down) = (vec![0; 1 << 10], vec![0; 1 << 16]);
    while lines.borrow().cuts == start.cuts {
        let stalled = stallable && lines.borrow().stalls != start.stalls;
        tokio::select! {
            biased;
            _ = changes.changed() => {}
            read = outer.read(&mut up) => {
                let bytes = match read? { 0 => break, read => &up[..read] };
                inner.write_all(bytes).await?;
                if stallable && bytes.ends_with(SUBSCRIPTION) {
                    lines.send_modify(|lines| lines.subscribed += 1);
                }
            }
            read = inner.read(&mut down), if !stalled => match read? {
                0 => break,
                read => outer.write_all(&down[..read]).await?,
            },
        }
    }
    Ok(())
}
