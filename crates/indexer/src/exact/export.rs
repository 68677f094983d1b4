//! A slot to segments, a few pages at a time.

use warmlane_core::Tier;

use super::cache::Cache;
use super::pages::{Cell, SLICE_PAGES};
use crate::runs::{Place, Runs};
use crate::{Segment, Step};

/// What [`CacheIndex::export_slice`](crate::CacheIndex::export_slice) has copied of one slot.
#[derive(Debug, Default)]
pub struct Export {
    next_page: usize,
    /// For each slice, short segments with the place of their first block, in no order.
    slices: Vec<Vec<(Place, Segment)>>,
    /// What an index gave that exports all at once.
    whole: Option<Vec<Segment>>,
}

impl Export {
    /// An export that has not begun.
    pub fn new() -> Self {
        Self::default()
    }

    /// The slot's segments, after the last slice. Sorting and joining them takes a while, and
    /// needs no index.
    pub fn finish(self) -> Vec<Segment> {
        if let Some(whole) = self.whole {
            return whole;
        }
        let mut parts: Vec<_> = self.slices.into_iter().flatten().collect();
        parts.sort_by_key(|&(first, _)| first);

        let mut segments: Vec<Segment> = Vec::new();
        let mut expected = None;
        for (first, part) in parts {
            let (after, copies) = (first.stretch(part.blocks.len()).last().next(), part.copies());
            match segments.last_mut() {
                Some(last) if expected == Some((first, copies)) => last.blocks.extend(part.blocks),
                _ => segments.push(part),
            }
            expected = Some((after, copies));
        }
        segments
    }

    pub(crate) fn set_whole(&mut self, segments: Vec<Segment>) {
        self.whole = Some(segments);
    }

    /// Copies the next pages. A held block keeps its place whatever other slots do.
    pub(super) fn copy_slice(&mut self, cache: &Cache, runs: &Runs) -> Step {
        let pages = &cache.blocks.pages;
        let start = self.next_page.min(pages.count());
        let numbers = start..pages.count().min(start + SLICE_PAGES);
        self.next_page = numbers.end;

        let mut parts: Vec<(Place, Segment)> = Vec::new();
        for (first, ids) in pages.rows_on(numbers) {
            let mut last_copies = None;
            let hashes = runs.hashes_from(pages.place(first));
            for ((cell, &id), &hash) in (first.0..).map(Cell).zip(ids).zip(hashes) {
                let copies = Tier::ALL.map(|tier| {
                    let extra = cache.extra_copies.get((id, tier));
                    u32::from(pages.is_in(cell, tier)).saturating_add(extra)
                });
                match parts.last_mut() {
                    Some((_, part)) if last_copies == Some(copies) => part.blocks.push((id, hash)),
                    _ => {
                        let place = pages.place(cell);
                        let (parent, depth) = runs.ancestry(place);
                        parts.push((place, Segment::new(depth, parent, copies, vec![(id, hash)])));
                    }
                }
                last_copies = Some(copies);
            }
        }
        self.slices.push(parts);
        if self.next_page < pages.count() { Step::More } else { Step::Done }
    }
}
