//! Who holds which parts of one run.

use std::ops::Range;

use smallvec::SmallVec;
use warmlane_core::{Slot, Tier};

/// One tier of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Holder {
    pub(crate) tier: Tier,
    pub(crate) slot: Slot,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) holder: Holder,
    pub(super) start: u16,
    pub(super) end: u16,
}

/// From this many spans on, a run also keeps its [`fronts`](Spans::fronts).
const POPULAR: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Spans {
    /// Sorted by holder, then offset. No two spans of one holder touch.
    list: SmallVec<[Span; 1]>,
    /// Empty unless the run is popular.
    fronts: Vec<u16>,
}

impl Spans {
    pub(super) fn all(&self) -> &[Span] {
        &self.list
    }

    /// For a popular run, such as a system prompt's: by slot, the blocks that its device holds from
    /// offset 0 on. A lookup reads these with vector instructions.
    pub(super) fn fronts(&self) -> Option<&[u16]> {
        (!self.fronts.is_empty()).then_some(&self.fronts)
    }

    pub(super) fn of_tier(&self, tier: Tier) -> &[Span] {
        if self.only_device() {
            return if tier == Tier::Device { &self.list } else { &[] };
        }
        let start = self.list.partition_point(|span| span.holder.tier < tier);
        &self.list[start..self.list.partition_point(|span| span.holder.tier <= tier)]
    }

    pub(super) fn only_device(&self) -> bool {
        self.list.last().is_none_or(|span| span.holder.tier == Tier::Device)
    }

    /// The first offset at or after `offset` that `holder` lacks.
    pub(super) fn reach(&self, holder: Holder, offset: u16) -> u16 {
        self.list[self.touching(holder, &(offset..offset))].first().map_or(offset, |span| span.end)
    }

    /// Adds `range`, and calls `again` for each of its offsets that `holder` had already.
    pub(super) fn add(&mut self, holder: Holder, range: Range<u16>, mut again: impl FnMut(u16)) {
        let touching = self.touching(holder, &range);
        let mut joined = Span { holder, start: range.start, end: range.end };
        for span in &self.list[touching.clone()] {
            for offset in span.start.max(range.start)..span.end.min(range.end) {
                again(offset);
            }
            joined.start = joined.start.min(span.start);
            joined.end = joined.end.max(span.end);
        }
        self.replace(touching, [joined]);
        self.refresh_front(holder);
    }

    pub(super) fn remove(&mut self, holder: Holder, range: Range<u16>) {
        let touching = self.touching(holder, &range);
        let spans = &self.list[touching.clone()];
        if let (Some(&first), Some(&last)) = (spans.first(), spans.last()) {
            let around = [Span { end: range.start, ..first }, Span { start: range.end, ..last }];
            self.replace(touching, around.into_iter().filter(|span| span.start < span.end));
            self.refresh_front(holder);
        }
    }

    pub(super) fn remove_slot(&mut self, slot: Slot) {
        for tier in Tier::ALL {
            self.remove(Holder { tier, slot }, 0..u16::MAX);
        }
    }

    pub(super) fn shrink_if_sparse(&mut self) {
        if self.list.capacity() > 4 * self.list.len() {
            self.list.shrink_to_fit();
            if self.list.len() < POPULAR {
                self.fronts = Vec::new();
            }
        }
    }

    fn refresh_front(&mut self, changed: Holder) {
        if !self.fronts.is_empty() {
            self.set_front(changed);
        } else if self.of_tier(Tier::Device).len() >= POPULAR {
            for at in 0..self.list.len() {
                self.set_front(self.list[at].holder);
            }
        }
    }

    fn set_front(&mut self, holder: Holder) {
        if holder.tier == Tier::Device {
            let slot = holder.slot.index();
            self.fronts.resize(self.fronts.len().max(slot + 1), 0);
            self.fronts[slot] = self.reach(holder, 0);
        }
    }

    /// The positions of the spans of `holder` that overlap or adjoin `range`.
    fn touching(&self, holder: Holder, range: &Range<u16>) -> Range<usize> {
        let first =
            self.list.partition_point(|span| (span.holder, span.end) < (holder, range.start));
        let touches = |span: &&Span| span.holder == holder && span.start <= range.end;
        first..first + self.list[first..].iter().take_while(touches).count()
    }

    /// Overwrites in place where it can, as a popular run has thousands of spans to shift.
    fn replace(&mut self, mut old: Range<usize>, new: impl IntoIterator<Item = Span>) {
        for span in new {
            if old.is_empty() {
                self.list.insert(old.start, span);
            } else {
                self.list[old.start] = span;
            }
            old.start += 1;
        }
        if !old.is_empty() {
            self.list.drain(old);
        }
    }
}
