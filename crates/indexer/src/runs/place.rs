//! Positions in runs.

use warmlane_core::BlockHash;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RunId(u32);

impl RunId {
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}

/// Where one chained hash is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    pub(crate) run: RunId,
    pub(crate) offset: u16,
}

impl Place {
    pub(crate) fn next(self) -> Self {
        Self { run: self.run, offset: self.offset + 1 }
    }

    /// The `len` places that begin here.
    pub(crate) fn stretch(self, len: usize) -> Stretch {
        Stretch { run: self.run, start: self.offset, end: self.offset + len as u16 }
    }
}

/// Neighbouring places in one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stretch {
    pub(crate) run: RunId,
    pub(crate) start: u16,
    pub(crate) end: u16,
}

impl Stretch {
    pub(crate) fn len(self) -> usize {
        usize::from(self.end - self.start)
    }

    pub(crate) fn first(self) -> Place {
        Place { run: self.run, offset: self.start }
    }

    pub(crate) fn last(self) -> Place {
        Place { run: self.run, offset: self.end - 1 }
    }

    pub(crate) fn places(self) -> impl Iterator<Item = Place> {
        (self.start..self.end).map(move |offset| Place { run: self.run, offset })
    }

    /// Grows to take in `other`, if that lies right before or after it.
    pub(crate) fn join(&mut self, other: Self) -> bool {
        let touches = self.run == other.run && (self.end == other.start || other.end == self.start);
        if touches {
            self.start = self.start.min(other.start);
            self.end = self.end.max(other.end);
        }
        touches
    }
}

/// The end of a chain: what the next block follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tip {
    pub(crate) hash: BlockHash,
    /// The chain's length in blocks.
    pub(crate) depth: u32,
    /// Where `hash` is stored, if it is.
    pub(crate) place: Option<Place>,
}

impl Tip {
    /// The empty chain of the namespace whose root is `hash`.
    pub(crate) fn root(hash: BlockHash) -> Self {
        Self { hash, depth: 0, place: None }
    }
}
