//! A pool's answer to a request that it does not refuse.

use std::time::Duration;

use warmlane_core::Decision;
use warmlane_ledger::BookingId;

use crate::queue::Ticket;

/// What became of a request that was not refused.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "the large variant is the usual one")]
pub enum Admission {
    /// The request is booked.
    Placed(Grant),
    /// The request waits. [`Pool::poll`](crate::Pool::poll) will give its answer under this ticket.
    Queued(Ticket),
}

/// A booked request. End it with [`Pool::finish`](crate::Pool::finish) or
/// [`Pool::free`](crate::Pool::free).
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "reservation")]
pub struct Grant {
    /// Where the request goes, and why.
    pub decision: Decision,
    /// Names the request in later calls.
    pub booking: BookingId,
    /// The request's time in the queue.
    pub waited: Duration,
    /// The cached tokens that the winner's events have confirmed.
    pub confirmed_tokens: u32,
    /// The prefill that was booked.
    pub prefill_tokens: u32,
}
