//! A member's handle to its pool.

use std::fmt;
use std::sync::Arc;

use warmlane_core::{CacheEvent, Slot, View};
use warmlane_indexer::{Applied, ImportError, Segment};

use super::shared::Shared;
use crate::config::Member;
use crate::pool::{Backlog, SeatLoad};
use crate::schedule::Booking;

/// A member's handle to its pool. The member leaves when the seat is dropped. Its bookings outlive
/// that, and its slot is not reused while they do.
#[doc(alias = "member handle", alias = "registration")]
pub struct Seat {
    shared: Arc<Shared>,
    slot: Slot,
}

impl Seat {
    pub(super) fn new(shared: Arc<Shared>, slot: Slot) -> Self {
        Self { shared, slot }
    }

    /// Says whether the member may be given requests. Either answer ends its draining.
    pub fn set_available(&self, available: bool) {
        self.shared.with(|pool, _| pool.set_available(self.slot, available));
    }

    /// Lets the member take only the requests whose [`home`](crate::Ask::home) it is, until the
    /// next [`set_available`](Self::set_available). For all else, pinned requests and
    /// [`has_capacity`](crate::Schedule::has_capacity) included, the member counts as unavailable.
    pub fn set_draining(&self) {
        self.shared.with(|pool, _| pool.set_draining(self.slot));
    }

    /// Changes what is known of the member. A new block size clears its index.
    pub fn update(&self, member: Member) {
        self.shared.with_members(|pool| pool.update(self.slot, member));
    }

    /// See [`Pool::follows_backlog`](crate::Pool::follows_backlog).
    pub fn follows_backlog(&self) -> bool {
        self.shared.read(|pool| pool.follows_backlog())
    }

    /// See [`Pool::report_backlog`](crate::Pool::report_backlog).
    pub fn report_backlog(&self, backlog: Option<Backlog>) {
        self.shared.with(|pool, _| pool.report_backlog(self.slot, backlog));
    }

    /// Applies one batch of the member's cache events.
    pub fn apply(&self, events: &[CacheEvent]) -> Applied {
        self.shared.with_fairly(|pool, now| pool.apply(self.slot, events, now))
    }

    /// Forgets all that the member is known or thought to have cached.
    pub fn forget_cache(&self) {
        self.shared.with(|pool, _| pool.forget_cache(self.slot));
    }

    /// Counts a request that another router has sent to the member, until the booking is dropped.
    /// See [`Pool::book_elsewhere`](crate::Pool::book_elsewhere).
    #[doc(alias = "book_remote")]
    pub fn book_elsewhere(&self, view: View, prefill_tokens: u32, streamed: bool) -> Booking {
        let id = self
            .shared
            .with(|pool, now| pool.book_elsewhere(self.slot, view, prefill_tokens, streamed, now));
        self.shared.booking(id.expect("a member stays while its seat does"), 0, prefill_tokens)
    }

    /// What the member is busy with.
    pub fn load(&self) -> SeatLoad {
        self.shared.read_fresh(|pool| pool.load(self.slot))
    }

    /// The leading blocks of `view` that the member's events show in its GPU cache.
    pub fn overlap(&self, view: &View) -> u32 {
        self.shared.read_fresh(|pool| pool.overlap(self.slot, view))
    }

    /// All that the member's events have shown, for a snapshot. If the index changes during a
    /// [`try_export`](Self::try_export), this copies it again in one step, which holds up the pool.
    pub fn export(&self) -> Vec<Segment> {
        self.try_export().unwrap_or_else(|| self.shared.read_fresh(|pool| pool.export(self.slot)))
    }

    /// All that the member's events have shown, copied in slices while the pool goes on serving.
    /// The call itself blocks. It gives `None` if the member's index changes or is dropped
    /// meanwhile, so hold back the member's events until it returns.
    pub fn try_export(&self) -> Option<Vec<Segment>> {
        self.shared.export(self.slot)
    }

    /// Replaces the member's index with a snapshot. The call blocks, but the pool goes on serving
    /// from the old index until the new one is whole.
    ///
    /// # Errors
    /// If the segments contradict each other or exceed the index's bound. The index is then as it
    /// was.
    pub fn import(&self, segments: &[Segment]) -> Result<(), ImportError> {
        self.shared.import(self.slot, segments)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.shared.with_members(|pool| pool.leave(self.slot));
    }
}

impl fmt::Debug for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seat").field("slot", &self.slot).finish_non_exhaustive()
    }
}
