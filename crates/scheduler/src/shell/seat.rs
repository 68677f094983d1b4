//! A member's handle to its pool.

use std::fmt;
use std::sync::Arc;

use warmlane_core::{CacheEvent, Slot, View};
use warmlane_indexer::{Applied, ImportError, Segment};

use super::Shared;
use crate::{Booking, Member, SeatLoad};

/// A member's place in a pool, which it leaves when this is dropped. Its bookings outlive that, and
/// its slot is not reused while they do.
pub struct Seat {
    shared: Arc<Shared>,
    slot: Slot,
}

impl Seat {
    pub(super) fn new(shared: Arc<Shared>, slot: Slot) -> Self {
        Self { shared, slot }
    }

    /// Says whether the member may be given requests.
    pub fn set_available(&self, available: bool) {
        self.shared.with(|pool, _| pool.set_available(self.slot, available));
    }

    /// Changes what is known of the member. A new block size clears its index.
    pub fn update(&self, member: Member) {
        self.shared.with(|pool, _| pool.update(self.slot, member));
    }

    /// Applies one batch of its cache events.
    pub fn apply(&self, events: &[CacheEvent]) -> Applied {
        self.shared.with_fairly(|pool, now| pool.apply(self.slot, events, now))
    }

    /// Forgets all that it is known or thought to have cached.
    pub fn forget_cache(&self) {
        self.shared.with(|pool, _| pool.forget_cache(self.slot));
    }

    /// Counts a request that another router has sent to it, until the booking is dropped. See
    /// [`Pool::book_elsewhere`](crate::Pool::book_elsewhere).
    pub fn book_elsewhere(&self, view: View, prefill_tokens: u32, streamed: bool) -> Booking {
        let id = self
            .shared
            .with(|pool, now| pool.book_elsewhere(self.slot, view, prefill_tokens, streamed, now));
        self.shared.booking(id.expect("a member stays while its seat does"), 0, prefill_tokens)
    }

    /// What it is busy with.
    pub fn load(&self) -> SeatLoad {
        self.shared.read_fresh(|pool| pool.load(self.slot))
    }

    /// The leading blocks of `view` that its events show in its GPU cache.
    pub fn overlap(&self, view: &View) -> u32 {
        self.shared.read_fresh(|pool| pool.overlap(self.slot, view))
    }

    /// All that its events have shown, for a snapshot.
    pub fn export(&self) -> Vec<Segment> {
        self.shared.read_fresh(|pool| pool.export(self.slot))
    }

    /// Replaces its index with a snapshot.
    pub fn import(&self, segments: &[Segment]) -> Result<(), ImportError> {
        self.shared.with(|pool, _| pool.import(self.slot, segments))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.shared.with(|pool, _| pool.leave(self.slot));
    }
}

impl fmt::Debug for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seat").field("slot", &self.slot).finish_non_exhaustive()
    }
}
