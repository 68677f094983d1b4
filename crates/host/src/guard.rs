//! The one owner of a request's booking.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Span;
use warmlane_core::{Decision, Fidelity, Prompt, View};
use warmlane_fleet::{Cause, Evidence, Fault, Monitor, Usage};
use warmlane_observe::{CachedTokens, Ended, Observation, Observer, Outcome, Subject, Trouble};
use warmlane_scheduler::{Ask, Booking};

use crate::serve::Job;

/// What the reader of a reply reports as it goes. Counts are totals, never increments, so load
/// cannot depend on how the engine cut its stream.
#[doc(alias = "ReplyObserver")]
pub trait Progress {
    /// An event of a stream carried output. A role-only chunk does not.
    fn tokens_arrived(&mut self) {}

    /// By the engine's count, `choice` has `total` tokens so far.
    fn output(&mut self, _choice: u32, _total: u32) {}

    /// The engine reported these counts for the request.
    fn usage(&mut self, _usage: Usage) {}

    /// The reply is whole.
    fn complete(&mut self) {}

    /// The reply ended early, through the worker's fault. `why` holds nothing of the prompt.
    fn fail(&mut self, _why: &str) {}

    /// The reply ended early with `fault`, which may be the client's mistake too. Readers that know
    /// the cause call this, and by default it is passed on to [`fail`](Self::fail).
    fn faulted(&mut self, fault: Fault) {
        self.fail(&fault.to_string());
    }
}

/// `()` ignores a reply's progress.
impl Progress for () {}

/// Where a request is reported: to the observer for logs and metrics, and to the monitor for health.
#[derive(Clone)]
pub(crate) struct Reporters {
    pub(crate) observer: Arc<dyn Observer>,
    pub(crate) monitor: Arc<dyn Monitor>,
}

impl Default for Reporters {
    fn default() -> Self {
        Self { observer: Arc::new(()), monitor: Arc::new(()) }
    }
}

/// A booking, with the decision that made it.
pub(crate) struct Booked {
    pub(crate) booking: Booking,
    pub(crate) decision: Arc<Decision>,
}

impl Booked {
    /// Ends a booking whose worker has done its part, and lets the fleet learn from it.
    pub(crate) fn finish(
        self,
        prompt: &Prompt,
        usage: Usage,
        untokenized: Option<&str>,
        monitor: &dyn Monitor,
    ) {
        let mut evidence = Evidence::new(prompt.views(), usage);
        evidence.confirmed_tokens = self.booking.confirmed_tokens();
        evidence.expected_tokens = self.decision.chosen_tokens();
        evidence.untokenized = untokenized;
        let cached_tokens = cached_by_estimate(prompt, &self.decision, usage);
        self.booking.finish_with_cached(cached_tokens, usage.output_tokens);
        monitor.served(self.decision.winner(), evidence);
    }
}

/// The engine's count of cached tokens, on the scale of the prompt as the router saw it. After a
/// prompt's first image the router's lengths are estimates, so that part is scaled to them.
fn cached_by_estimate(prompt: &Prompt, decision: &Decision, usage: Usage) -> Option<u32> {
    let cached = usage.cached_tokens?;
    let is_winners = |view: &&View| view.tokens() == decision.prompt_tokens();
    let view = prompt.views().iter().find(is_winners);
    let Some(view) = view.filter(|view| view.fidelity() == Fidelity::Mixed) else {
        return Some(cached);
    };
    let exact = view.exact_blocks() * view.layout().block_size().get();
    if cached <= exact {
        return Some(cached);
    }
    let real_tail = usage.prompt_tokens?.max(cached) - exact;
    let scaled =
        u64::from(cached - exact) * u64::from(view.tokens() - exact) / u64::from(real_tail);
    Some(exact + scaled as u32)
}

/// Holds a request's booking until the request ends.
///
/// The guard releases the prefill at the first token, and everything on [`complete`](Progress::complete),
/// [`fail`](Progress::fail) or drop. A drop without either counts as the client leaving.
pub struct RequestGuard {
    reporters: Reporters,
    span: Span,
    subject: Subject,
    model: Option<Arc<str>>,
    prompt: Prompt,
    untokenized: Option<String>,
    received: Instant,
    held: Option<Booked>,
    booked_after: Duration,
    /// The cached tokens on the prefill worker, if one computed the prompt.
    remote_prefill: Option<CachedTokens>,
    answered: bool,
    /// Whether the booked worker has sent a token.
    is_decoding: bool,
    ttft: Option<Duration>,
    last_tokens: Option<Instant>,
    output_events: u32,
    usage: Usage,
    has_ended: bool,
}

/// The times of a request whose reply has broken, and is to go on elsewhere.
#[derive(Debug)]
pub struct Interrupted {
    model: Option<Arc<str>>,
    received: Instant,
    ttft: Option<Duration>,
    last_tokens: Option<Instant>,
}

impl RequestGuard {
    /// Guards a booking that was made for `ask` outside a [`Host`](crate::Host).
    pub fn new(ask: &Ask, decision: Decision, booking: Booking) -> Self {
        let mut guard = Self::unbooked(Reporters::default(), &mut Job::new(ask.clone(), ()));
        guard.hold(Booked { booking, decision: Arc::new(decision) });
        guard
    }

    pub(crate) fn unbooked<R>(reporters: Reporters, job: &mut Job<R>) -> Self {
        Self {
            reporters,
            span: Span::current(),
            subject: job.subject(),
            model: None,
            prompt: job.ask.prompt.clone(),
            untokenized: job.untokenized.take(),
            received: job.received,
            held: None,
            booked_after: Duration::ZERO,
            remote_prefill: None,
            answered: false,
            is_decoding: false,
            ttft: None,
            last_tokens: None,
            output_events: 0,
            usage: Usage::default(),
            has_ended: false,
        }
    }

    /// Says that the request has `model` generate. Only such requests are recorded in a trace, and
    /// timed for a profile.
    pub fn generates_with(&mut self, model: Arc<str>) {
        self.model = Some(model);
    }

    pub(crate) fn serial(&self) -> u64 {
        self.subject.serial
    }

    pub(crate) fn monitor(&self) -> &dyn Monitor {
        &*self.reporters.monitor
    }

    /// Tells the observer of a step of this request.
    pub(crate) fn observe(&self, observation: Observation) {
        self.reporters.observer.observe_request(&self.subject, observation);
    }

    pub(crate) fn hold(&mut self, held: Booked) {
        self.booked_after = self.received.elapsed();
        self.held = Some(held);
    }

    /// Gives back the booking of an attempt that failed.
    pub(crate) fn release(&mut self) {
        self.held = None;
    }

    pub(crate) fn answered(&mut self, remote_prefill: Option<CachedTokens>) {
        self.answered = true;
        self.remote_prefill = remote_prefill;
    }

    /// Gives back the booking of a reply that has broken with `fault`, without ending its request. The
    /// caller serves the request again, and the new guard goes on [from here](Self::resume).
    pub fn interrupt(mut self, fault: &Fault) -> Interrupted {
        self.report(fault);
        self.has_ended = true;
        Interrupted {
            model: self.model.take(),
            received: self.received,
            ttft: self.ttft,
            last_tokens: self.last_tokens,
        }
    }

    /// Goes on with a request that was [interrupted](Self::interrupt), so that it is timed as one.
    pub fn resume(&mut self, earlier: Interrupted) {
        self.booked_after += self.received - earlier.received;
        self.model = earlier.model;
        self.received = earlier.received;
        self.ttft = earlier.ttft;
        self.last_tokens = earlier.last_tokens;
        self.observe(Observation::Retried);
    }

    fn report(&self, fault: &Fault) {
        let Some(held) = &self.held else { return };
        let target = held.decision.winner();
        tracing::warn!(
            parent: &self.span,
            request_id = self.subject.request_id.as_str(),
            serial = self.subject.serial,
            worker = target.worker(),
            cause = fault.cause().as_str(),
            why = %fault,
            "reply broke"
        );
        self.reporters.monitor.faulted(target, fault);
        let _entered = self.span.enter();
        self.observe(Observation::reply_broke(target.clone(), trouble_of(fault)));
    }

    pub(crate) fn end(&mut self, outcome: Outcome, trouble: Option<Trouble>) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        let _entered = self.span.enter();
        let id = self.subject.request_id.clone();
        let mut ended = Ended::new(id, outcome, self.received.elapsed());
        ended.serial = Some(self.subject.serial);
        ended.trouble = trouble;
        ended.ttft = self.ttft;
        ended.model = self.model.take();
        ended.booked_after = self.booked_after;
        ended.remote_prefill = self.remote_prefill.is_some();
        ended.output_tokens = self.usage.output_tokens;
        ended.output_events = self.output_events;
        if let Some(held) = self.held.take() {
            ended.target = Some(held.decision.winner().clone());
            if self.answered {
                let local = || cached_tokens(&held.decision, self.usage);
                ended.cached = Some(self.remote_prefill.unwrap_or_else(local));
            }
            if outcome == Outcome::Completed {
                let mut usage = self.usage;
                if self.remote_prefill.is_some() {
                    // After a remote prefill, the figure says nothing of this worker's own cache.
                    usage.cached_tokens = None;
                }
                let untokenized = self.untokenized.as_deref();
                held.finish(&self.prompt, usage, untokenized, &*self.reporters.monitor);
            } else if outcome == Outcome::Unseen {
                held.booking.finish(None);
            }
        }
        ended.prompt = std::mem::take(&mut self.prompt);
        self.observe(Observation::Ended(ended));
    }
}

fn trouble_of(fault: &Fault) -> Trouble {
    Trouble::new(fault.cause().as_str(), &fault.to_string())
}

/// How much of a prompt was cached, by the router's `decision` and by the engine's `usage`.
pub(crate) fn cached_tokens(decision: &Decision, usage: Usage) -> CachedTokens {
    let mut cached = CachedTokens::default();
    cached.prompt = usage.prompt_tokens.unwrap_or(decision.prompt_tokens());
    // The router's figures may be estimates from text; they never claim more than the whole prompt.
    cached.available = decision.available_tokens().min(cached.prompt);
    cached.chosen = decision.chosen_tokens().min(cached.prompt);
    cached.delivered = usage.cached_tokens;
    cached
}

impl Progress for RequestGuard {
    fn tokens_arrived(&mut self) {
        let Some(held) = &mut self.held else { return };
        let now = Instant::now();
        self.output_events = self.output_events.saturating_add(1);
        held.booking.output_events(self.output_events);
        if !std::mem::replace(&mut self.is_decoding, true) {
            held.booking.first_token();
        }
        let observation = match self.last_tokens.replace(now) {
            Some(last) => Observation::TokenGap(now - last),
            None => Observation::FirstToken(*self.ttft.insert(now - self.received)),
        };
        self.observe(observation);
    }

    fn output(&mut self, choice: u32, total: u32) {
        if let Some(held) = &mut self.held {
            held.booking.output(choice, total);
        }
    }

    fn usage(&mut self, usage: Usage) {
        self.usage.update(usage);
    }

    fn complete(&mut self) {
        self.end(Outcome::Completed, None);
    }

    fn fail(&mut self, why: &str) {
        self.faulted(Fault::new(Cause::Broken, why));
    }

    fn faulted(&mut self, fault: Fault) {
        self.report(&fault);
        let is_clients = fault.cause() == Cause::ClientError;
        let outcome = if is_clients { Outcome::Invalid } else { Outcome::Failed };
        self.end(outcome, Some(trouble_of(&fault)));
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.end(Outcome::Cancelled, None);
    }
}

impl fmt::Debug for RequestGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestGuard").field("id", &self.subject.request_id).finish_non_exhaustive()
    }
}
