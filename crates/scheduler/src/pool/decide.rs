//! From a request and the pool's state to candidates, and from those to a decision.

use std::sync::Arc;
use std::time::Duration;

use warmlane_core::{BlockHash, Decision, Fidelity, Layout, PoolRole, Tier, View};
use warmlane_selector::{Candidate, Context, select};

use super::Pool;
use super::lineup::Entrant;
use crate::caches::{Sighting, deliverable_tokens};
use crate::{Ask, Refusal};

/// How the members stand towards one request. Its buffers serve one decision after another.
#[derive(Debug, Default)]
pub(super) struct Survey {
    /// By position in the lineup's layouts.
    sightings: Vec<Sighting>,
    /// The entrants of one layout that the request may go to, when that is not all of them.
    narrowed: Vec<Entrant>,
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
        let lineup = Arc::clone(self.lineup());
        let filter = ask.filter();
        let excludes_busy = busy == Busy::Excluded && self.config.queue.has_busy_limit();
        let mut survey = std::mem::take(&mut self.survey);
        let Survey { sightings, narrowed, candidates, any_eligible, best_cached_tokens, fork } =
            &mut survey;
        sightings.resize_with(lineup.layouts.len(), Sighting::default);
        candidates.clear();
        (*any_eligible, *best_cached_tokens, *fork) = (false, 0, None);

        for ((&layout, all), sighting) in lineup.layouts.iter().zip(&lineup.entrants).zip(sightings)
        {
            let view = view_for(ask, layout);
            self.caches.sight(view.hashes(), &self.ledger, sighting);
            let everyone = filter.admits_all() && !excludes_busy;
            if !everyone {
                let place = |one: &Entrant| self.place(one.slot);
                let admitted =
                    |one: &&Entrant| place(one).is_some_and(|place| place.meets(&filter));
                narrowed.clear();
                narrowed.extend(all.iter().filter(admitted));
            }

            let eligible = if everyone { all } else { &*narrowed };
            let expected = || eligible.iter().map(|one| sighting.expected[one.slot.index()]);
            let best = expected().max().unwrap_or(0);
            *any_eligible |= !eligible.is_empty();
            if deliverable_tokens(&view, best) > *best_cached_tokens {
                *best_cached_tokens = deliverable_tokens(&view, best);
                let holders = expected().filter(|&blocks| blocks == best).count() as u32;
                let (known, rest) =
                    view.hashes().split_at_checked(best as usize).unwrap_or_default();
                *fork = known.last().filter(|_| !rest.is_empty()).map(|&last| (last, holders));
            }

            if excludes_busy {
                narrowed.retain(|one| {
                    self.place(one.slot).is_some_and(|place| !self.is_busy(one.slot, place))
                });
            }
            let open = if everyone { all } else { &*narrowed };
            let first = candidates.len();
            candidates.extend(self.describe(open, &view, sighting, lineup.available, now));
            credit_slower_tiers(&mut candidates[first..], sighting, layout);
        }
        if lineup.layouts.len() > 1 {
            candidates.sort_unstable_by_key(|one| one.slot);
        }
        self.survey = survey;
    }

    /// The candidates that `entrants` make, as far as their GPU caches go.
    fn describe(
        &self,
        entrants: &[Entrant],
        view: &View,
        sighting: &Sighting,
        members: usize,
        now: Duration,
    ) -> impl Iterator<Item = Candidate> {
        let (tokens, size) = (view.tokens(), view.layout().block_size().get());
        let (blocks, now, predict) =
            (tokens.div_ceil(size), now.as_secs_f64(), self.habits.predict);
        let (confirmed, remembered) = (sighting.confirmed.device(), sighting.remembered.device());
        let (expected, running) = (&*sighting.expected, &*sighting.running);
        let share = self.spread.shares(members);
        entrants.iter().map(move |&Entrant { slot, capacity_tokens }| {
            let held = |blocks: &[u32]| blocks.get(slot.index()).copied().unwrap_or(0);
            let cached =
                if predict { held(expected) } else { held(confirmed).max(held(remembered)) };
            let (load, outlook) = (self.ledger.load(slot), self.pace.outlook(slot));
            let mut one = Candidate::new(slot, tokens);
            one.device_tokens = cached * size;
            one.new_tokens = (blocks - held(running)).saturating_mul(size);
            one.requests = load.requests;
            one.prefill_tokens = load.prefill_tokens;
            one.active_tokens = load.blocks * f64::from(size);
            one.capacity_tokens = capacity_tokens;
            one.backlog_seconds = outlook.backlog(now);
            one.slowness = outlook.slowness;
            one.share = share(slot);
            one
        })
    }

    /// Picks among the candidates of the last survey, which was for `ask`.
    pub(super) fn choose(&mut self, ask: &Ask, draw: f64) -> Option<Choice> {
        let lineup = Arc::clone(self.lineup());
        let mut context = Context::new(lineup.largest_block);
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
        let view = view_for(ask, self.place(slot)?.member.layout);
        let layout = lineup.layouts.iter().position(|&layout| layout == view.layout())?;
        let chosen = deliverable_tokens(&view, self.survey.sighting(layout).expected[slot.index()]);
        let (id, roster) = (ask.id.clone(), lineup.roster.clone());
        let decision = Decision::new(id, self.config.role, view.tokens(), card, row, roster)?
            .with_cached_tokens(self.survey.best_cached_tokens, chosen);
        Some(Choice { decision, winner, layout, view })
    }

    pub(super) fn is_load_only(&self, ask: &Ask) -> bool {
        self.config.role == PoolRole::Decode && !ask.local_prefill
    }
}

fn credit_slower_tiers(candidates: &mut [Candidate], sighting: &Sighting, layout: Layout) {
    if sighting.confirmed.host().is_empty() && sighting.confirmed.disk().is_empty() {
        return;
    }
    for one in candidates {
        // They continue the confirmed prefix, and a guess may have covered part of them already.
        let tokens = |tier| sighting.confirmed.get(one.slot, tier) * layout.block_size().get();
        let through_host = tokens(Tier::Device) + tokens(Tier::Host);
        let through_disk = through_host + tokens(Tier::Disk);
        one.host_tokens = through_host.saturating_sub(one.device_tokens);
        one.disk_tokens = through_disk.saturating_sub(one.device_tokens + one.host_tokens);
    }
}

fn view_for(ask: &Ask, layout: Layout) -> View {
    let unhashed = || View::new(layout, ask.prompt.tokens(), [], Fidelity::Prefix);
    ask.prompt.view(layout).cloned().unwrap_or_else(unhashed)
}
