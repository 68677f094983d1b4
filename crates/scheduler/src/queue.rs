//! Waiting requests, in order: by priority, then by each class's share, then by arrival, which
//! shortest-first delays by a handicap.
//!
//! Requests that may use the same workers wait in one lane, so a lane whose workers are busy is
//! passed over in one step, and blocks nobody.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::ask::{Ask, Bound, Constraints};
use crate::config::QueueConfig;
use crate::hold_timer::HoldTimer;

const DEFAULT_CLASS: &str = "default";

/// Names a request while it waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

#[derive(Debug)]
pub(crate) struct Waiter {
    pub(crate) ask: Arc<Ask>,
    pub(crate) since: Duration,
    /// The arrival plus any handicap. Within a class, the earliest goes first.
    sort_time: Duration,
    deadline: Duration,
    lane: Lane,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Lane {
    class: usize,
    constraints: Constraints,
}

/// The requests of one priority. Classes share by start-time fair queueing: each has a clock that
/// runs by its tokens over its weight, and the one furthest behind goes next.
#[derive(Debug)]
struct Level {
    lanes: BTreeMap<Lane, BTreeMap<(Duration, Ticket), HoldTimer>>,
    class_clocks: Vec<f64>,
    /// The start time of the last request served. A class that had nothing waiting resumes from
    /// here, so that it earns no credit by being idle.
    clock: f64,
}

impl Level {
    fn start(&self, class: usize) -> f64 {
        self.class_clocks[class].max(self.clock)
    }
}

#[derive(Debug)]
pub(crate) struct Queue {
    classes: Vec<(String, u32)>,
    default_class: usize,
    waiters: HashMap<Ticket, Waiter>,
    levels: BTreeMap<Reverse<i32>, Level>,
    deadlines: BTreeSet<(Duration, Ticket)>,
    tokens: u64,
    issued: u64,
}

impl Queue {
    pub(crate) fn new(config: &QueueConfig) -> Self {
        let mut classes = config.classes.clone();
        let listed = classes.iter().position(|(name, _)| name == DEFAULT_CLASS);
        let default_class = listed.unwrap_or_else(|| {
            classes.push((DEFAULT_CLASS.to_owned(), 1));
            classes.len() - 1
        });
        Self {
            classes,
            default_class,
            waiters: HashMap::default(),
            levels: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            tokens: 0,
            issued: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// The bound that `ask` would break by waiting.
    pub(crate) fn bound_in_the_way(&self, ask: &Ask, config: &QueueConfig) -> Option<Bound> {
        if self.len() >= config.max_depth {
            Some(Bound::Depth)
        } else if self.tokens + u64::from(ask.prompt.tokens()) > config.max_tokens {
            Some(Bound::Tokens)
        } else {
            config.longest_wait(ask).is_zero().then_some(Bound::Wait)
        }
    }

    /// Adds a request, ranked as if it had come `handicap` later.
    pub(crate) fn push(
        &mut self,
        ask: &Ask,
        config: &QueueConfig,
        handicap: Duration,
        hold: HoldTimer,
        now: Duration,
    ) -> Ticket {
        self.issued += 1;
        let ticket = Ticket(self.issued);
        let named = |class: &str| self.classes.iter().position(|(name, _)| name == class);
        let class = ask.class.as_deref().and_then(named).unwrap_or(self.default_class);
        let waiter = Waiter {
            ask: Arc::new(ask.clone()),
            since: now,
            sort_time: now.saturating_add(handicap),
            deadline: now.saturating_add(config.longest_wait(ask)),
            lane: Lane { class, constraints: ask.constraints() },
        };
        let level = self.levels.entry(Reverse(ask.priority)).or_insert_with(|| Level {
            lanes: BTreeMap::new(),
            class_clocks: vec![0.0; self.classes.len()],
            clock: 0.0,
        });
        level
            .lanes
            .entry(waiter.lane.clone())
            .or_default()
            .insert((waiter.sort_time, ticket), hold);
        self.deadlines.insert((waiter.deadline, ticket));
        self.tokens += u64::from(ask.prompt.tokens());
        self.waiters.insert(ticket, waiter);
        ticket
    }

    pub(crate) fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        self.deadlines.remove(&(waiter.deadline, ticket));
        self.tokens -= u64::from(waiter.ask.prompt.tokens());
        let priority = Reverse(waiter.ask.priority);
        let level = self.levels.get_mut(&priority)?;
        let lane = level.lanes.get_mut(&waiter.lane)?;
        lane.remove(&(waiter.sort_time, ticket));
        if lane.is_empty() {
            level.lanes.remove(&waiter.lane);
        }
        if level.lanes.is_empty() {
            self.levels.remove(&priority);
        }
        Some(waiter)
    }

    /// Charges a request that has left for a worker to its class.
    pub(crate) fn charge(&mut self, served: &Waiter, uncached_tokens: u32) {
        let Some(level) = self.levels.get_mut(&Reverse(served.ask.priority)) else { return };
        let class = served.lane.class;
        let weight = f64::from(self.classes[class].1.max(1));
        level.clock = level.start(class);
        level.class_clocks[class] = level.clock + f64::from(uncached_tokens.max(1)) / weight;
    }

    /// The first request whose hold is `due`, among the lanes that can move.
    pub(crate) fn next(
        &self,
        can_move: impl Fn(&Constraints) -> bool,
        due: impl Fn(&HoldTimer) -> bool,
    ) -> Option<(Ticket, &Waiter, HoldTimer)> {
        self.levels.values().find_map(|level| {
            let lanes = level.lanes.iter().filter(|(lane, _)| can_move(&lane.constraints));
            let heads = lanes.filter_map(|(lane, waiting)| {
                let (key, hold) = waiting.iter().find(|(_, hold)| due(hold))?;
                Some((level.start(lane.class), key, hold))
            });
            let (_, &(_, ticket), &hold) =
                heads.min_by(|(start, key, _), (other_start, other_key, _)| {
                    start.total_cmp(other_start).then(key.cmp(other_key))
                })?;
            Some((ticket, self.waiters.get(&ticket)?, hold))
        })
    }

    pub(crate) fn hold_mut(&mut self, ticket: Ticket) -> Option<&mut HoldTimer> {
        let waiter = self.waiters.get(&ticket)?;
        let level = self.levels.get_mut(&Reverse(waiter.ask.priority))?;
        level.lanes.get_mut(&waiter.lane)?.get_mut(&(waiter.sort_time, ticket))
    }

    pub(crate) fn holds(&self) -> impl Iterator<Item = &HoldTimer> {
        self.levels.values().flat_map(|level| level.lanes.values()).flat_map(BTreeMap::values)
    }

    /// The earliest time at which a request must stop waiting, and that request.
    pub(crate) fn earliest_deadline(&self) -> Option<(Duration, Ticket)> {
        self.deadlines.first().copied()
    }
}
