//! Segments to a slot, a few at a time.

use foldhash::{HashMap, HashSet, HashSetExt};
use warmlane_core::{BlockHash, EngineHash, Repeat, Slot, Tier};

use super::blocks::Blocks;
use super::cache::Cache;
use super::pages::CELLS;
use crate::runs::{Place, Runs, Search, Tip};
use crate::{ImportError, RunIndex, Segment, Step};

/// The blocks in one slice.
const SLICE_BLOCKS: usize = 2048;
/// Beginning a segment counts as this many blocks of a slice, as it allocates a run and a page.
const SEGMENT_COST: usize = 16;

/// Segments on their way into an index, through
/// [`CacheIndex::import_slice`](crate::CacheIndex::import_slice).
#[derive(Debug)]
pub struct Import<'a> {
    segments: &'a [Segment],
    blocks: usize,
    flaw: Option<ImportError>,
    /// The segments that are left, the deepest first, so that parents are imported before children.
    left: Vec<&'a Segment>,
    /// How many blocks of the last of `left` are imported, and where they end.
    partly: Option<(usize, Tip)>,
    /// The parents that are among the segments' own blocks, each with its place once imported.
    parents: HashMap<BlockHash, Option<Place>>,
    /// The other parents. Another slot may hold one, and only a search can find it.
    lost_parents: Search,
    /// An empty table of the final size, for the first slice to take.
    reserved: Blocks,
    /// The lane that is being filled.
    pub(super) lane: Option<Slot>,
}

impl<'a> Import<'a> {
    /// Checks and sorts `segments`, and allocates for them. This takes a while, and needs no index.
    pub fn new(segments: &'a [Segment]) -> Self {
        let blocks = segments.iter().map(|segment| segment.blocks().len()).sum();
        // The first slice refuses what is too large, so nothing is prepared for that.
        let usable = if blocks > RunIndex::MAX_BLOCKS { &[] } else { segments };
        let capacity = if usable.is_empty() { 0 } else { blocks };

        let mut lost: HashMap<BlockHash, u32> = usable
            .iter()
            .filter_map(|segment| Some((segment.parent(), segment.depth().checked_sub(1)?)))
            .collect();
        let mut parents = HashMap::default();
        for &(_, hash) in usable.iter().flat_map(Segment::blocks) {
            if lost.remove(&hash).is_some() {
                parents.insert(hash, None);
            }
        }
        let mut left: Vec<&Segment> = usable.iter().collect();
        left.sort_by_key(|segment| segment.depth());
        left.reverse();
        Self {
            segments,
            blocks,
            flaw: find_flaw(usable, capacity),
            left,
            partly: None,
            parents,
            lost_parents: Search::new(&lost),
            reserved: Blocks::with_capacity(capacity, capacity.max(usable.len() * CELLS)),
            lane: None,
        }
    }

    /// All of the segments, however many are imported.
    pub fn segments(&self) -> &'a [Segment] {
        self.segments
    }

    /// Gives the empty blocks to fill, if the segments suit a slot that may hold `limit`.
    pub(super) fn begin(&mut self, limit: usize) -> Result<Blocks, ImportError> {
        if self.blocks > limit {
            return Err(ImportError::TooLarge { blocks: self.blocks, limit });
        }
        match &self.flaw {
            Some(flaw) => Err(flaw.clone()),
            None => Ok(std::mem::take(&mut self.reserved)),
        }
    }

    /// Adds the next blocks to `cache`, which nothing else changes between slices.
    pub(super) fn fill_slice(&mut self, cache: &mut Cache, runs: &mut Runs) -> Step {
        if !self.lost_parents.step(runs) {
            return Step::More;
        }
        let mut budget = SLICE_BLOCKS;
        while budget > 0
            && let Some(&segment) = self.left.last()
        {
            let (done, mut tip) = self.partly.take().unwrap_or_else(|| {
                let hash = segment.parent();
                let own = self.parents.get(&hash).copied().flatten();
                let place = own.or_else(|| self.lost_parents.place(runs, hash));
                (0, Tip { hash, depth: segment.depth(), place })
            });
            let rest = &segment.blocks()[done..];
            let blocks = &rest[..rest.len().min(budget)];
            self.add(cache, runs, &mut tip, blocks, segment.copies());
            budget = budget.saturating_sub(blocks.len() + SEGMENT_COST);
            if blocks.len() < rest.len() {
                self.partly = Some((done + blocks.len(), tip));
            } else {
                self.left.pop();
            }
        }
        // Only what is held keeps its place until the next slice.
        cache.claims.flush(runs);
        if !self.left.is_empty() {
            return Step::More;
        }
        self.lost_parents.end(runs);
        Step::Done
    }

    fn add(
        &mut self,
        cache: &mut Cache,
        runs: &mut Runs,
        tip: &mut Tip,
        blocks: &[(EngineHash, BlockHash)],
        copies: [u32; 3],
    ) {
        let hashes: Vec<BlockHash> = blocks.iter().map(|&(_, hash)| hash).collect();
        let mut done = 0;
        while done < hashes.len() {
            let stretch = runs.intern(tip, &hashes[done..]);
            let blocks = &blocks[done..][..stretch.len()];
            for (tier, copies) in Tier::ALL.into_iter().zip(copies) {
                if copies > 0 {
                    cache.bind(runs, blocks, stretch, tier, Repeat::Ignored);
                }
                if copies > 1 {
                    for &(id, _) in blocks {
                        let cell = cache.blocks.find(id).expect("it was bound just now");
                        cache.add_extra_copies(id, cell, tier, copies - 1);
                    }
                }
            }
            for ((_, hash), place) in blocks.iter().zip(stretch.places()) {
                if let Some(parent) = self.parents.get_mut(hash) {
                    *parent = Some(place);
                }
            }
            done += stretch.len();
        }
    }
}

fn find_flaw(segments: &[Segment], blocks: usize) -> Option<ImportError> {
    let mut ids = HashSet::with_capacity(blocks);
    for (position, segment) in segments.iter().enumerate() {
        if segment.blocks().is_empty() || segment.copies() == [0; 3] {
            return Some(ImportError::Empty(position));
        }
        if let Some(&(id, _)) = segment.blocks().iter().find(|&&(id, _)| !ids.insert(id)) {
            return Some(ImportError::RepeatedId(id));
        }
    }
    None
}
