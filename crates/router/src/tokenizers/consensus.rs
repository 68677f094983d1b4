//! What the workers of one model and one kind of engine have shown about its tokenizer.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use parking_lot::RwLock;
use warmlane_prompt::EngineSettings;

/// A prompt is tokenized once for all such workers, so the router goes by what most of them do.
#[derive(Default)]
pub(super) struct Consensus {
    /// The workers whose tokens differ from the router's, less those whose tokens agree.
    balance: AtomicIsize,
    pub(super) settings: RwLock<Option<Arc<EngineSettings>>>,
}

impl Consensus {
    pub(super) fn differs(&self) -> bool {
        self.balance.load(Ordering::Relaxed) > 0
    }

    pub(super) fn vote_agrees(self: &Arc<Self>) -> Vote {
        self.vote(-1)
    }

    pub(super) fn vote_differs(self: &Arc<Self>) -> Vote {
        self.vote(1)
    }

    fn vote(self: &Arc<Self>, weight: isize) -> Vote {
        self.balance.fetch_add(weight, Ordering::Relaxed);
        Vote { consensus: self.clone(), weight }
    }
}

/// One worker's say, which counts until it is dropped.
pub(super) struct Vote {
    consensus: Arc<Consensus>,
    weight: isize,
}

impl Vote {
    pub(super) fn differs(&self) -> bool {
        self.weight > 0
    }
}

impl Drop for Vote {
    fn drop(&mut self) {
        self.consensus.balance.fetch_sub(self.weight, Ordering::Relaxed);
    }
}
