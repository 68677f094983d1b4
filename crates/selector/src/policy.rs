//! The contract between a scheduler and a policy.

use std::fmt;
use std::str::FromStr;

use warmlane_core::Scorecard;

use crate::{Candidate, Context};

/// A way to price candidates. The lowest `logit` wins.
#[doc(alias = "scorer", alias = "strategy")]
pub trait Policy: Send + Sync {
    /// Gives each candidate a row, in the order given. A candidate without a row cannot win.
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard;

    /// The scheduler settings that suit the policy, for where the operator has chosen none.
    fn habits(&self) -> Habits {
        Habits::default()
    }

    /// The prefill to book when `winner` takes the request.
    fn prefill_tokens(&self, winner: &Candidate) -> u32 {
        winner.uncached_tokens()
    }
}

/// What a policy asks of its scheduler, unless the operator says otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[doc(alias = "policy defaults")]
pub struct Habits {
    /// Count a routed prefix as cached before events confirm it.
    pub predict: bool,
    /// Above 0, the winner is drawn, and cheaper candidates are likelier.
    pub temperature: f64,
    /// The order in which waiting requests leave the queue.
    pub order: QueueOrder,
    /// Keep a request in the queue while its winner is still prefilling, and decide again later.
    pub hold: bool,
}

/// The order of waiting requests of one priority and class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueOrder {
    /// By arrival.
    #[default]
    Fcfs,
    /// The shortest uncached prefill first, with ageing, so that long prompts cannot starve.
    ShortestFirst,
}

impl QueueOrder {
    /// The order's name in flags and settings.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Fcfs => "fcfs",
            Self::ShortestFirst => "shortest-first",
        }
    }
}

impl fmt::Display for QueueOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A name that is no [`QueueOrder`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not one of: fcfs, shortest-first")]
pub struct UnknownOrder(String);

impl FromStr for QueueOrder {
    type Err = UnknownOrder;

    fn from_str(name: &str) -> Result<Self, UnknownOrder> {
        [Self::Fcfs, Self::ShortestFirst]
            .into_iter()
            .find(|order| order.as_str().eq_ignore_ascii_case(name))
            .ok_or_else(|| UnknownOrder(name.to_owned()))
    }
}
