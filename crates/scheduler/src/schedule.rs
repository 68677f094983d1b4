//! The contract between a routing host and a scheduler.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use warmlane_core::{Decision, Layout};

use crate::ask::{Ask, Refusal};

/// Hands out the workers of one pool.
#[async_trait]
pub trait Schedule: Send + Sync {
    /// The distinct layouts of the members. A prompt should have a view for each.
    fn layouts(&self) -> Arc<[Layout]>;

    /// Whether some member is available. That member may be busy.
    #[doc(alias = "is_available")]
    fn has_capacity(&self) -> bool;

    /// Selects and books a worker, after a wait if all are busy.
    ///
    /// # Errors
    /// If no worker that the request may use is available, or if all of those are busy and the
    /// request cannot wait, or wait any longer.
    ///
    /// # Cancel safety
    /// Dropping the future takes the request out of the queue at once, and leaves nothing booked.
    /// A new call starts at the back of the queue.
    async fn schedule(&self, ask: &Ask) -> Result<Placement, Refusal>;

    /// Selects without booking or waiting, and changes no later decision.
    ///
    /// # Errors
    /// If no worker that the request may use is available.
    fn query(&self, ask: &Ask) -> Result<Decision, Refusal>;
}

/// A request's place on a worker.
#[derive(Debug)]
#[non_exhaustive]
pub struct Placement {
    /// Where the request goes, and why.
    pub decision: Decision,
    /// The request's load there.
    pub booking: Booking,
    /// The request's time in the queue.
    pub waited: Duration,
}

impl Placement {
    /// Puts the parts together.
    pub fn new(decision: Decision, booking: Booking, waited: Duration) -> Self {
        Self { decision, booking, waited }
    }
}

/// What stands behind a [`Booking`], whose methods these mirror. An implementation frees the
/// request's load when it is dropped.
#[doc(alias = "reservation backend")]
pub trait Books: Send + Sync {
    /// See [`Booking::first_token`]. Called at most once.
    fn first_token(&mut self) {}

    /// See [`Booking::output`].
    fn output(&mut self, _choice: u32, _total_tokens: u32) {}

    /// See [`Booking::output_events`].
    fn output_events(&mut self, _total: u32) {}

    /// See [`Booking::delivered`].
    fn delivered(&mut self, _cached_tokens: u32) {}

    /// See [`Booking::finish`]. Called at most once, just before the drop.
    fn finish(&mut self, _output_tokens: Option<u32>) {}

    /// See [`Booking::finish_with_cached`]. Called at most once, in place of [`finish`](Self::finish).
    fn finish_with_cached(&mut self, cached_tokens: Option<u32>, output_tokens: Option<u32>) {
        if let Some(tokens) = cached_tokens {
            self.delivered(tokens);
        }
        self.finish(output_tokens);
    }

    /// See [`Booking::confirmed_tokens`].
    fn confirmed_tokens(&self) -> u32 {
        0
    }

    /// See [`Booking::prefill_tokens`].
    fn prefill_tokens(&self) -> u32 {
        0
    }
}

/// A request's load on a worker. The load lasts until the booking is dropped, however long that
/// takes.
#[doc(alias = "reservation", alias = "permit")]
pub struct Booking {
    books: Box<dyn Books>,
    started: bool,
}

impl Booking {
    /// Wraps another scheduler's books.
    pub fn new(books: impl Books + 'static) -> Self {
        Self { books: Box::new(books), started: false }
    }

    /// The first token has come, so the prefill is done. Later calls do nothing.
    pub fn first_token(&mut self) {
        if !self.started {
            self.started = true;
            self.books.first_token();
        }
    }

    /// Output number `choice` now has `total_tokens` in all.
    pub fn output(&mut self, choice: u32, total_tokens: u32) {
        self.books.output(choice, total_tokens);
    }

    /// The request's stream has had `total` events with output. Where the engine gives no count of
    /// tokens, these stand for the work that a tenant has caused.
    pub fn output_events(&mut self, total: u32) {
        self.books.output_events(total);
    }

    /// The engine says that it found `cached_tokens` of the prompt cached. If the index promised
    /// more, it is corrected.
    ///
    /// For a [mixed](warmlane_core::Fidelity::Mixed) view, scale the count by the view's estimated
    /// length over the length that the engine reports.
    pub fn delivered(&mut self, cached_tokens: u32) {
        self.books.delivered(cached_tokens);
    }

    /// The request ended well. A plain drop stands for an error or a cancellation.
    pub fn finish(mut self, output_tokens: Option<u32>) {
        self.books.finish(output_tokens);
    }

    /// [`delivered`](Self::delivered), if the engine has given `cached_tokens`, and then
    /// [`finish`](Self::finish), in one visit to the pool.
    pub fn finish_with_cached(mut self, cached_tokens: Option<u32>, output_tokens: Option<u32>) {
        self.books.finish_with_cached(cached_tokens, output_tokens);
    }

    /// The cached tokens that the worker's events had confirmed when this was booked.
    pub fn confirmed_tokens(&self) -> u32 {
        self.books.confirmed_tokens()
    }

    /// The tokens that the worker was expected to compute when this was booked.
    pub fn prefill_tokens(&self) -> u32 {
        self.books.prefill_tokens()
    }
}

impl fmt::Debug for Booking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Booking").field("started", &self.started).finish_non_exhaustive()
    }
}
