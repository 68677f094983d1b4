//! Shared load as a state machine, with no socket and no clock.

mod builder;
mod journal;
mod mirror;
mod peers;
mod prompt;
mod ranks;
mod shared_pool;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use warmlane_scheduler::Schedule;

use self::builder::MessageBuilder;
use self::journal::Journal;
use self::mirror::Mirror;
use self::peers::Peers;
pub use self::ranks::LocalRank;
use self::ranks::Ranks;
use self::shared_pool::SharedPool;
use crate::FormatError;
use crate::format::{self, Item, MAX_MESSAGE_BYTES, Message, RankKey};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A heartbeat goes out early to greet a new peer, but never sooner than this after the last.
const GREETING_GAP: Duration = Duration::from_millis(50);
/// Room for a beat that names every peer.
pub(crate) const MIN_MESSAGE_BYTES: usize = 4096;

/// One router's part in the shared load. Clones are handles to the same one.
///
/// [`Link`](crate::Link) drives it over NATS. For another transport, broadcast what
/// [`transmit`](Self::transmit) gives and pass what comes to [`receive`](Self::receive). Messages
/// may be lost, repeated, reordered or late. `now` is the time since any fixed start.
#[derive(Clone)]
pub struct Replica(Arc<State>);

struct State {
    id: u64,
    /// The only lock that a request needs, and never held across a call to a pool.
    journal: Mutex<Journal>,
    /// Taken before `journal`.
    exchange: Mutex<Exchange>,
    ranks: Ranks,
    news: Notify,
}

#[derive(Default)]
struct Exchange {
    peers: Peers,
    last_beat: Option<Duration>,
    greeting_owed: bool,
    sent: u64,
    received: u64,
    unreadable: u64,
}

/// What a replica knows of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Other replicas that are alive.
    pub peers: usize,
    /// Those replicas' bookings.
    pub bookings: usize,
    /// The bookings that count for nothing, as no rank here has their worker's name.
    pub unmatched_bookings: usize,
    /// Messages sent so far.
    pub sent: u64,
    /// Messages read so far.
    pub received: u64,
    /// Messages of live peers that were lost or overtaken.
    pub missed: u64,
    /// Messages that could not be read.
    pub unreadable: u64,
}

impl Replica {
    /// How often [`transmit`](Self::transmit) or [`expire`](Self::expire) should be called while
    /// nothing happens.
    pub const TICK: Duration = Duration::from_millis(50);

    /// A replica with a random id, and no peers yet.
    pub fn new() -> Self {
        Self::with_id(fastrand::u64(..))
    }

    /// A replica whose id no other has, nor had before a restart.
    pub fn with_id(id: u64) -> Self {
        let (journal, exchange, ranks, news) = Default::default();
        Self(Arc::new(State { id, journal, exchange, ranks, news }))
    }

    /// `pool`, with its bookings told to the other replicas.
    pub fn share(&self, pool: Arc<dyn Schedule>) -> Arc<dyn Schedule> {
        Arc::new(SharedPool { pool, replica: self.clone() })
    }

    /// Books on `rank` what other replicas have sent there, before now or later, for as long as the
    /// attachment is kept. It replaces any rank of the same name.
    pub fn attach(&self, rank: Arc<dyn LocalRank>) -> Attachment {
        let key = RankKey::of(rank.target());
        let serial = self.0.ranks.insert(key, rank);
        self.0.news.notify_one();
        Attachment { replica: self.clone(), key, serial }
    }

    /// Takes in a message of another replica.
    ///
    /// # Errors
    /// If the message cannot be read. That changes nothing but a count.
    pub fn receive(&self, bytes: &[u8], now: Duration) -> Result<(), FormatError> {
        let message = format::open::<Message>(bytes);
        let mut exchange = self.0.exchange.lock();
        if message.is_err() {
            exchange.unreadable += 1;
        }
        let message = message?;
        exchange.received += 1;
        let requests = exchange.peers.receive(self.0.id, message, &self.0.ranks, now);
        exchange.greeting_owed |= requests.greeting;
        if requests.greeting || !requests.prompts.is_empty() {
            self.record(|journal| journal.want(&requests.prompts));
        }
        Ok(())
    }

    /// Lets time pass, and gives the next message to broadcast. Call it until it gives `None`.
    ///
    /// `max_bytes` is taken to be at least 4 KiB and at most 256 KiB.
    pub fn transmit(&self, max_bytes: usize, now: Duration) -> Option<Vec<u8>> {
        let mut builder =
            MessageBuilder::new(max_bytes.clamp(MIN_MESSAGE_BYTES, MAX_MESSAGE_BYTES));
        let mut exchange = self.0.exchange.lock();
        exchange.peers.review(&self.0.ranks, now);
        let gap = if exchange.greeting_owed { GREETING_GAP } else { HEARTBEAT_INTERVAL };
        let beats = exchange.last_beat.is_none_or(|last| now.saturating_sub(last) >= gap);
        if beats {
            exchange.last_beat = Some(now);
            exchange.greeting_owed = false;
            let clock = u64::try_from(now.as_millis()).unwrap_or(u64::MAX);
            builder.add(Item::Beat { clock, echoes: exchange.peers.echoes() });
            self.0.journal.lock().begin_roll();
        }
        self.0.journal.lock().fill(&mut builder);
        exchange.peers.fill(&mut builder);
        let items = builder.into_items();
        if items.is_empty() {
            return None;
        }
        exchange.sent += 1;
        let message = Message { sender: self.0.id, seq: exchange.sent, items };
        drop(exchange);
        Some(format::seal(&message).expect("the builder keeps within the limit"))
    }

    /// Lets time pass while nothing can be sent, so that silent peers' bookings still go.
    pub fn expire(&self, now: Duration) {
        self.0.exchange.lock().peers.review(&self.0.ranks, now);
    }

    /// Says that the transport is back, so that the next message sums up what was missed.
    pub fn reconnected(&self) {
        self.0.exchange.lock().last_beat = None;
        self.record(Journal::drop_backlog);
    }

    /// Completes when [`transmit`](Self::transmit) may have something that should not wait for the
    /// next [`TICK`](Self::TICK).
    ///
    /// # Cancel safety
    /// Dropping the future loses nothing: news that came meanwhile completes the next call.
    pub async fn has_news(&self) {
        self.0.news.notified().await;
    }

    /// This replica's peers and counts.
    pub fn status(&self) -> Status {
        let exchange = self.0.exchange.lock();
        let mirrors = || exchange.peers.mirrors();
        Status {
            peers: mirrors().count(),
            bookings: mirrors().map(Mirror::len).sum(),
            unmatched_bookings: mirrors().map(Mirror::unmatched).sum(),
            sent: exchange.sent,
            received: exchange.received,
            missed: exchange.peers.missed_messages,
            unreadable: exchange.unreadable,
        }
    }

    #[cfg(feature = "nats")]
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn ranks(&self) -> &Ranks {
        &self.0.ranks
    }

    fn record<T>(&self, change: impl FnOnce(&mut Journal) -> T) -> T {
        let result = change(&mut self.0.journal.lock());
        self.0.news.notify_one();
        result
    }
}

impl Default for Replica {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica").field("id", &self.0.id).finish_non_exhaustive()
    }
}

/// Keeps a rank known to a [`Replica`] until it is dropped.
#[derive(Debug)]
#[must_use = "dropping it detaches the rank"]
pub struct Attachment {
    replica: Replica,
    key: RankKey,
    serial: u64,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.replica.0.ranks.remove(self.key, self.serial);
        self.replica.0.news.notify_one();
    }
}
