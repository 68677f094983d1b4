//! What a request asks of a pool, and why it may be refused.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use warmlane_core::{Prompt, RequestId};
use warmlane_selector::Filter;

/// A request for a worker.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ask {
    /// The id that its decision will carry.
    pub id: RequestId,
    /// Its prompt. A member whose layout has no view sees the first view's length, and no overlap.
    pub prompt: Prompt,
    /// Whether its first token will be seen when it comes.
    pub streamed: bool,
    /// How long the client expects an output to be.
    pub expected_output_tokens: Option<u32>,
    /// Higher leaves the queue first.
    pub priority: i32,
    /// Its class in [`QueueConfig::classes`](crate::QueueConfig::classes).
    pub class: Option<Arc<str>>,
    /// The only worker that may serve it.
    pub pin: Option<Arc<str>>,
    /// The only workers that may serve it.
    pub allow: Option<Arc<[Arc<str>]>>,
    /// Workers that may not, because they have failed it.
    pub avoid: Vec<Arc<str>>,
    /// A decode pool serves it alone, and so scores and books it with the full cost.
    pub local_prefill: bool,
    /// The longest that it will wait, if that is less than the queue's own bound.
    pub deadline: Option<Duration>,
}

impl Ask {
    /// A streamed request for one output, which any worker may serve.
    pub fn new(id: RequestId, prompt: Prompt) -> Self {
        Self {
            id,
            prompt,
            streamed: true,
            expected_output_tokens: None,
            priority: 0,
            class: None,
            pin: None,
            allow: None,
            avoid: Vec::new(),
            local_prefill: false,
            deadline: None,
        }
    }

    pub(crate) fn filter(&self) -> Filter {
        let mut filter = Filter::default();
        filter.pin.clone_from(&self.pin);
        filter.allow.clone_from(&self.allow);
        filter.avoid.clone_from(&self.avoid);
        filter
    }

    /// The refusal for when no worker is eligible.
    pub(crate) fn stranded(&self) -> Refusal {
        if self.pin.is_some() { Refusal::PinnedUnavailable } else { Refusal::NoWorker }
    }
}

/// Why a request got no worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// None that it may use is available.
    #[error("no worker is available")]
    NoWorker,
    /// The one that it is pinned to is unknown or unavailable.
    #[error("the pinned worker is not available")]
    PinnedUnavailable,
    /// All that it may use are busy, and it cannot wait, or wait any longer.
    #[error("all workers are busy and the queue's {0} bound is reached")]
    Overloaded(Bound),
}

/// A limit of the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Bound {
    /// The number of waiting requests.
    Depth,
    /// The sum of their prompts' lengths.
    Tokens,
    /// The time that one has waited.
    Wait,
}

impl Bound {
    /// Its name in errors and metrics.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Depth => "depth",
            Self::Tokens => "tokens",
            Self::Wait => "wait",
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
