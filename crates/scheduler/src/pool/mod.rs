//! The synchronous core: its state and its members. Deciding, waiting and the life of a booking
//! each have a file of their own.

mod admit;
mod decide;
mod flight;
mod hold;
mod lineup;

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use warmlane_core::{CacheEvent, Layout, Slot, View};
use warmlane_indexer::{Applied, CacheIndex, ImportError, RunIndex, Segment};
use warmlane_ledger::{BookingId, Ledger};
use warmlane_selector::{Filter, Habits, Policy};

pub use self::admit::{Admission, Grant};
use self::decide::Survey;
use self::flight::Flight;
pub(crate) use self::hold::Hold;
use self::lineup::Lineup;
use crate::caches::Caches;
use crate::pace::Pace;
use crate::queue::Queue;
use crate::spread::Spread;
use crate::{Member, PoolConfig, Refusal, Ticket};

/// One pool of workers with its index, ledger, policy and queue, and no clock of its own.
///
/// `now` is the time since any fixed start, and never goes back. After each call, and when
/// [`next_deadline`](Self::next_deadline) comes, call [`poll`](Self::poll) until it gives `None`.
/// A call that names a member or a booking that is gone changes nothing.
pub struct Pool {
    config: PoolConfig,
    policy: Box<dyn Policy>,
    habits: Habits,
    rng: fastrand::Rng,
    cursor: Slot,

    /// By slot.
    places: Vec<Option<Place>>,
    /// Derived from `places` when first needed after a change.
    lineup: Option<Arc<Lineup>>,
    caches: Caches,
    ledger: Ledger,
    pace: Pace,
    spread: Spread,
    survey: Survey,

    /// By [`BookingId::index`].
    flights: Vec<Option<Flight>>,
    /// When each prefill whose end will not be seen is taken to be done.
    unseen_prefills: BTreeSet<(Duration, BookingId)>,

    queue: Queue,
    /// Some member may have stopped being busy since the queue was last served.
    eased: bool,
    /// When time alone may next end a hold.
    review_at: Option<Duration>,
    answers: VecDeque<(Ticket, Result<Grant, Refusal>)>,
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("role", &self.config.role)
            .field("members", &self.places.iter().flatten().count())
            .field("queue_depth", &self.queue.len())
            .finish_non_exhaustive()
    }
}

/// A member in its slot.
#[derive(Debug)]
struct Place {
    member: Member,
    available: bool,
    /// Its requests that will show no first token, and whose prompts its events have yet to show.
    unstreamed: Vec<BookingId>,
}

impl Place {
    fn meets(&self, filter: &Filter) -> bool {
        filter.admits(self.member.target.worker())
    }
}

/// What a member is busy with, and how much of its cache is known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SeatLoad {
    /// Its running requests.
    pub active_requests: u32,
    /// The KV blocks that they occupy.
    pub active_blocks: f64,
    /// Prefill booked and not yet done.
    pub prefill_tokens: u64,
    /// The blocks that it is known, or without events thought, to have cached.
    pub indexed_blocks: usize,
}

impl Pool {
    /// A pool without members.
    pub fn new(config: PoolConfig, policy: Box<dyn Policy>) -> Self {
        Self::with_index(config, policy, Box::new(RunIndex::new()))
    }

    /// A pool that keeps its members' events in `index`.
    pub fn with_index(
        config: PoolConfig,
        policy: Box<dyn Policy>,
        index: Box<dyn CacheIndex>,
    ) -> Self {
        let mut habits = policy.habits();
        habits.predict = config.predict.unwrap_or(habits.predict);
        habits.order = config.queue.order.unwrap_or(habits.order);
        habits.hold = config.queue.hold.unwrap_or(habits.hold);
        Self {
            policy,
            habits,
            rng: fastrand::Rng::with_seed(config.seed),
            cursor: Slot::new(0),
            places: Vec::new(),
            lineup: None,
            caches: Caches::new(index),
            ledger: Ledger::new(),
            pace: Pace::default(),
            spread: Spread::new(),
            survey: Survey::default(),
            flights: Vec::new(),
            unseen_prefills: BTreeSet::new(),
            queue: Queue::new(&config.queue),
            eased: false,
            review_at: None,
            answers: VecDeque::new(),
            config,
        }
    }

    /// Adds a member, unavailable at first, in the lowest slot without a member or a booking.
    pub fn join(&mut self, member: Member) -> Slot {
        let is_free =
            |slot: &Slot| self.place(*slot).is_none() && self.ledger.load(*slot).requests == 0;
        let end = Slot::new(self.places.len() as u32);
        let slot = (0..self.places.len() as u32).map(Slot::new).find(is_free).unwrap_or(end);
        if slot == end {
            self.places.push(None);
        }
        self.caches.configure(slot, &member);
        self.pace.join(slot);
        self.spread.reset(slot);
        self.places[slot.index()] =
            Some(Place { member, available: false, unstreamed: Vec::new() });
        self.lineup = None;
        slot
    }

    /// Removes a member. Its bookings last until they are freed.
    pub fn leave(&mut self, slot: Slot) {
        if self.places.get_mut(slot.index()).and_then(Option::take).is_some() {
            self.caches.remove(slot);
            self.spread.reset(slot);
            self.eased = true;
            self.lineup = None;
            self.refuse_stranded();
        }
    }

    /// Says whether a member may be given requests.
    pub fn set_available(&mut self, slot: Slot, available: bool) {
        let Some(place) = self.place_mut(slot) else { return };
        if std::mem::replace(&mut place.available, available) != available {
            self.lineup = None;
            self.eased = true;
            self.refuse_stranded();
        }
    }

    /// Changes what is known of a member. A new block size clears its index.
    pub fn update(&mut self, slot: Slot, member: Member) {
        let Some(place) = self.place_mut(slot).filter(|place| place.member != member) else {
            return;
        };
        let before = std::mem::replace(&mut place.member, member.clone());
        self.caches.configure(slot, &member);
        if before.block_size() != member.block_size() {
            self.caches.forget(slot);
        }
        self.lineup = None;
        self.eased = true;
        self.refuse_stranded();
    }

    /// Applies one batch of a member's cache events.
    pub fn apply(&mut self, slot: Slot, events: &[CacheEvent], now: Duration) -> Applied {
        if self.place(slot).is_none() {
            return Applied::default();
        }
        self.caches.expire(now);
        let applied = self.caches.apply(slot, events);
        if applied.stored > 0 {
            self.release_stored_prefills(slot, now);
        }
        applied
    }

    /// Forgets all that a member is known or thought to have cached.
    pub fn forget_cache(&mut self, slot: Slot) {
        if self.place(slot).is_some() {
            self.caches.forget(slot);
        }
    }

    /// What a member is busy with, as of the last [`poll`](Self::poll).
    pub fn load(&self, slot: Slot) -> SeatLoad {
        let load = self.ledger.load(slot);
        SeatLoad {
            active_requests: load.requests,
            active_blocks: load.blocks,
            prefill_tokens: load.prefill_tokens,
            indexed_blocks: self.caches.blocks(slot),
        }
    }

    /// The leading blocks of `view` that a member's events show in its GPU cache.
    pub fn overlap(&self, slot: Slot, view: &View) -> u32 {
        self.caches.index().overlap(slot, view.hashes())
    }

    /// All that a member's events have shown, for a snapshot.
    pub fn export(&self, slot: Slot) -> Vec<Segment> {
        self.caches.index().export(slot)
    }

    /// Replaces a member's index with a snapshot.
    pub fn import(&mut self, slot: Slot, segments: &[Segment]) -> Result<(), ImportError> {
        if self.place(slot).is_none() {
            return Ok(());
        }
        self.caches.import(slot, segments)
    }

    /// The distinct layouts of the members.
    pub fn layouts(&mut self) -> Arc<[Layout]> {
        Arc::clone(&self.lineup().layouts)
    }

    /// Whether some member is available. It may be busy.
    pub fn has_capacity(&self) -> bool {
        available(&self.places).next().is_some()
    }

    /// How many requests are waiting.
    pub fn queue_depth(&self) -> usize {
        self.queue.len()
    }

    fn place(&self, slot: Slot) -> Option<&Place> {
        self.places.get(slot.index())?.as_ref()
    }

    fn place_mut(&mut self, slot: Slot) -> Option<&mut Place> {
        self.places.get_mut(slot.index())?.as_mut()
    }

    fn is_busy(&self, slot: Slot, place: &Place) -> bool {
        self.config.queue.is_busy(&place.member, self.ledger.load(slot))
    }

    fn lineup(&mut self) -> &Arc<Lineup> {
        self.lineup.get_or_insert_with(|| Arc::new(Lineup::of(&self.places)))
    }
}

fn available(places: &[Option<Place>]) -> impl Iterator<Item = (Slot, &Place)> {
    places.iter().enumerate().filter_map(|(index, place)| {
        Some((Slot::new(index as u32), place.as_ref().filter(|place| place.available)?))
    })
}
