//! Feeds one rank from its snapshot, its engine's event socket and the other replicas.

use std::sync::Arc;

use tokio::sync::watch;
use warmlane_fleet::{Rank, StreamNews};
use warmlane_kv_events::{Batch, Cursor, Notice, Reset, Sink, Source, follow};
use warmlane_replica::Attachment;

use super::feed::Feed;
use super::replication::Replication;
use super::restore::Restore;
use crate::task::Task;

/// Keeps a rank up to date until it is dropped.
pub(crate) struct Follower {
    stage: watch::Receiver<Stage>,
    _attachment: Option<Attachment>,
    _task: Option<Task>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Restoring,
    Behind,
    CaughtUp,
}

impl Follower {
    pub(crate) fn start(rank: Arc<Rank>, model: &str, replication: &Arc<Replication>) -> Self {
        let feed = Arc::new(Feed::new(rank, model));
        let _attachment = replication.replica().map(|replica| replica.attach(feed.clone()));
        // Without events there is no task, and the dropped sender ends every wait.
        let (sender, stage) = watch::channel(Stage::Restoring);
        let _task = source_of(&feed.rank).map(|source| {
            Task::spawn(Listener { feed, stage: sender }.run(source, replication.clone()))
        });
        Self { stage, _attachment, _task }
    }

    /// Completes once any snapshot has been imported or refused, or the event socket is found to be
    /// away.
    pub(crate) async fn restored(&mut self) {
        let _ = self.stage.wait_for(|stage| *stage != Stage::Restoring).await;
    }

    /// Completes once the socket is connected and its history has been read.
    pub(crate) async fn caught_up(&mut self) {
        let _ = self.stage.wait_for(|stage| *stage == Stage::CaughtUp).await;
    }
}

fn source_of(rank: &Rank) -> Option<Source> {
    let socket = rank.socket()?;
    let mut source = Source::new(&socket.endpoint, rank.layout().engine());
    source.replay.clone_from(&socket.replay);
    source.topic.clone_from(&socket.topic);
    Some(source)
}

struct Listener {
    feed: Arc<Feed>,
    stage: watch::Sender<Stage>,
}

impl Listener {
    async fn run(self, mut source: Source, replication: Arc<Replication>) {
        if self.feed.can_resume() {
            let restore = Restore { feed: &self.feed, source: &source, sink: &self };
            source.resume = restore.run(&replication).await;
            if let Some(saver) = &replication.saver {
                saver.watch(&self.feed);
            }
        } else if replication.saver.is_some() {
            let target = self.feed.rank.target();
            tracing::warn!(
                worker = target.worker(),
                dp_rank = target.dp_rank(),
                "its index is not saved, as only replay can verify a snapshot. Give the engine a \
                 replay_endpoint"
            );
        }
        self.stage.send_replace(Stage::Behind);
        match self.feed.events.run(follow(source, &self)).await {}
    }
}

impl Sink for Listener {
    fn batch(&self, batch: Batch, cursor: Cursor) {
        self.feed.apply(&batch, cursor);
    }

    fn reset(&self, why: Reset) {
        let target = self.feed.rank.target();
        tracing::info!(
            worker = target.worker(),
            dp_rank = target.dp_rank(),
            "index dropped: {why}"
        );
        self.feed.reset();
    }

    fn notice(&self, notice: Notice) {
        let target = self.feed.rank.target();
        tracing::debug!(worker = target.worker(), dp_rank = target.dp_rank(), ?notice, "events");
        self.feed.rank.hear(match notice {
            Notice::CaughtUp { .. } => {
                self.stage.send_replace(Stage::CaughtUp);
                return;
            }
            Notice::Connected => StreamNews::Connected,
            Notice::Disconnected(why) => {
                self.stage.send_replace(Stage::Behind);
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
