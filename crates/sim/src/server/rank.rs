//! One data-parallel rank: the engine model on the wall clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use warmlane_core::{BlockSize, Namespace, PoolRole, hash_blocks};

use super::ServerConfig;
use super::events::Encoder;
use super::publisher::EventLog;
use super::rig::Rig;
use crate::engine::{Engine, Job, JobId, Report, TooLarge};

/// Steps that are quicker than the runtime's timer are reported together.
const TICK: Duration = Duration::from_millis(1);

/// A prompt, followed by the output that it will get.
pub(super) struct Sequence {
    pub(super) tokens: Vec<u32>,
    /// The adapter's number, from 1, and its name.
    pub(super) lora: Option<(usize, String)>,
    pub(super) salt: Option<String>,
    pub(super) progress: watch::Sender<Progress>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) cached_tokens: u32,
    pub(super) output_tokens: u32,
}

pub(super) struct Load {
    pub(super) running: usize,
    pub(super) waiting: usize,
    pub(super) busy_blocks: usize,
}

struct State {
    engine: Engine<Arc<Sequence>>,
    encoder: Option<Encoder>,
}

pub(super) struct Rank {
    index: u32,
    /// The size of a cached block; `None` with prefix caching off.
    cached_block: Option<BlockSize>,
    started: Instant,
    state: Mutex<State>,
    rescheduled: Notify,
    rig: Arc<Rig>,
    pub(super) log: EventLog,
    pub(super) subscribers: AtomicUsize,
}

impl Rank {
    pub(super) fn new(index: u32, config: &ServerConfig, rig: &Arc<Rig>) -> Self {
        let engine = Engine::new(config.profile, config.block_size, config.kv_tokens, Some(TICK));
        let encoder = config.events.then(|| Encoder::new(config, index));
        Self {
            index,
            cached_block: config.prefix_caching.then_some(config.block_size),
            started: Instant::now(),
            state: Mutex::new(State { engine, encoder }),
            rescheduled: Notify::new(),
            rig: Arc::clone(rig),
            log: EventLog::new(config),
            subscribers: AtomicUsize::new(0),
        }
    }

    pub(super) fn submit(
        self: &Arc<Self>,
        sequence: Sequence,
        output_tokens: u32,
        part: PoolRole,
    ) -> Result<Ticket, TooLarge> {
        let lora = sequence.lora.as_ref().map(|(_, name)| name.as_str());
        let namespace = Namespace::new(lora, sequence.salt.as_deref());
        let hashes = self.cached_block.map(|size| hash_blocks(&sequence.tokens, size, namespace));
        let progress = sequence.progress.subscribe();
        let job = Job {
            prompt_tokens: sequence.tokens.len() as u32 - output_tokens,
            output_tokens,
            hashes: hashes.unwrap_or_default(),
            part,
            tag: Arc::new(sequence),
        };
        let (mut state, now) = self.catch_up();
        let id = state.engine.submit(now, job)?;
        self.rescheduled.notify_one();
        Ok(Ticket { rank: Arc::clone(self), id, progress })
    }

    /// Empties the cache and announces it. Like the engines, it refuses while KV is in use.
    pub(super) fn reset(&self) -> bool {
        let (mut state, _) = self.catch_up();
        let unused = state.engine.busy_blocks() == 0;
        if unused {
            state.engine.drop_idle_blocks();
            if let Some(batch) = state.encoder.as_mut().and_then(Encoder::cleared) {
                self.record(batch);
            }
        }
        unused
    }

    pub(super) fn clear_silently(&self) {
        self.catch_up().0.engine.drop_idle_blocks();
    }

    pub(super) fn load(&self) -> Load {
        let engine = &self.state.lock().engine;
        Load {
            running: engine.running(),
            waiting: engine.waiting(),
            busy_blocks: engine.busy_blocks(),
        }
    }

    pub(super) fn subscribers(&self) -> usize {
        self.subscribers.load(Ordering::Relaxed)
    }

    pub(super) async fn keep_time(self: Arc<Self>) {
        loop {
            let due = self.catch_up().0.engine.due();
            let rescheduled = self.rescheduled.notified();
            match due {
                Some(due) => drop(tokio::time::timeout_at(self.started + due, rescheduled).await),
                None => rescheduled.await,
            }
        }
    }

    /// Runs the steps whose time has passed, so that a late timer does not slow the engine.
    fn catch_up(&self) -> (MutexGuard<'_, State>, Duration) {
        let mut state = self.state.lock();
        let now = self.started.elapsed();
        let mut reports = Vec::new();
        while state.engine.due().is_some_and(|due| due <= now) {
            state.engine.advance(&mut reports);
            if let Some(batch) = state.encoder.as_mut().and_then(|encoder| encoder.batch(&reports))
            {
                self.record(batch);
            }
            for report in reports.drain(..) {
                match report {
                    Report::Admitted { tag, cached_tokens } => {
                        tag.progress.send_modify(|progress| progress.cached_tokens = cached_tokens);
                    }
                    Report::Output { tag, total } => {
                        tag.progress.send_modify(|progress| progress.output_tokens = total);
                    }
                    Report::Stored { .. } | Report::Evicted(_) => {}
                }
            }
        }
        (state, now)
    }

    fn record(&self, batch: Vec<u8>) {
        let silent = self.rig.faults.borrow().silent_ranks.contains(&self.index);
        if !silent {
            self.log.append(batch.into(), !self.rig.drops_batch());
        }
    }
}

/// A sequence's place in the engine. Dropping it aborts the sequence and frees its KV.
pub(super) struct Ticket {
    rank: Arc<Rank>,
    id: JobId,
    progress: watch::Receiver<Progress>,
}

impl Ticket {
    pub(super) fn progress(&self) -> Progress {
        *self.progress.borrow()
    }

    /// Waits until the sequence has `tokens` of output.
    pub(super) async fn reach(&mut self, tokens: u32) {
        // The sender goes only after the last token has been reported.
        let _ = self.progress.wait_for(|progress| progress.output_tokens >= tokens).await;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (mut state, now) = self.rank.catch_up();
        state.engine.remove(now, self.id);
        self.rank.rescheduled.notify_one();
    }
}
