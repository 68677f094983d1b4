//! Finding hashes without knowing what they follow, a few runs at a time.

use foldhash::HashMap;
use warmlane_core::BlockHash;

use super::run::Run;
use super::{Place, RunId, Runs};

/// A search that stays right while the runs change between its steps.
#[derive(Debug)]
pub(crate) struct Search {
    /// Each wanted hash, with where it was last seen.
    wanted: HashMap<BlockHash, Option<Place>>,
    /// The depths of the wanted hashes, sorted and distinct.
    depths: Vec<u32>,
    /// The next part of the runs to visit, until all have been.
    next_part: Option<usize>,
    /// How much of [`Growth::runs`] has been visited. `None` unless the search is under way.
    growth_seen: Option<usize>,
}

/// The runs that have gained hashes while a search was under way. It is emptied when none is.
#[derive(Debug, Default)]
pub(super) struct Growth {
    runs: Vec<RunId>,
    searches: usize,
}

impl Growth {
    pub(super) fn note(&mut self, run: RunId) {
        if self.searches > 0 {
            self.runs.push(run);
        }
    }
}

impl Search {
    /// A search for each of `wanted`, which gives the number of blocks before each hash.
    pub(crate) fn new(wanted: &HashMap<BlockHash, u32>) -> Self {
        let mut depths: Vec<u32> = wanted.values().copied().collect();
        depths.sort_unstable();
        depths.dedup();
        let wanted = wanted.keys().map(|&hash| (hash, None)).collect();
        Self { wanted, depths, next_part: Some(0), growth_seen: None }
    }

    /// Visits some more runs, and says whether [`place`](Self::place) is now right for the runs as
    /// they are. [`end`](Self::end) must follow the last step.
    pub(crate) fn step(&mut self, runs: &mut Runs) -> bool {
        if self.wanted.is_empty() {
            return true;
        }
        let grown = runs.growth.runs.len();
        let seen = self.growth_seen.replace(grown);
        runs.growth.searches += usize::from(seen.is_none());
        for &id in &runs.growth.runs[seen.unwrap_or(grown)..] {
            if let Some(run) = runs.runs.get(id) {
                self.visit(id, run);
            }
        }
        if let Some(part) = self.next_part {
            let (some, next_part) = runs.runs.part(part);
            for (&id, run) in some {
                self.visit(id, run);
            }
            self.next_part = next_part;
        }
        self.next_part.is_none()
    }

    /// Where a wanted hash is stored, if it is.
    pub(crate) fn place(&self, runs: &Runs, hash: BlockHash) -> Option<Place> {
        let place = (*self.wanted.get(&hash)?)?;
        let is_still_there = runs.runs.get(place.run)?.matching(place.offset, &[hash]) > 0;
        is_still_there.then_some(place)
    }

    pub(crate) fn end(&mut self, runs: &mut Runs) {
        runs.growth.searches -= usize::from(self.growth_seen.take().is_some());
        if runs.growth.searches == 0 {
            runs.growth.runs = Vec::new();
        }
    }

    fn visit(&mut self, id: RunId, run: &Run) {
        for (hash, offset) in run.at_depths(&self.depths) {
            if let Some(place) = self.wanted.get_mut(hash) {
                *place = Some(Place { run: id, offset });
            }
        }
    }
}
