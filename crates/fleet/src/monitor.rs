//! What the routing host tells the fleet about each request.

use std::sync::Arc;

use warmlane_core::{Target, View};

use crate::{Fault, Signal};

/// Hears how requests fared on their workers. [`Fleet`](crate::Fleet) is one; `()` ignores it all.
pub trait Monitor: Send + Sync {
    /// An attempt on `target` failed through no fault of the client.
    fn failed(&self, target: &Target, signal: Signal);

    /// An attempt on `target` failed with `fault`, whoever is to blame. The host calls this, and by
    /// default the faults that are the worker's are passed on to [`failed`](Self::failed).
    fn faulted(&self, target: &Target, fault: &Fault) {
        let cause = fault.cause();
        if cause.blames_worker() {
            let signal = if cause.was_sent() { Signal::RequestFailed } else { Signal::Unreachable };
            self.failed(target, signal(fault.to_string()));
        }
    }

    /// `target` served a request to its end.
    fn served(&self, target: &Target, evidence: Evidence<'_>);

    /// An attempt on `target` failed. Whether that counts against it is not known until the request
    /// has been tried elsewhere, and [`faulted`](Self::faulted) follows if it does.
    fn doubted(&self, _target: &Target) {}

    /// A request is about to be sent to `target`.
    fn attempting(&self, _target: &Target) {}

    /// The workers that a request should keep away from on this `attempt`, if it has any other.
    fn workers_to_avoid(&self, _attempt: Attempt) -> Vec<Arc<str>> {
        Vec::new()
    }
}

/// Which try at a request this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attempt {
    /// The first one.
    First,
    /// A later one. A request has few, so they go to workers whose last request was served.
    Retry,
}

impl Monitor for () {
    fn failed(&self, _: &Target, _: Signal) {}

    fn served(&self, _: &Target, _: Evidence<'_>) {}
}

/// The token counts that an engine reported for a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The prompt's length.
    pub prompt_tokens: Option<u32>,
    /// How much of the prompt was cached.
    pub cached_tokens: Option<u32>,
    /// The output's length.
    pub output_tokens: Option<u32>,
}

impl Usage {
    /// Takes each figure that `newer` has.
    pub fn update(&mut self, newer: Self) {
        self.prompt_tokens = newer.prompt_tokens.or(self.prompt_tokens);
        self.cached_tokens = newer.cached_tokens.or(self.cached_tokens);
        self.output_tokens = newer.output_tokens.or(self.output_tokens);
    }
}

/// What the router believed about a request, beside what the engine reported.
#[doc(alias = "RequestReport")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Evidence<'a> {
    /// The prompt as the router saw it, for each layout in the pool.
    pub views: &'a [View],
    /// The cached tokens that events had confirmed when the request was routed.
    pub confirmed_tokens: u32,
    /// The cached tokens that the router expected, prediction included.
    pub expected_tokens: u32,
    /// The engine's own counts.
    pub usage: Usage,
    /// Why the model's tokenizer could not handle this prompt, if it could not.
    pub untokenized: Option<&'a str>,
}

impl<'a> Evidence<'a> {
    /// The evidence from a request for which the router expected no cache hit.
    pub fn new(views: &'a [View], usage: Usage) -> Self {
        Self { views, confirmed_tokens: 0, expected_tokens: 0, usage, untokenized: None }
    }
}
