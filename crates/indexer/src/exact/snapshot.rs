//! A slot to segments, and back.

use foldhash::{HashMap, HashSet, HashSetExt};
use warmlane_core::{BlockHash, Repeat, Tier};

use super::cache::Cache;
use super::pages::Cell;
use crate::runs::{Place, Runs, Tip};
use crate::{ImportError, Segment};

pub(super) fn export(cache: &Cache, runs: &Runs) -> Vec<Segment> {
    let pages = &cache.blocks.pages;
    let mut rows: Vec<_> = pages.rows().collect();
    rows.sort_by_key(|&(first, _)| pages.place(first));
    let blocks = rows.into_iter().flat_map(|(first, ids)| (first.0..).map(Cell).zip(ids));

    let mut segments: Vec<Segment> = Vec::new();
    let mut expected = None;
    for (cell, &id) in blocks {
        let place = pages.place(cell);
        let copies = Tier::ALL.map(|tier| {
            u32::from(pages.is_in(cell, tier)).saturating_add(cache.extra_copies.get((id, tier)))
        });
        let block = (id, runs.tip(place).hash);
        match segments.last_mut() {
            Some(segment) if expected == Some((place, copies)) => segment.blocks.push(block),
            _ => {
                let (parent, depth) = runs.ancestry(place);
                segments.push(Segment::new(depth, parent, copies, vec![block]));
            }
        }
        expected = Some((place.next(), copies));
    }
    segments
}

/// Returns the number of blocks.
pub(super) fn validate(segments: &[Segment], limit: usize) -> Result<usize, ImportError> {
    let blocks = segments.iter().map(|segment| segment.blocks().len()).sum();
    if blocks > limit {
        return Err(ImportError::TooLarge { blocks, limit });
    }
    let mut ids = HashSet::with_capacity(blocks);
    for (position, segment) in segments.iter().enumerate() {
        if segment.blocks().is_empty() || segment.copies() == [0; 3] {
            return Err(ImportError::Empty(position));
        }
        if let Some(&(id, _)) = segment.blocks().iter().find(|&&(id, _)| !ids.insert(id)) {
            return Err(ImportError::RepeatedId(id));
        }
    }
    Ok(blocks)
}

/// Fills an empty cache from valid segments.
pub(super) fn import(cache: &mut Cache, runs: &mut Runs, segments: &[Segment]) {
    let mut parents = locate_parents(runs, segments);
    let mut parents_first: Vec<&Segment> = segments.iter().collect();
    parents_first.sort_by_key(|segment| segment.depth());

    for segment in parents_first {
        let place = parents.get(&segment.parent()).copied().flatten();
        let mut tip = Tip { hash: segment.parent(), depth: segment.depth(), place };
        let hashes: Vec<BlockHash> = segment.blocks().iter().map(|&(_, hash)| hash).collect();
        let mut done = 0;
        while done < hashes.len() {
            let stretch = runs.intern(&mut tip, &hashes[done..]);
            let blocks = &segment.blocks()[done..][..stretch.len()];
            for (tier, copies) in Tier::ALL.into_iter().zip(segment.copies()) {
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
                if let Some(parent) = parents.get_mut(hash) {
                    *parent = Some(place);
                }
            }
            done += stretch.len();
        }
    }
    cache.claims.flush(runs);
}

/// The segments' parents. One that is among their own blocks gets its place as they are imported.
/// One that the slot has lost may be stored for another slot, and only a search can find it.
fn locate_parents(runs: &Runs, segments: &[Segment]) -> HashMap<BlockHash, Option<Place>> {
    let mut lost: HashMap<BlockHash, u32> = segments
        .iter()
        .filter_map(|segment| Some((segment.parent(), segment.depth().checked_sub(1)?)))
        .collect();
    let mut parents: HashMap<_, _> = lost.keys().map(|&parent| (parent, None)).collect();
    for (_, hash) in segments.iter().flat_map(Segment::blocks) {
        lost.remove(hash);
    }
    if !lost.is_empty() {
        parents.extend(runs.search(&lost).into_iter().map(|(hash, place)| (hash, Some(place))));
    }
    parents
}
