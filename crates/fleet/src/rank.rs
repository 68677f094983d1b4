//! One data-parallel rank: its seat in a pool, and the record of its event stream.

use std::{fmt, mem};

use parking_lot::Mutex;
use tokio::time::Instant;
use warmlane_core::{BlockSize, CacheEvent, Layout, Target};
use warmlane_scheduler::{Knowledge, Member, Scheduler, Seat};

use crate::diagnosis::{Diagnosis, Setting};
use crate::{Code, EventSocket, Evidence, Facts, Problem, RankFacts};

/// What an event stream says beside its events.
#[doc(alias = "StreamStatus")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamNews {
    /// The socket is connected.
    Connected,
    /// It is not, for this reason.
    Disconnected(String),
    /// A message came under this topic, and was skipped.
    OtherTopic(String),
    /// A frame was skipped, for this reason.
    Corrupt(String),
    /// This many batches were missed and then replayed.
    Repaired(u64),
    /// This many batches were missed for good.
    Lost(u64),
}

/// What an event stream has carried so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventCounts {
    /// Blocks stored.
    pub stored: u64,
    /// Blocks removed.
    pub removed: u64,
    /// Stored blocks whose parent was unknown, and which could not be indexed.
    pub orphaned: u64,
    /// Times that the index was emptied, by the engine or on its restart.
    pub resets: u64,
    /// Frames that could not be decoded.
    pub corrupt: u64,
    /// Batches that were missed and then replayed.
    pub repaired: u64,
    /// Batches that were missed for good.
    pub lost: u64,
    /// Times that the pool dropped the index, because the engine delivered far less than it showed.
    pub dropped: u64,
}

impl EventCounts {
    pub(crate) fn add(&mut self, other: Self) {
        self.stored += other.stored;
        self.removed += other.removed;
        self.orphaned += other.orphaned;
        self.resets += other.resets;
        self.corrupt += other.corrupt;
        self.dropped += other.dropped;
        self.repaired = self.repaired.saturating_add(other.repaired);
        self.lost = self.lost.saturating_add(other.lost);
    }
}

/// A candidate for requests. Feed it its engine's cache events.
pub struct Rank {
    target: Target,
    socket: Option<EventSocket>,
    advertised_block_size: Option<BlockSize>,
    seat: Seat,
    record: Mutex<Record>,
}

/// What a rank's review needs to know of its worker.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) another_rank_publishes: bool,
    /// The router's tokens are known to differ from the engine's.
    pub(crate) tokens_differ: bool,
    /// The failed checks that make a problem.
    pub(crate) threshold: u32,
}

struct Record {
    member: Member,
    counts: EventCounts,
    diagnosis: Diagnosis,
    /// The index lacks blocks because the pool dropped it, and no batch has been lost since.
    gaps_are_from_drop: bool,
    is_connected: bool,
    /// The event connection has ended, and the worker has yet to hear of that.
    has_hung_up: bool,
}

impl Rank {
    pub(crate) fn join(pool: &Scheduler, worker: &str, facts: &Facts, rank: &RankFacts) -> Self {
        let target = Target::new(worker, rank.dp_rank);
        let layout = Layout::new(facts.engine, facts.block_size.unwrap_or(BlockSize::DEFAULT));
        let mut member = Member::new(target.clone(), layout);
        member.capacity_tokens = facts.kv_tokens;
        member.knowledge =
            if rank.events.is_some() { Knowledge::Events } else { Knowledge::Approximate };
        Self {
            target,
            socket: rank.events.clone(),
            advertised_block_size: facts.block_size,
            seat: pool.join(member.clone()),
            record: Mutex::new(Record {
                member,
                counts: EventCounts::default(),
                diagnosis: Diagnosis::default(),
                gaps_are_from_drop: false,
                is_connected: false,
                has_hung_up: false,
            }),
        }
    }

    /// Its worker and number.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Where it publishes events.
    pub fn socket(&self) -> Option<&EventSocket> {
        self.socket.as_ref()
    }

    /// How it cuts a request into blocks.
    pub fn layout(&self) -> Layout {
        self.record.lock().member.layout
    }

    /// Its place in its pool.
    pub fn seat(&self) -> &Seat {
        &self.seat
    }

    /// Whether it has an event socket that is not connected.
    pub fn events_are_away(&self) -> bool {
        self.record.lock().diagnosis.is_away()
    }

    /// Applies one batch. The `block_size` of its stores beats the one that was advertised.
    pub fn apply(&self, events: &[CacheEvent], block_size: Option<BlockSize>) {
        let mut record = self.record.lock();
        if let Some(size) = block_size.filter(|&size| size != record.member.layout.block_size()) {
            record.member.layout = Layout::new(record.member.layout.engine(), size);
            self.seat.update(record.member.clone());
            record.diagnosis.emptied();
            record.diagnosis.block_size_changed(self.advertised_block_size.unwrap_or(size), size);
        }
        let applied = self.seat.apply(events);
        record.counts.stored += applied.stored as u64;
        record.counts.removed += applied.removed as u64;
        record.counts.orphaned += applied.orphans as u64;
        if applied.cleared {
            record.counts.resets += 1;
            record.diagnosis.emptied();
        }
        if events.iter().any(|event| matches!(event, CacheEvent::Stored { .. })) {
            record.diagnosis.stored(applied.orphans > 0, Instant::now());
        }
    }

    /// Forgets all that it was thought to hold, because its engine has restarted.
    pub fn reset(&self) {
        let mut record = self.record.lock();
        self.seat.forget_cache();
        record.counts.resets += 1;
        record.diagnosis.emptied();
    }

    /// Notes news of its event stream.
    #[doc(alias = "notify")]
    pub fn hear(&self, news: StreamNews) {
        let mut record = self.record.lock();
        if matches!(news, StreamNews::Lost(_)) {
            self.follow_drops(&mut record);
            record.gaps_are_from_drop = false;
        }
        let Record { counts, is_connected, has_hung_up, .. } = &mut *record;
        match news {
            StreamNews::Connected => *is_connected = true,
            StreamNews::Disconnected(_) => *has_hung_up |= mem::take(is_connected),
            StreamNews::Corrupt(_) => counts.corrupt += 1,
            StreamNews::Repaired(more) => counts.repaired = counts.repaired.saturating_add(more),
            StreamNews::Lost(more) => counts.lost = counts.lost.saturating_add(more),
            _ => {}
        }
        record.diagnosis.record_news(news, Instant::now());
    }

    /// What the rank's events have brought so far.
    pub fn counts(&self) -> EventCounts {
        let mut record = self.record.lock();
        self.follow_drops(&mut record);
        record.counts
    }

    /// Logs and counts the pool's dropping of the index, which the pool cannot announce itself.
    fn follow_drops(&self, record: &mut Record) {
        let load = self.seat.load();
        if load.index_drops > record.counts.dropped {
            record.counts.dropped = load.index_drops;
            record.gaps_are_from_drop = true;
            tracing::warn!(
                worker = self.target.worker(),
                dp_rank = self.target.dp_rank(),
                "index dropped: the engine delivered far less than its events had shown"
            );
            if load.index_dropped {
                // As after lost batches, a prompt that the index fails to show proves nothing.
                record.diagnosis.record_news(StreamNews::Lost(0), Instant::now());
            }
        }
        record.gaps_are_from_drop &= load.index_dropped;
    }

    /// Whether its event connection has ended since the last call, as when its engine's process has.
    pub(crate) fn take_hang_up(&self) -> bool {
        mem::take(&mut self.record.lock().has_hung_up)
    }

    pub(crate) fn knowledge(&self) -> Knowledge {
        self.record.lock().member.knowledge
    }

    pub(crate) fn set_capacity(&self, tokens: Option<u64>) {
        let mut record = self.record.lock();
        if record.member.capacity_tokens != tokens {
            record.member.capacity_tokens = tokens;
            self.seat.update(record.member.clone());
        }
    }

    /// Others may hold a rank a little longer than its worker does, so it is closed by this call and
    /// not by its drop.
    pub(crate) fn close(&self) {
        self.seat.set_available(false);
    }

    pub(crate) fn forget_token_checks(&self) {
        self.record.lock().diagnosis.forget_token_checks();
    }

    pub(crate) fn served(&self, evidence: &Evidence<'_>) {
        let mut record = self.record.lock();
        let layout = record.member.layout;
        let Some(view) = evidence.views.iter().find(|view| view.layout() == layout) else {
            return;
        };
        record.diagnosis.compare(view, evidence);
        if self.socket.is_some() {
            let overlap = |view: &_| self.seat.overlap(view);
            record.diagnosis.expect(view, evidence.confirmed_tokens, overlap, Instant::now());
        }
    }

    /// Its problems now. While one of them makes the index unreliable, the pool also remembers the
    /// prompts that it routes here, so that conversations still come back.
    pub(crate) fn review(&self, context: Context) -> Vec<Problem> {
        let Context { another_rank_publishes, tokens_differ, threshold } = context;
        let now = Instant::now();
        let mut record = self.record.lock();
        self.follow_drops(&mut record);
        record.diagnosis.judge_awaited(|view| self.seat.overlap(view), now);
        let setting = Setting {
            engine: record.member.layout.engine(),
            dp_rank: self.target.dp_rank(),
            socket: self.socket.as_ref(),
            another_rank_publishes,
            threshold,
        };
        let mut problems = record.diagnosis.problems(&setting, now);
        for problem in &mut problems {
            if problem.code() == Code::IndexIncomplete && record.gaps_are_from_drop {
                *problem = index_dropped(self.target.dp_rank());
            }
        }
        let unreliable = tokens_differ || problems.iter().any(|one| spoils_index(one.code()));
        let knowledge = match (&self.socket, unreliable) {
            (None, _) => Knowledge::Approximate,
            (Some(_), true) => Knowledge::Patchy,
            (Some(_), false) => Knowledge::Events,
        };
        if knowledge != record.member.knowledge {
            record.member.knowledge = knowledge;
            self.seat.update(record.member.clone());
        }
        problems
    }
}

impl fmt::Debug for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rank").field("target", &self.target).finish_non_exhaustive()
    }
}

fn index_dropped(dp_rank: u32) -> Problem {
    let message = format!(
        "rank {dp_rank} delivered far less than its events had shown, so its index was dropped, \
         and recently routed prompts fill the gaps. This mends itself as the cache turns over. If \
         it recurs, check whether the model has hybrid attention, or the engine's cache is reset \
         while it is idle"
    );
    Problem::new(Code::IndexIncomplete, message)
}

fn spoils_index(code: Code) -> bool {
    !matches!(code, Code::BlockSizeMismatch | Code::UntokenizedPrompts | Code::PrefixCachingOff)
}
