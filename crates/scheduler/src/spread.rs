//! What keeps a quiet pool from collapsing onto one worker: who has had the recent requests, and
//! which prefixes many conversations begin with.

use warmlane_core::{BlockHash, Slot};

/// Shares look back over about this many requests a member.
const WINDOW: f64 = 64.0;

/// How many prefixes have their branches counted.
const FORKS: usize = 4096;

/// A prefix earns one more copy each time that this many prompts have branched from it.
const BRANCHES_PER_COPY: u32 = 3;

#[derive(Debug)]
pub(crate) struct Spread {
    /// Instead of old requests fading, each new one weighs a little more: `unit`.
    weights: Vec<f64>,
    total: f64,
    unit: f64,
    /// The last block of a prefix and its branches, in the place that the hash gives. A rival
    /// wears the count down before it takes the place.
    forks: Box<[(BlockHash, u32)]>,
}

impl Spread {
    pub(crate) fn new() -> Self {
        let forks = vec![(BlockHash::from_bits(0), 0); FORKS].into();
        Self { weights: Vec::new(), total: 0.0, unit: 1.0, forks }
    }

    /// Starts a slot afresh, when its member joins or leaves.
    pub(crate) fn reset(&mut self, slot: Slot) {
        self.weights.resize(self.weights.len().max(slot.index() + 1), 0.0);
        self.weights[slot.index()] = 0.0;
        self.total = self.weights.iter().sum();
    }

    /// Gives each slot's part of the recent requests, where 1 is an even part among `members`.
    pub(crate) fn shares(&self, members: usize) -> impl Fn(Slot) -> f64 {
        let scale = members as f64 / self.total.max(1.0);
        let weights = &*self.weights;
        move |slot| weights[slot.index()] * scale
    }

    /// Counts a request. On a slow worker it counts for more.
    pub(crate) fn routed(&mut self, slot: Slot, slowness: f64, members: usize) {
        self.unit *= 1.0 + 1.0 / (WINDOW * members as f64);
        if self.unit > 1e100 {
            self.weights.iter_mut().for_each(|weight| *weight /= self.unit);
            (self.total, self.unit) = (self.total / self.unit, 1.0);
        }
        self.weights[slot.index()] += self.unit * slowness;
        self.total += self.unit * slowness;
    }

    /// For a prompt that leaves all known ones after the block `fork`, which `holders` have: `None`
    /// if it is the first to, and so continues a conversation; else whether a copy is due.
    pub(crate) fn copy_is_due(&self, fork: BlockHash, holders: u32) -> Option<bool> {
        let (hash, branches) = self.forks[place(fork)];
        (hash == fork).then_some(branches / BRANCHES_PER_COPY >= holders)
    }

    /// Counts a prompt that branched after the block `fork`.
    pub(crate) fn branched(&mut self, fork: BlockHash) {
        match &mut self.forks[place(fork)] {
            (hash, branches) if *hash == fork => *branches = branches.saturating_add(1),
            (_, branches @ 3..) => *branches -= 1,
            // The prompt that brought the prefix was its first branch.
            entry => *entry = (fork, 2),
        }
    }
}

fn place(hash: BlockHash) -> usize {
    hash.to_bits() as usize % FORKS
}
