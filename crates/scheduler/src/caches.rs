//! What each member has cached: confirmed by events, remembered from routing, or about to be
//! confirmed. Also the corrections, when an engine's reply shows one of these to be wrong.

use std::collections::VecDeque;
use std::time::Duration;

use warmlane_core::{BlockHash, CacheEvent, Fidelity, Slot, Tier, View};
use warmlane_indexer::{Applied, ApproximateIndex, CacheIndex, ImportError, Overlaps, Segment};
use warmlane_ledger::{BookingId, Entry, Ledger};

use crate::trust::Trust;
use crate::{Knowledge, Member};

/// How long a finished prompt counts as cached while its events are awaited.
const LINGER: Duration = Duration::from_secs(2);
const MAX_LINGERING: usize = 1024;

/// How long after a miss the event that explains it may still come.
const GRACE: Duration = Duration::from_millis(250);

/// The leading blocks of one view that each slot holds, by source of knowledge.
#[derive(Debug, Default)]
pub(crate) struct Sighting {
    pub(crate) confirmed: Overlaps,
    pub(crate) remembered: Overlaps,
    /// Held by running requests.
    pub(crate) running: Vec<u32>,
    /// The most by any source, finished requests whose events have not come included.
    pub(crate) expected: Vec<u32>,
}

/// What the pool believed of a prompt when it was booked, in blocks.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) slot: Slot,
    pub(crate) view: View,
    confirmed: u32,
    remembered: u32,
    running: u32,
    losses: u64,
}

impl Claim {
    pub(crate) fn confirmed_tokens(&self) -> u32 {
        deliverable_tokens(&self.view, self.confirmed)
    }
}

/// The tokens that an engine reports for `blocks` cached blocks: it always computes the last token.
pub(crate) fn deliverable_tokens(view: &View, blocks: u32) -> u32 {
    let size = view.layout().block_size().get();
    blocks.min(view.tokens().saturating_sub(1) / size) * size
}

#[derive(Debug, Default)]
struct SlotCache {
    capacity_blocks: usize,
    /// Its events are absent or incomplete, by the member's own account.
    patchy: bool,
    /// Its engine's ids were dropped while the engine kept them, so its stores may be orphans.
    disowned: bool,
    /// A miss is waiting for its explanation. Until then the index is not believed.
    doubted_until: Option<Duration>,
    /// Counts the batches that took something away.
    losses: u64,
    trust: Trust,
    /// The last remembered prompt that it was sent was not there at all.
    missed: bool,
}

impl SlotCache {
    fn remembers(&self, view: &View) -> bool {
        let blind = self.patchy || self.disowned || self.doubted_until.is_some();
        blind || view.fidelity() == Fidelity::Text
    }
}

struct Lingering {
    until: Duration,
    slot: Slot,
    view: View,
    id: BookingId,
}

pub(crate) struct Caches {
    index: Box<dyn CacheIndex>,
    approximate: ApproximateIndex,
    /// Whether `approximate` was ever written; most pools never need to search it.
    remembering: bool,
    slots: Vec<SlotCache>,
    /// Oldest first. `lingering_prompts` holds the same prompts, for lookup.
    lingering: VecDeque<Lingering>,
    lingering_prompts: Ledger,
    doubted: Vec<Slot>,
}

impl Caches {
    pub(crate) fn new(index: Box<dyn CacheIndex>) -> Self {
        Self {
            index,
            approximate: ApproximateIndex::new(),
            remembering: false,
            slots: Vec::new(),
            lingering: VecDeque::new(),
            lingering_prompts: Ledger::new(),
            doubted: Vec::new(),
        }
    }

    /// Takes on a new or changed member.
    pub(crate) fn configure(&mut self, slot: Slot, member: &Member) {
        if self.slots.len() <= slot.index() {
            self.slots.resize_with(slot.index() + 1, SlotCache::default);
        }
        let tokens = member.capacity_tokens.unwrap_or(Member::ASSUMED_CAPACITY_TOKENS);
        let blocks = usize::try_from(tokens / u64::from(member.block_size())).unwrap_or(usize::MAX);
        let cache = &mut self.slots[slot.index()];
        cache.capacity_blocks = blocks;
        cache.patchy = member.knowledge != Knowledge::Events;
        self.approximate.set_capacity(slot, blocks);
    }

    /// Forgets a member that has left.
    pub(crate) fn remove(&mut self, slot: Slot) {
        self.forget(slot);
        self.approximate.drop_slot(slot);
        self.slots[slot.index()] = SlotCache::default();
    }

    /// Forgets all that a member has cached.
    pub(crate) fn forget(&mut self, slot: Slot) {
        self.index.drop_slot(slot);
        self.emptied(slot);
    }

    pub(crate) fn apply(&mut self, slot: Slot, events: &[CacheEvent]) -> Applied {
        let applied = self.index.apply(slot, events);
        if applied.cleared {
            self.emptied(slot);
        } else if applied.removed > 0 {
            self.explain_misses(slot);
        }
        if applied.stored > 0 {
            // Once confirmed, a prompt must stop lingering, or that would mask its eviction.
            self.stop_lingering(|index, one| one.slot == slot && holds_all(index, slot, &one.view));
        }
        applied
    }

    /// Fills `sighting` with what each slot holds of `hashes`.
    pub(crate) fn sight(&self, hashes: &[BlockHash], running: &Ledger, sighting: &mut Sighting) {
        self.index.lookup(hashes, &mut sighting.confirmed);
        for &slot in &self.doubted {
            Tier::ALL.into_iter().for_each(|tier| sighting.confirmed.set(slot, tier, 0));
        }
        if self.remembering {
            self.approximate.lookup(hashes, &mut sighting.remembered);
        }
        let Sighting { confirmed, remembered, running: in_flight, expected } = sighting;
        in_flight.clear();
        in_flight.resize(self.slots.len(), 0);
        running.shared(hashes, in_flight);
        expected.clone_from(in_flight);
        self.lingering_prompts.shared(hashes, expected);
        for source in [confirmed.device(), remembered.device()] {
            expected.iter_mut().zip(source).for_each(|(most, &blocks)| *most = blocks.max(*most));
        }
    }

    /// Notes that `slot` is being sent `view`, of which `sighting` is the latest.
    pub(crate) fn claim(&mut self, slot: Slot, view: View, sighting: &Sighting) -> Claim {
        self.remember(slot, &view);
        Claim {
            slot,
            view,
            confirmed: sighting.confirmed.get(slot, Tier::Device),
            remembered: sighting.remembered.get(slot, Tier::Device),
            running: sighting.running[slot.index()],
            losses: self.slots[slot.index()].losses,
        }
    }

    /// Notes that another router has sent `view` to `slot`. No reply will be audited against it.
    pub(crate) fn claim_elsewhere(&mut self, slot: Slot, view: View) -> Claim {
        let remembered = self.approximate.overlap(slot, view.hashes());
        self.remember(slot, &view);
        let losses = self.slots[slot.index()].losses;
        Claim { slot, view, confirmed: 0, remembered, running: 0, losses }
    }

    /// Closes a claim. `computed` says whether the engine got through the prompt.
    pub(crate) fn settle(&mut self, claim: Claim, computed: bool, now: Duration) {
        let Claim { slot, view, remembered, .. } = claim;
        let remembers = self.remembers(slot, &view);
        if !computed || self.confirms(slot, &view) {
            // The guess was wrong, or events now speak for the prompt and will report its eviction.
            if remembers {
                self.approximate.forget(slot, view.hashes(), remembered);
            }
        } else if remembers {
            self.remember(slot, &view);
        } else {
            if self.lingering.len() == MAX_LINGERING {
                self.drop_oldest_lingering();
            }
            let id = self.lingering_prompts.book(Entry::new(slot, &view));
            self.lingering.push_back(Lingering {
                until: now.saturating_add(LINGER),
                slot,
                view,
                id,
            });
        }
    }

    /// Compares a claim with the cached tokens that the engine reported.
    pub(crate) fn audit(&mut self, claim: &Claim, delivered: u32, now: Duration) {
        let Claim { slot, view, .. } = claim;
        let block = view.layout().block_size().get();
        let short_of = |tokens: u32| delivered.saturating_add(block) < tokens;
        // What is missing of this prompt is there again, now that it has been computed. But to have
        // lost most of it is a sign that the rest of the cache has gone too.
        let far_short_of = |tokens: u32| short_of(tokens) && delivered < tokens / 2;
        let confirmed = claim.confirmed_tokens();
        let remembered = deliverable_tokens(view, claim.remembered);
        let cache = &mut self.slots[slot.index()];

        if short_of(confirmed) {
            let unexplained = cache.losses == claim.losses && cache.doubted_until.is_none();
            if unexplained && cache.trust.promise_broken() && far_short_of(confirmed) {
                cache.doubted_until = Some(now.saturating_add(GRACE));
                self.doubted.push(*slot);
                self.forget_guesses(*slot);
            }
        } else if far_short_of(remembered) && claim.remembered > claim.running {
            let missed = delivered < block;
            if std::mem::replace(&mut cache.missed, missed) && missed {
                self.forget_guesses(*slot);
            } else {
                self.approximate.forget(*slot, view.hashes(), delivered / block);
            }
        } else if confirmed.max(remembered) > block && !short_of(remembered) {
            cache.missed = false;
            cache.trust.promise_kept();
        }
    }

    /// Ends what has waited long enough for its events.
    pub(crate) fn expire(&mut self, now: Duration) {
        while self.lingering.front().is_some_and(|oldest| oldest.until <= now) {
            self.drop_oldest_lingering();
        }
        while let Some(&slot) = self.doubted.first()
            && let cache = &mut self.slots[slot.index()]
            && cache.doubted_until.is_some_and(|until| until <= now)
        {
            cache.disowned = true;
            cache.trust.corrected();
            self.index.drop_slot(slot);
            self.explain_misses(slot);
        }
    }

    /// Whether `slot`'s events cannot be relied on to show `view`.
    pub(crate) fn remembers(&self, slot: Slot, view: &View) -> bool {
        self.slots[slot.index()].remembers(view)
    }

    /// Whether events show all of `view` on `slot`.
    pub(crate) fn confirms(&self, slot: Slot, view: &View) -> bool {
        self.slots[slot.index()].doubted_until.is_none() && holds_all(&*self.index, slot, view)
    }

    pub(crate) fn index(&self) -> &dyn CacheIndex {
        &*self.index
    }

    pub(crate) fn import(&mut self, slot: Slot, segments: &[Segment]) -> Result<(), ImportError> {
        self.index.import(slot, segments)?;
        self.explain_misses(slot);
        Ok(())
    }

    /// The blocks that the pool knows or guesses `slot` to hold.
    pub(crate) fn blocks(&self, slot: Slot) -> usize {
        self.index.blocks(slot).max(self.approximate.blocks(slot))
    }

    fn remember(&mut self, slot: Slot, view: &View) {
        if self.remembers(slot, view) {
            self.remembering = true;
            self.approximate.record(slot, view.hashes());
        }
    }

    /// The engine and the index have both started from nothing.
    fn emptied(&mut self, slot: Slot) {
        self.slots[slot.index()].disowned = false;
        self.explain_misses(slot);
        self.forget_guesses(slot);
    }

    /// The index has lost blocks, which accounts for a miss of any request booked before now.
    fn explain_misses(&mut self, slot: Slot) {
        let cache = &mut self.slots[slot.index()];
        cache.losses += 1;
        if cache.doubted_until.take().is_some() {
            self.doubted.retain(|&doubted| doubted != slot);
        }
    }

    fn forget_guesses(&mut self, slot: Slot) {
        let cache = &mut self.slots[slot.index()];
        cache.missed = false;
        self.approximate.drop_slot(slot);
        self.approximate.set_capacity(slot, cache.capacity_blocks);
        self.stop_lingering(|_, one| one.slot == slot);
    }

    fn stop_lingering(&mut self, which: impl Fn(&dyn CacheIndex, &Lingering) -> bool) {
        self.lingering.retain(|one| {
            let stops = which(&*self.index, one);
            if stops {
                self.lingering_prompts.free(one.id);
            }
            !stops
        });
    }

    fn drop_oldest_lingering(&mut self) {
        if let Some(oldest) = self.lingering.pop_front() {
            self.lingering_prompts.free(oldest.id);
        }
    }
}

fn holds_all(index: &dyn CacheIndex, slot: Slot, view: &View) -> bool {
    index.overlap(slot, view.hashes()) as usize >= view.hashes().len()
}
