//! Feeds one rank from its engine's event socket.

use std::sync::Arc;

use tokio::sync::watch;
use warmlane_fleet::{Rank, StreamNews};
use warmlane_kv_events::{Batch, Cursor, Notice, Reset, Sink, Source, follow};

use super::Task;

/// Follows a rank's events until it is dropped.
pub(super) struct Follower {
    caught_up: watch::Receiver<bool>,
    _task: Task,
}

impl Follower {
    /// `None` for a rank without events.
    pub(super) fn start(rank: Arc<Rank>) -> Option<Self> {
        let socket = rank.socket()?;
        let mut source = Source::new(&socket.endpoint, rank.layout().engine());
        source.replay.clone_from(&socket.replay);
        source.topic.clone_from(&socket.topic);
        let feed = Feed { rank, caught_up: watch::Sender::new(false) };
        let caught_up = feed.caught_up.subscribe();
        Some(Self {
            caught_up,
            _task: Task::spawn(async move { match follow(source, &feed).await {} }),
        })
    }

    /// Completes once the socket is connected and its history has been read.
    pub(super) async fn caught_up(&mut self) {
        let _ = self.caught_up.wait_for(|caught_up| *caught_up).await;
    }
}

struct Feed {
    rank: Arc<Rank>,
    caught_up: watch::Sender<bool>,
}

impl Sink for Feed {
    fn batch(&self, batch: Batch, _: Cursor) {
        self.rank.apply(&batch.events, batch.block_size);
    }

    fn reset(&self, why: Reset) {
        let target = self.rank.target();
        tracing::info!(
            worker = target.worker(),
            dp_rank = target.dp_rank(),
            "index dropped: {why}"
        );
        self.rank.reset();
    }

    fn notice(&self, notice: Notice) {
        let target = self.rank.target();
        tracing::debug!(worker = target.worker(), dp_rank = target.dp_rank(), ?notice, "events");
        self.rank.hear(match notice {
            Notice::CaughtUp { .. } => {
                self.caught_up.send_replace(true);
                return;
            }
            Notice::Connected => StreamNews::Connected,
            Notice::Disconnected(why) => {
                self.caught_up.send_replace(false);
                StreamNews::Disconnected(why)
            }
            Notice::OtherTopic(topic) => StreamNews::OtherTopic(topic),
            Notice::Corrupt(error) => StreamNews::Corrupt(error.to_string()),
            Notice::Repaired { batches } => StreamNews::Repaired(batches),
            Notice::Lost { batches } => StreamNews::Lost(batches),
            // A failed replay does harm only when batches are lost, which has its own notice.
            _ => return,
        });
    }
}
