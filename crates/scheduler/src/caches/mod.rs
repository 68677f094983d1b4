//! What each member has cached: confirmed by events, remembered from routing, or about to be
//! confirmed. Also the corrections, when an engine's reply shows one of these to be wrong.
//!
//! A prompt that is routed to a member goes through these states:
//!
//! ```text
//!  claim                close
//! ------> running --+-- the engine never computed it ---------> forgotten
//!                   +-- events already show all of it --------> confirmed, until events evict it
//!                   +-- events cannot be relied on for it ----> remembered, least recently used
//!                   +-- events can show it up to an image ----> remembered, until they evict that
//!                   +-- otherwise --> unconfirmed --+- events -> confirmed
//!                                                   +- 2 s ----> forgotten
//! ```
//!
//! A member's index goes through these:
//!
//! ```text
//!            a reply delivers under half of what was
//!            confirmed, and no eviction explains it
//!  believed ----------------------------------------> suspect ---- 250 ms ----> dropped
//!   ^    ^                                              |                          |
//!   |    +------ a removal or a clear explains it ------+                          |
//!   +------------------------------ a clear or a restart --------------------------+
//! ```
//!
//! A suspect index earns its member no credit. A dropped one starts empty and follows events again,
//! but cannot place blocks whose parents it has lost. So in both states, routed prompts are
//! remembered as well.

mod backoff;
mod index;
mod tails;
mod unconfirmed;

use std::time::Duration;

use warmlane_core::{BlockHash, CacheEvent, Fidelity, Slot, Tier, View};
use warmlane_indexer::{Applied, ApproximateIndex, CacheIndex, Overlaps};
use warmlane_ledger::Ledger;

use self::backoff::MissBackoff;
use self::tails::{TailId, Tails};
use self::unconfirmed::UnconfirmedPrompts;
use crate::config::{Knowledge, Member};

/// How long after a miss the event that explains it may still come.
const SUSPECT_FOR: Duration = Duration::from_millis(250);

/// The leading blocks of one view that each slot holds, by source of knowledge.
#[derive(Debug, Default)]
pub(crate) struct PrefixMatch {
    /// Shown by events.
    pub(crate) confirmed: Overlaps,
    /// Routed there earlier, where events cannot be relied on.
    pub(crate) remembered: Overlaps,
    /// The part of `remembered` that comes from prompts with media. Only a buffer.
    tails: Vec<u32>,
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
    /// The member's [`SlotCache::losses`] at the time.
    losses: u64,
    /// The prompt's entry among the [`Tails`], if it belongs there.
    tail: Option<TailId>,
    /// The engine is known to have got through the prompt.
    pub(crate) computed: bool,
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
    /// The member publishes events, if perhaps with gaps.
    has_events: bool,
    /// The member says that its events are absent or have gaps.
    events_incomplete: bool,
    /// The index was dropped while the engine kept its blocks, so new blocks may be orphans.
    index_dropped: bool,
    /// How often that has happened.
    index_drops: u64,
    index_version: u64,
    /// A miss is waiting for the event that explains it. Until then the index is not believed.
    suspect_until: Option<Duration>,
    /// Counts the batches of events that took something away.
    losses: u64,
    backoff: MissBackoff,
    /// The engine had nothing at all of the last remembered prompt that it was sent.
    last_was_total_miss: bool,
}

impl SlotCache {
    fn events_unreliable(&self) -> bool {
        self.events_incomplete || self.index_dropped || self.suspect_until.is_some()
    }
}

pub(crate) struct Caches {
    index: Box<dyn CacheIndex>,
    reclaims_later: bool,
    approximate: ApproximateIndex,
    /// Whether a prompt was ever remembered. Most pools never need to search for one.
    remembering: bool,
    tails: Tails,
    unconfirmed: UnconfirmedPrompts,
    slots: Vec<SlotCache>,
    /// The slots whose index is suspect, in the order of their deadlines.
    suspects: Vec<Slot>,
}

impl Caches {
    pub(crate) fn new(index: Box<dyn CacheIndex>) -> Self {
        Self {
            index,
            reclaims_later: false,
            approximate: ApproximateIndex::new(),
            remembering: false,
            tails: Tails::default(),
            unconfirmed: UnconfirmedPrompts::default(),
            slots: Vec::new(),
            suspects: Vec::new(),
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
        cache.has_events = member.knowledge != Knowledge::Approximate;
        cache.events_incomplete = member.knowledge != Knowledge::Events;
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
        self.drop_index(slot);
        self.emptied(slot);
    }

    pub(crate) fn apply(&mut self, slot: Slot, events: &[CacheEvent]) -> Applied {
        let applied = self.apply_to_index(slot, events);
        if applied.cleared {
            self.emptied(slot);
        } else if applied.removed > 0 {
            self.explain_misses(slot);
            self.tails.follow_evictions(slot, &*self.index);
        }
        if applied.stored > 0 {
            self.tails.follow_stores(slot, &*self.index);
            // A prompt that stayed in the list after its confirmation would mask its eviction.
            self.unconfirmed.remove_if(slot, |view| holds_all(&*self.index, slot, view));
        }
        applied
    }

    /// Overwrites `found` with what each slot holds of `hashes`.
    pub(crate) fn lookup(&self, hashes: &[BlockHash], running: &Ledger, found: &mut PrefixMatch) {
        self.index.lookup(hashes, &mut found.confirmed);
        for &slot in &self.suspects {
            for tier in Tier::ALL {
                found.confirmed.set(slot, tier, 0);
            }
        }
        if self.remembering {
            self.approximate.lookup(hashes, &mut found.remembered);
        }
        if !self.tails.is_unused() {
            found.tails.clear();
            found.tails.resize(self.slots.len(), 0);
            self.tails.raise_to_match(hashes, &mut found.tails);
            for (slot, &blocks) in (0..).map(Slot::new).zip(&found.tails) {
                if blocks > found.remembered.get(slot, Tier::Device) {
                    found.remembered.set(slot, Tier::Device, blocks);
                }
            }
        }
        found.running.clear();
        found.running.resize(self.slots.len(), 0);
        running.shared(hashes, &mut found.running);
        found.expected.clone_from(&found.running);
        self.unconfirmed.raise_to_match(hashes, &mut found.expected);
        for source in [found.confirmed.device(), found.remembered.device()] {
            for (most, &blocks) in found.expected.iter_mut().zip(source) {
                *most = blocks.max(*most);
            }
        }
    }

    /// Notes that `slot` is being sent `view`. `found` is the latest lookup of that view.
    pub(crate) fn claim(&mut self, slot: Slot, view: View, found: &PrefixMatch) -> Claim {
        let tail = self.remember(slot, &view);
        Claim {
            slot,
            view,
            confirmed: found.confirmed.get(slot, Tier::Device),
            remembered: found.remembered.get(slot, Tier::Device),
            running: found.running[slot.index()],
            losses: self.slots[slot.index()].losses,
            tail,
            computed: false,
        }
    }

    /// Notes that another router has sent `view` to `slot`. No reply will be audited against it.
    pub(crate) fn claim_elsewhere(&mut self, slot: Slot, view: View) -> Claim {
        let remembered = self.approximate.overlap(slot, view.hashes());
        let tail = self.remember(slot, &view);
        let losses = self.slots[slot.index()].losses;
        Claim { slot, view, confirmed: 0, remembered, running: 0, losses, tail, computed: false }
    }

    /// Decides what stays known of a prompt whose request has ended.
    pub(crate) fn close(&mut self, claim: Claim, now: Duration) {
        let Claim { slot, view, remembered, computed, tail, .. } = claim;
        if let Some(tail) = tail {
            // If the prompt's entry has gone, the engine has since evicted or reset its exact part.
            // It holds the prompt only if it went on to compute that again.
            let undisturbed = self.tails.remove(slot, tail);
            let shown = self.index.overlap(slot, view.exact_hashes());
            if computed && (undisturbed || shown == view.exact_blocks()) {
                self.tails.remove_prefixes_of(slot, &view);
                self.remember(slot, &view);
            }
            return;
        }
        let remembers = self.remembers(slot, &view);
        if !computed || self.confirms(slot, &view) {
            // The guess was wrong, or events now speak for the prompt and will report its eviction.
            if remembers {
                self.approximate.forget(slot, view.hashes(), remembered);
            }
        } else if remembers {
            self.remember(slot, &view);
        } else {
            self.unconfirmed.insert(slot, view, now);
        }
    }

    /// Compares a claim with the cached tokens that the engine reported, and corrects whichever
    /// source of knowledge promised too much.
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

        // The count for a prompt with media is scaled by an estimate, so it can fall short of an
        // exact part that was all there. Only a count of nothing shows that the index is wrong.
        let is_mixed = view.fidelity() == Fidelity::Mixed;
        let index_missed = short_of(confirmed) && (!is_mixed || delivered == 0);
        // A long exact part that was delivered must not hide the loss of a short tail.
        let exact = view.exact_blocks().saturating_mul(block);
        let tail_missed =
            remembered > exact && short_of(remembered) && delivered < exact.midpoint(remembered);

        if index_missed {
            let explained = cache.losses != claim.losses || cache.suspect_until.is_some();
            if explained {
                return;
            }
            let counts_against_index = cache.backoff.record_miss();
            if counts_against_index && far_short_of(confirmed) {
                cache.suspect_until = Some(now.saturating_add(SUSPECT_FOR));
                self.suspects.push(*slot);
                self.forget_guesses(*slot, claim.tail);
            }
        } else if (far_short_of(remembered) || tail_missed) && claim.remembered > claim.running {
            let total_miss = delivered < block;
            let second_in_a_row = total_miss && cache.last_was_total_miss;
            cache.last_was_total_miss = total_miss;
            if second_in_a_row {
                self.forget_guesses(*slot, claim.tail);
            } else {
                self.approximate.forget(*slot, view.hashes(), delivered / block);
                let first_missing = (delivered / block).max(view.exact_blocks());
                self.tails.remove_sharing(*slot, view, first_missing as usize, claim.tail);
            }
        } else if confirmed.max(remembered) > block && !short_of(remembered) {
            cache.last_was_total_miss = false;
            cache.backoff.record_hit();
        }
    }

    /// Gives up on the events that are overdue: unconfirmed prompts go, and so do suspect indexes.
    pub(crate) fn expire(&mut self, now: Duration) {
        self.unconfirmed.expire(now);
        while let Some(&slot) = self.suspects.first() {
            let cache = &mut self.slots[slot.index()];
            if cache.suspect_until.is_none_or(|until| until > now) {
                break;
            }
            cache.index_dropped = true;
            cache.index_drops += 1;
            cache.backoff.back_off();
            self.drop_index(slot);
            self.tails.follow_dropped_index(slot);
            self.explain_misses(slot);
        }
    }

    /// Whether `slot`'s events cannot be relied on to show all of `view`.
    pub(crate) fn remembers(&self, slot: Slot, view: &View) -> bool {
        let has_inexact_blocks = view.exact_hashes().len() < view.hashes().len();
        self.slots[slot.index()].events_unreliable() || has_inexact_blocks
    }

    /// Whether events show all of `view` on `slot`.
    pub(crate) fn confirms(&self, slot: Slot, view: &View) -> bool {
        self.slots[slot.index()].suspect_until.is_none() && holds_all(&*self.index, slot, view)
    }

    /// The blocks that the pool knows or guesses `slot` to hold.
    pub(crate) fn blocks(&self, slot: Slot) -> usize {
        self.index.blocks(slot).max(self.approximate.blocks(slot))
    }

    /// Remembers `view` unless events will show it all. A prompt of which they will show only the
    /// beginning goes among the tails, and its id there is returned.
    fn remember(&mut self, slot: Slot, view: &View) -> Option<TailId> {
        if !self.remembers(slot, view) {
            return None;
        }
        self.remembering = true;
        let cache = &self.slots[slot.index()];
        let partly_exact = (1..view.hashes().len()).contains(&view.exact_hashes().len());
        if cache.has_events && partly_exact {
            return Some(self.tails.insert(slot, view, cache.capacity_blocks, &*self.index));
        }
        self.approximate.record(slot, view.hashes());
        None
    }

    /// Notes that the engine and the index have both started from nothing.
    fn emptied(&mut self, slot: Slot) {
        self.slots[slot.index()].index_dropped = false;
        self.explain_misses(slot);
        self.forget_guesses(slot, None);
    }

    /// Notes that the index has lost blocks, which accounts for a miss of any earlier request.
    fn explain_misses(&mut self, slot: Slot) {
        let cache = &mut self.slots[slot.index()];
        cache.losses += 1;
        if cache.suspect_until.take().is_some() {
            self.suspects.retain(|&suspect| suspect != slot);
        }
    }

    /// Forgets all that `slot` is thought to hold without events to confirm it. `spared` is a
    /// prompt that the engine has just computed.
    fn forget_guesses(&mut self, slot: Slot, spared: Option<TailId>) {
        let cache = &mut self.slots[slot.index()];
        cache.last_was_total_miss = false;
        self.approximate.drop_slot(slot);
        self.approximate.set_capacity(slot, cache.capacity_blocks);
        self.tails.clear(slot, spared);
        self.unconfirmed.remove_if(slot, |_| true);
    }
}

fn holds_all(index: &dyn CacheIndex, slot: Slot, view: &View) -> bool {
    index.overlap(slot, view.hashes()) as usize >= view.hashes().len()
}
