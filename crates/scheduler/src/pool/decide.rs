//! From a request and the pool's state to candidates, and from those to a decision.

use std::time::Duration;

use warmlane_core::{BlockHash, Decision, Fidelity, Layout, PoolRole, Slot, Tier, View};
use warmlane_selector::{Candidate, Context, Filter, select};

use super::{Lineup, Pool, available};
use crate::caches::{Sighting, deliverable_tokens};
use crate::{Ask, Refusal};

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
    /// The block after which the prompt differs from all that they hold, and how many hold that.
    pub(super) fork: Option<(BlockHash, u32)>,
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
        self.survey(ask, Busy::Excluded, now);
        if self.survey.candidates.is_empty() {
            self.survey(ask, Busy::Included, now);
        }
        let draw = self.rng.clone().f64();
        self.choose(ask, draw).map(|choice| choice.decision).ok_or(ask.stranded())
    }

    /// Lists the candidates for `ask`.
    pub(super) fn survey(&mut self, ask: &Ask, busy: Busy, now: Duration) {
        let Lineup { layouts, available: members, .. } = self.lineup();
        let (layouts, members, now) = (layouts.clone(), *members, now.as_secs_f64());
        let share = self.spread.shares(members);
        let filter = Some(ask.filter()).filter(|filter| !filter.admits_all());
        let Survey { sightings, candidates, any_eligible, best_cached_tokens, fork } =
            &mut self.survey;
        sightings.resize_with(layouts.len(), Sighting::default);
        candidates.clear();
        (*any_eligible, *best_cached_tokens, *fork) = (false, 0, None);

        for (position, (&layout, sighting)) in layouts.iter().zip(sightings).enumerate() {
            let view = view_for(ask, layout);
            self.caches.sight(view.hashes(), &self.ledger, sighting);
            let size = layout.block_size().get();
            let (prompt_blocks, mut best, mut holders) = (view.tokens().div_ceil(size), 0, 0);

            for (slot, place) in available(&self.places) {
                let admitted = |filter: &Filter| filter.admits(place.member.target.worker());
                if place.layout != position || !filter.as_ref().is_none_or(admitted) {
                    continue;
                }
                let (known, expected) = cached_blocks(sighting, slot);
                holders = if expected > best { 1 } else { holders + u32::from(expected == best) };
                best = best.max(expected);
                let load = self.ledger.load(slot);
                if busy == Busy::Excluded && self.config.queue.is_busy(&place.member, load) {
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
                let capacity = place.member.capacity_tokens;
                one.capacity_tokens = capacity.map_or(f64::INFINITY, |tokens| tokens as f64);
                let outlook = self.pace.outlook(slot);
                one.backlog_seconds = outlook.backlog(now);
                one.slowness = outlook.slowness;
                one.share = share(slot);
                candidates.push(one);
            }
            *any_eligible |= holders > 0;
            if deliverable_tokens(&view, best) > *best_cached_tokens {
                *best_cached_tokens = deliverable_tokens(&view, best);
                let (known, rest) =
                    view.hashes().split_at_checked(best as usize).unwrap_or_default();
                *fork = known.last().filter(|_| !rest.is_empty()).map(|&last| (last, holders));
            }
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
        context.timing = *self.pace.timing();
        context.common_tokens = match (self.survey.best_cached_tokens, self.survey.fork) {
            (0, _) => Some(0),
            (_, None) => None,
            (tokens, Some((fork, holders))) => {
                self.spread.copy_is_due(fork, holders).map(|due| if due { tokens } else { 0 })
            }
        };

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
