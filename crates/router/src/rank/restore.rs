//! Gives a new rank its index from the state folder, or else from a peer.
//!
//! A snapshot enters the index only after replay has shown that the engine is the process that it
//! was taken of, and still has every batch since.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::{JoinError, spawn_blocking};
use warmlane_core::{BlockSize, EngineKind};
use warmlane_kv_events::{Batch, Cursor, Notice, Reset, Sink, Source, follow};
use warmlane_replica::{LocalRank, Snapshot, StateError};
use warmlane_scheduler::ImportError;

use super::feed::Feed;
use super::replication::Replication;

pub(super) struct Restore<'a> {
    pub(super) feed: &'a Arc<Feed>,
    pub(super) source: &'a Source,
    /// Hears the news of the event socket's connection, which may keep a restore waiting.
    pub(super) sink: &'a dyn Sink,
}

/// Why a snapshot was not used.
#[derive(Debug, thiserror::Error)]
enum RestoreError {
    #[error(transparent)]
    Folder(#[from] StateError),
    #[cfg(feature = "nats")]
    #[error(transparent)]
    Peer(#[from] warmlane_replica::FetchError),
    #[error("the model has changed from {0:?}")]
    OtherModel(String),
    #[error("the engine has changed from {0}")]
    OtherEngine(EngineKind),
    #[error("{}", Reset::Restarted)]
    Restarted,
    #[error("{why}, and the block size has changed from {0}", why = Reset::Restarted)]
    OtherBlockSize(BlockSize),
    #[error(
        "replay does not answer, or no longer reaches back to the snapshot. Raise the engine's \
         buffer_steps, or lower --state-interval"
    )]
    Unverifiable,
    #[error("the snapshot is malformed: {0}")]
    Malformed(#[from] ImportError),
    #[error(transparent)]
    Interrupted(#[from] JoinError),
}

impl Restore<'_> {
    /// The place in the event stream to go on from, unless the start is a cold one.
    pub(super) async fn run(&self, replication: &Replication) -> Option<Cursor> {
        if let Some(saver) = replication.saver.clone() {
            let target = self.feed.target().clone();
            let loaded = spawn_blocking(move || saver.dir.load(&target)).await.ok()?;
            if let Some(cursor) = self.attempt("the state folder", loaded).await {
                return Some(cursor);
            }
        }
        #[cfg(feature = "nats")]
        if let Some(peers) = &replication.peers {
            return self.attempt("a peer", peers.link.fetch(self.feed.target()).await).await;
        }
        None
    }

    async fn attempt(
        &self,
        from: &str,
        found: Result<Option<Snapshot>, impl Into<RestoreError>>,
    ) -> Option<Cursor> {
        let (worker, dp_rank) = (self.feed.target().worker(), self.feed.target().dp_rank());
        let restored = match found.map_err(Into::into).transpose()? {
            Ok(snapshot) => self.import(snapshot).await,
            Err(error) => Err(error),
        };
        match &restored {
            Ok((_, blocks)) => {
                tracing::info!(worker, dp_rank, blocks, "index restored from {from}");
            }
            Err(why) => tracing::warn!(worker, dp_rank, "no warm start from {from}: {why}"),
        }
        restored.ok().map(|(cursor, _)| cursor)
    }

    /// Verifies and imports `snapshot`. Gives the place to go on from, and the number of blocks.
    async fn import(&self, snapshot: Snapshot) -> Result<(Cursor, usize), RestoreError> {
        let (then, now) = (snapshot.layout, self.feed.layout());
        if snapshot.model != self.feed.model {
            return Err(RestoreError::OtherModel(snapshot.model));
        }
        if then.engine() != now.engine() {
            return Err(RestoreError::OtherEngine(then.engine()));
        }
        self.verify(Cursor::new(snapshot.seq, snapshot.digest)).await.map_err(|why| match why {
            Reset::Restarted if then.block_size() != now.block_size() => {
                RestoreError::OtherBlockSize(then.block_size())
            }
            Reset::Restarted => RestoreError::Restarted,
            _ => RestoreError::Unverifiable,
        })?;
        let feed = self.feed.clone();
        let import = move || feed.import(&snapshot).map(|cursor| (cursor, snapshot.blocks()));
        Ok(spawn_blocking(import).await??)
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
    /// The channel has room for one verdict, so later ones are dropped.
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
