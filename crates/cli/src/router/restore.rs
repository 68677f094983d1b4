//! Gives a new rank its index from the state folder, or else from a peer.
//!
//! A snapshot enters the index only after replay has shown that the engine is the process that it
//! was taken of, and still has every batch since.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use warmlane_kv_events::{Batch, Cursor, Notice, Reset, Sink, Source, follow};
use warmlane_replica::{LocalRank, Snapshot};

use super::feed::Feed;
use super::replication::Replication;

pub(super) struct Restore<'a> {
    pub(super) feed: &'a Arc<Feed>,
    pub(super) source: &'a Source,
    /// Hears the news of the event socket's connection, which may keep a restore waiting.
    pub(super) sink: &'a dyn Sink,
}

impl Restore<'_> {
    /// The place in the event stream to go on from, unless the start is a cold one.
    pub(super) async fn run(&self, replication: &Replication) -> Option<Cursor> {
        if let Some(saver) = replication.saver.clone() {
            let target = self.feed.target().clone();
            let loaded = spawn_blocking(move || saver.dir.load(&target)).await.ok()?;
            if let Some(cursor) = self.attempt("the state folder", loaded.map_err(Into::into)).await
            {
                return Some(cursor);
            }
        }
        let fetched = replication.link.as_ref()?.fetch(self.feed.target()).await;
        self.attempt("a peer", fetched.map_err(Into::into)).await
    }

    async fn attempt(&self, from: &str, found: anyhow::Result<Option<Snapshot>>) -> Option<Cursor> {
        let (worker, dp_rank) = (self.feed.target().worker(), self.feed.target().dp_rank());
        let restored = match found.transpose()? {
            Ok(snapshot) => self.import(snapshot).await,
            Err(error) => Err(error),
        };
        match &restored {
            Ok((_, blocks)) => {
                tracing::info!(worker, dp_rank, blocks, "index restored from {from}")
            }
            Err(why) => tracing::warn!(worker, dp_rank, "no warm start from {from}: {why:#}"),
        }
        restored.ok().map(|(cursor, _)| cursor)
    }

    /// Also gives the number of blocks.
    async fn import(&self, snapshot: Snapshot) -> anyhow::Result<(Cursor, usize)> {
        let (model, then, now) = (&snapshot.model, snapshot.layout, self.feed.layout());
        ensure!(*model == self.feed.model, "the model has changed from {model:?}");
        ensure!(then.engine() == now.engine(), "the engine has changed from {}", then.engine());
        self.verify(Cursor::new(snapshot.seq, snapshot.digest)).await.map_err(|why| match why {
            Reset::Restarted if then.block_size() != now.block_size() => {
                anyhow!("{why}, and the block size has changed from {}", then.block_size())
            }
            Reset::Restarted => anyhow!("{why}"),
            _ => anyhow!(
                "replay does not answer, or no longer reaches back to the snapshot. Raise the \
                 engine's buffer_steps, or lower --state-interval"
            ),
        })?;
        let feed = self.feed.clone();
        let import = move || feed.import(&snapshot).map(|cursor| (cursor, snapshot.blocks()));
        spawn_blocking(import).await?.context("the snapshot is malformed")
    }

    /// Follows the stream from `cursor` just until it either goes on or is reset.
    async fn verify(&self, cursor: Cursor) -> Result<(), Reset> {
        let mut source = self.source.clone();
        source.resume = Some(cursor);
        let (first_verdict, mut verdict) = mpsc::channel(1);
        let trial = Trial { first_verdict, sink: self.sink };
        tokio::select! {
            biased;
            verdict = verdict.recv() => verdict.unwrap_or(Err(Reset::Unverifiable)),
            never = follow(source, &trial) => match never {},
        }
    }
}

struct Trial<'a> {
    /// It has room for one.
    first_verdict: mpsc::Sender<Result<(), Reset>>,
    sink: &'a dyn Sink,
}

impl Sink for Trial<'_> {
    fn batch(&self, _: Batch, _: Cursor) {
        let _ = self.first_verdict.try_send(Ok(()));
    }

    fn reset(&self, why: Reset) {
        let _ = self.first_verdict.try_send(Err(why));
    }

    fn notice(&self, notice: Notice) {
        match notice {
            Notice::CaughtUp { .. } => _ = self.first_verdict.try_send(Ok(())),
            Notice::Connected | Notice::Disconnected(_) => self.sink.notice(notice),
            _ => {}
        }
    }
}
