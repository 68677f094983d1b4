//! Runs a follower, and keeps what it says.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use warmlane_core::CacheEvent;
use warmlane_kv_events::{Batch, Cursor, Notice, Reset, Sink, Source, follow};

#[derive(Clone, Debug, Default)]
pub(crate) struct Heard {
    /// The batches since the last reset.
    pub(crate) batches: Vec<(Batch, Cursor)>,
    pub(crate) resets: Vec<Reset>,
    pub(crate) notices: Vec<Notice>,
}

impl Heard {
    /// The marks that [`Engine`](crate::engine::Engine) put in the batches.
    pub(crate) fn marks(&self) -> Vec<u64> {
        let mark = |(batch, _): &(Batch, _)| match &batch.events[..] {
            [CacheEvent::Removed { blocks, .. }] => Some(blocks[0].to_bits()),
            _ => None,
        };
        self.batches.iter().filter_map(mark).collect()
    }

    pub(crate) fn count(&self, notice: &Notice) -> usize {
        self.notices.iter().filter(|other| *other == notice).count()
    }
}

#[derive(Default)]
struct Recorder(Mutex<Heard>);

impl Sink for Recorder {
    fn batch(&self, batch: Batch, cursor: Cursor) {
        self.0.lock().batches.push((batch, cursor));
    }

    fn reset(&self, why: Reset) {
        let mut heard = self.0.lock();
        heard.batches.clear();
        heard.resets.push(why);
    }

    fn notice(&self, notice: Notice) {
        self.0.lock().notices.push(notice);
    }
}

pub(crate) struct Follower {
    recorder: Arc<Recorder>,
    task: JoinHandle<()>,
}

impl Follower {
    pub(crate) fn start(source: Source) -> Self {
        let recorder = Arc::new(Recorder::default());
        let sink = Arc::clone(&recorder);
        let task = tokio::spawn(async move { match follow(source, &*sink).await {} });
        Self { recorder, task }
    }

    pub(crate) async fn until(&self, done: impl Fn(&Heard) -> bool) -> Heard {
        let start = Instant::now();
        loop {
            let heard = self.recorder.0.lock().clone();
            if done(&heard) {
                return heard;
            }
            assert!(start.elapsed() < Duration::from_secs(30), "gave up waiting: {heard:?}");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    pub(crate) async fn has(&self, marks: impl IntoIterator<Item = u64>) -> Heard {
        let marks: Vec<u64> = marks.into_iter().collect();
        self.until(|heard| heard.marks() == marks).await
    }

    pub(crate) async fn noticed(&self, notice: Notice) -> Heard {
        self.until(|heard| heard.notices.contains(&notice)).await
    }

    /// Waits for a failure of either socket whose reason holds `cause`.
    pub(crate) async fn failed(&self, cause: &str) -> Heard {
        let names_it = |notice: &Notice| matches!(notice, Notice::Disconnected(why) | Notice::ReplayFailed(why) if why.contains(cause));
        self.until(|heard| heard.notices.iter().any(names_it)).await
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}
