//! Tells the runs what a slot holds, a stretch at a time.

use warmlane_core::{Slot, Tier};

use super::tally::Tally;
use crate::runs::{Holder, Place, Runs, Stretch};

/// Each engine id claims one place in each tier that has it.
#[derive(Debug)]
pub(super) struct Claims {
    pub(super) slot: Slot,
    /// Claims on a place beyond the first. With a lookahead token in its hash, as under EAGLE, an
    /// engine has several ids for the same tokens.
    aliases: Tally<(Place, Tier)>,
    /// Neighbouring changes that the runs have yet to hear of.
    pending: Option<(Change, Tier, Stretch)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Claim,
    Release,
}

impl Claims {
    pub(super) fn new(slot: Slot) -> Self {
        Self { slot, aliases: Tally::new(), pending: None }
    }

    /// Makes a change, at the latest on the next [`flush`](Self::flush).
    #[inline]
    pub(super) fn push(&mut self, runs: &mut Runs, change: Change, tier: Tier, stretch: Stretch) {
        if let Some(pending) = &mut self.pending
            && (pending.0, pending.1) == (change, tier)
            && pending.2.join(stretch)
        {
            return;
        }
        self.flush(runs);
        self.pending = Some((change, tier, stretch));
    }

    pub(super) fn flush(&mut self, runs: &mut Runs) {
        let Some((change, tier, stretch)) = self.pending.take() else { return };
        let holder = Holder { tier, slot: self.slot };
        match change {
            Change::Claim => runs.hold(holder, stretch, |place| self.aliases.add((place, tier), 1)),
            Change::Release if self.aliases.is_empty() => runs.release(holder, stretch),
            Change::Release => self.release_unaliased(runs, holder, stretch),
        }
    }

    fn release_unaliased(&mut self, runs: &mut Runs, holder: Holder, mut rest: Stretch) {
        let mut release = |stretch: Stretch| {
            if stretch.len() > 0 {
                runs.release(holder, stretch);
            }
        };
        for place in rest.places() {
            if self.aliases.take_one((place, holder.tier)) {
                release(Stretch { end: place.offset, ..rest });
                rest.start = place.offset + 1;
            }
        }
        release(rest);
    }
}
