//! From a request and the pool's state to candidates, and from those to a decision.

use std::time::Duration;

use warmlane_core::{Decision, Fidelity, Layout, PoolRole, Slot, Tier, View};
use warmlane_ledger::Load;
use warmlane_selector::{Candidate, Context, Filter, select};

use super::{Pool, available};
use crate::caches::{Sighting, deliverable_tokens};
use crate::{Ask, Member, QueueConfig, Refusal};

/// How the members stand towards one request. Its buffers serve one decision after another.
#[derive(Debug, Default)]
pub(super) struct Survey {
    /// By position in the lineup's layouts.
    sightings: Vec<Sighting>,
    /// In slot order.
    candidates: Vec<Candidate>,
    /// Whether any member is eligible, busy or not.
    pub(super) any_eligible: bool,
    /// The most of the prompt that any eligible member holds, prediction included.
    pub(super) best_cached_tokens: u32,
}

/// Whether busy members are candidates.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Busy {
    Excluded,
    Included,
}

/// A decision, with what booking it takes.
pub(super) struct Choice {
    pub(super) decision: Decision,
    pub(super) winner: Candidate,
    pub(super) layout: usize,
    pub(super) view: View,
}

impl Survey {
    pub(super) fn sighting(&self, layout: usize) -> &Sighting {
        &self.sightings[layout]
    }
}

impl Pool {
    /// Decides as for a request that came now, but books nothing and changes no later decision.
    /// When all eligible members are busy, it chooses among those.
    pub fn query(&mut self, ask: &Ask, now: Duration) -> Result<Decision, Refusal> {
        self.advance(now);
        self.survey(ask, Busy::Excluded);
        if self.survey.candidates.is_empty() {
            self.survey(ask, Busy::Included);
        }
        let draw = self.rng.clone().f64();
        self.choose(ask, draw).map(|choice| choice.decision).ok_or(ask.stranded())
    }

    /// Lists the candidates for `ask`.
    pub(super) fn survey(&mut self, ask: &Ask, busy: Busy) {
        let layouts = self.layouts();
        let filter = Some(ask.filter()).filter(|filter| !filter.admits_all());
        let Survey { sightings, candidates, any_eligible, best_cached_tokens } = &mut self.survey;
        sightings.resize_with(layouts.len(), Sighting::default);
        candidates.clear();
        (*any_eligible, *best_cached_tokens) = (false, 0);

        for (position, (&layout, sighting)) in layouts.iter().zip(sightings).enumerate() {
            let view = view_for(ask, layout);
            self.caches.sight(view.hashes(), &self.ledger, sighting);
            let size = layout.block_size().get();
            let (prompt_blocks, mut best) = (view.tokens().div_ceil(size), 0);

            for (slot, place) in available(&self.places) {
                let admitted = |filter: &Filter| filter.admits(place.member.target.worker());
                if place.layout != position || !filter.as_ref().is_none_or(admitted) {
                    continue;
                }
                let (known, expected) = cached_blocks(sighting, slot);
                (*any_eligible, best) = (true, best.max(expected));
                let load = self.ledger.load(slot);
                if busy == Busy::Excluded && is_busy(&self.config.queue, &place.member, load) {
                    continue;
                }
                // The slower tiers continue the confirmed prefix, part of which a guess may cover.
                let device = if self.habits.predict { expected } else { known };
                let tier = |tier| sighting.confirmed.get(slot, tier);
                let through_host = tier(Tier::Device) + tier(Tier::Host);
                let through_disk = (through_host + tier(Tier::Disk)).max(device);
                let through_host = through_host.max(device);

                let mut one = Candidate::new(slot, view.tokens());
                one.device_tokens = device * size;
                one.host_tokens = (through_host - device) * size;
                one.disk_tokens = (through_disk - through_host) * size;
                one.new_tokens =
                    (prompt_blocks - sighting.running[slot.index()]).saturating_mul(size);
                one.requests = load.requests;
                one.prefill_tokens = load.prefill_tokens;
                one.active_tokens = load.blocks * f64::from(size);
                candidates.push(one);
            }
            *best_cached_tokens = deliverable_tokens(&view, best).max(*best_cached_tokens);
        }
        if layouts.len() > 1 {
            candidates.sort_unstable_by_key(|one| one.slot);
        }
    }

    /// Picks among the candidates of the last survey, which was for `ask`.
    pub(super) fn choose(&mut self, ask: &Ask, draw: f64) -> Option<Choice> {
        let lineup = self.lineup();
        let (roster, mut context) = (lineup.roster.clone(), Context::new(lineup.largest_block));
        context.load_only = self.is_load_only(ask);
        context.cursor = self.cursor;

        let candidates = &self.survey.candidates;
        let (card, row) = select(&*self.policy, &context, candidates, draw)?;
        let slot = card.row(row).slot();
        let winner = candidates[candidates.binary_search_by_key(&slot, |one| one.slot).ok()?];
        let place = self.place(slot)?;
        let view = view_for(ask, place.member.layout);
        let (_, expected) = cached_blocks(self.survey.sighting(place.layout), slot);
        let decision =
            Decision::new(ask.id.clone(), self.config.role, view.tokens(), card, row, roster)?
                .with_cached_tokens(
                    self.survey.best_cached_tokens,
                    deliverable_tokens(&view, expected),
                );
        Some(Choice { decision, winner, layout: place.layout, view })
    }

    pub(super) fn is_load_only(&self, ask: &Ask) -> bool {
        self.config.role == PoolRole::Decode && !ask.local_prefill
    }
}

/// The leading blocks that `slot` holds: without prediction, and with it.
#[inline]
fn cached_blocks(sighting: &Sighting, slot: Slot) -> (u32, u32) {
    let confirmed = sighting.confirmed.get(slot, Tier::Device);
    let known = confirmed.max(sighting.remembered.get(slot, Tier::Device));
    (known, known.max(sighting.running[slot.index()]).max(sighting.lingering[slot.index()]))
}

fn view_for(ask: &Ask, layout: Layout) -> View {
    let unhashed = || View::new(layout, ask.prompt.tokens(), [], Fidelity::Prefix);
    ask.prompt.view(layout).cloned().unwrap_or_else(unhashed)
}

#[inline]
pub(super) fn is_busy(limits: &QueueConfig, member: &Member, load: Load) -> bool {
    let full = |(fraction, capacity): (f64, u64)| {
        load.blocks * f64::from(member.block_size()) >= fraction * capacity as f64
    };
    let over = limits.max_concurrency.is_some_and(|most| load.requests >= most)
        || limits.busy_prefill_tokens.is_some_and(|most| load.prefill_tokens >= most.max(1))
        || limits.busy_kv_fraction.zip(member.capacity_tokens).is_some_and(full);
    over && load.requests > 0
}
