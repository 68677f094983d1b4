//! One array of chained hashes.

use std::ops::Range;

use smallvec::SmallVec;
use warmlane_core::BlockHash;

use super::spans::Spans;

/// Hashes that follow each other in some prompt. A hash keeps its offset for life: when the middle
/// of a run is freed, the rest stays as separate pieces.
#[derive(Debug)]
pub(super) struct Run {
    /// The depth of offset 0 in its prompt.
    depth: u32,
    /// In order, never empty, and nearly always one.
    pieces: SmallVec<[Piece; 1]>,
    pub(super) spans: Spans,
}

#[derive(Debug)]
struct Piece {
    start: u16,
    /// The hash before its first.
    parent: BlockHash,
    hashes: Vec<BlockHash>,
}

impl Piece {
    fn from(&self, offset: u16) -> &[BlockHash] {
        let skipped = offset.checked_sub(self.start);
        skipped.and_then(|skipped| self.hashes.get(usize::from(skipped)..)).unwrap_or_default()
    }

    fn end(&self) -> u16 {
        self.start + self.hashes.len() as u16
    }
}

impl Run {
    /// Bounds the work of any one change to a run. A longer chain goes on in another.
    pub(super) const MAX_LEN: u16 = 4096;

    /// A shorter gap costs less than the piece that cutting it out would add.
    const MIN_GAP: u16 = 16;

    pub(super) fn new(parent: BlockHash, depth: u32) -> Self {
        let piece = Piece { start: 0, parent, hashes: Vec::new() };
        Self { depth, pieces: SmallVec::from_buf([piece]), spans: Spans::default() }
    }

    pub(super) fn hash(&self, offset: u16) -> BlockHash {
        self.hashes_from(offset)[0]
    }

    pub(super) fn hashes_from(&self, offset: u16) -> &[BlockHash] {
        self.piece(offset).from(offset)
    }

    pub(super) fn parent(&self, offset: u16) -> BlockHash {
        let piece = self.piece(offset);
        if offset == piece.start { piece.parent } else { piece.from(offset - 1)[0] }
    }

    pub(super) fn depth(&self, offset: u16) -> u32 {
        self.depth.saturating_add(offset.into())
    }

    /// The first hash of each piece, with its offset.
    pub(super) fn heads(&self) -> impl Iterator<Item = (BlockHash, u16)> {
        self.pieces.iter().map(|piece| (piece.hashes[0], piece.start))
    }

    /// The run's hashes that lie at one of `depths`, which are sorted, with their offsets.
    pub(super) fn at_depths(&self, depths: &[u32]) -> impl Iterator<Item = (&BlockHash, u16)> {
        self.pieces.iter().flat_map(move |piece| {
            let position = |offset| depths.partition_point(|&depth| depth < self.depth(offset));
            depths[position(piece.start)..position(piece.end())].iter().map(|depth| {
                let offset = (depth - self.depth) as u16;
                (&piece.from(offset)[0], offset)
            })
        })
    }

    /// How many of `hashes` it has in a row from `offset` on.
    pub(super) fn matching(&self, offset: u16, hashes: &[BlockHash]) -> usize {
        shared_prefix(self.hashes_from(offset), hashes)
    }

    pub(super) fn can_grow_at(&self, offset: u16) -> bool {
        offset < Self::MAX_LEN && self.pieces.last().is_some_and(|piece| piece.end() == offset)
    }

    pub(super) fn extend(&mut self, new: &[BlockHash]) {
        let last = self.pieces.len() - 1;
        let hashes = &mut self.pieces[last].hashes;
        if hashes.capacity() - hashes.len() < new.len() {
            // Leave room for some output blocks. A `Vec` would double, and waste as much as the
            // prompt takes.
            hashes.reserve_exact(new.len() + (hashes.len() + new.len()) / 16 + 4);
        }
        hashes.extend_from_slice(new);
    }

    /// The ranges to keep, if that would free over a quarter of its hashes.
    pub(super) fn worth_keeping(&self) -> Option<Vec<Range<u16>>> {
        let stored: usize = self.pieces.iter().map(|piece| piece.hashes.len()).sum();
        let is_most = |len: usize| 4 * len >= 3 * stored;
        let spans = self.spans.all().iter().map(|span| span.start..span.end);
        if spans.clone().any(|span| is_most(span.len())) {
            return None;
        }
        let mut kept: Vec<Range<u16>> = spans.collect();
        kept.sort_unstable_by_key(|range| range.start);
        kept.dedup_by(|next, range| {
            let close = next.start < range.end + Self::MIN_GAP;
            if close {
                range.end = range.end.max(next.end);
            }
            close
        });
        (!is_most(kept.iter().map(Range::len).sum())).then_some(kept)
    }

    /// Drops all but the ranges that [`worth_keeping`](Self::worth_keeping) gave. Each lies within
    /// one piece, as pieces are at least `MIN_GAP` apart.
    pub(super) fn keep_only(&mut self, kept: &[Range<u16>]) {
        let cut = |range: &Range<u16>| Piece {
            start: range.start,
            parent: self.parent(range.start),
            hashes: self.piece(range.start).from(range.start)[..range.len()].to_vec(),
        };
        self.pieces = kept.iter().map(cut).collect();
    }

    /// The piece that has `offset`, if any does.
    fn piece(&self, offset: u16) -> &Piece {
        &self.pieces[self.pieces[1..].partition_point(|piece| piece.start <= offset)]
    }
}

/// The length of the common prefix of two chains. A hash covers all before it, so they agree up to
/// some point and never after it.
fn shared_prefix(stored: &[BlockHash], wanted: &[BlockHash]) -> usize {
    const WAYS: usize = 8;
    let agree = |at: usize| stored[at] == wanted[at];
    let len = stored.len().min(wanted.len());
    if len == 0 || !agree(0) {
        return 0;
    }
    if agree(len - 1) {
        return len;
    }
    // Unlike the probes of a binary search, those of one round wait for memory together.
    let (mut same, mut different) = (0, len - 1);
    while different - same > 1 {
        let step = (different - same).div_ceil(WAYS);
        let probes = (1..WAYS).map(|way| (same + way * step).min(different));
        // Hashes that are not a true chain may agree again further on.
        same = (same + step * probes.filter(|&at| agree(at)).count()).min(different - 1);
        different = different.min(same + step);
    }
    same + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_every_point_of_divergence() {
        let chain = |len: u64, same: u64, salt: u64| -> Vec<BlockHash> {
            (0..len).map(|at| BlockHash::from_bits(if at < same { at } else { salt })).collect()
        };
        for len in 0..150 {
            for same in 0..=len {
                let found = shared_prefix(&chain(len, same, 1000), &chain(len + 3, same, 2000));
                assert_eq!(found as u64, same, "of {len}");
            }
        }
    }
}
