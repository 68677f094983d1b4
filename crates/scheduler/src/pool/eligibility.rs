//! From the workers that a request names to the slots that it may use.

use foldhash::HashMap;
use warmlane_core::Slot;

use super::members::{Availability, MemberState, available, present};
use crate::ask::Constraints;
use crate::slot_set::SlotSet;

/// The members by name, so that a request costs one lookup for each name that it gives.
#[derive(Debug)]
pub(super) struct Eligibility {
    available: SlotSet,
    /// By worker, the slot and number of each rank that is available or draining.
    ranks: HashMap<Box<str>, Vec<(Slot, u32)>>,
}

impl Eligibility {
    pub(super) fn of(slots: &[Option<MemberState>]) -> Self {
        let mut ranks: HashMap<Box<str>, Vec<_>> = HashMap::default();
        for (slot, state) in present(slots) {
            if state.availability != Availability::Unavailable {
                let target = &state.member.target;
                ranks.entry(target.worker().into()).or_default().push((slot, target.dp_rank()));
            }
        }
        Self { available: available(slots).map(|(slot, _)| slot).collect(), ranks }
    }

    /// The members that a request with `constraints` may go to, once they are not busy.
    pub(super) fn resolve(&self, Constraints { filter, home }: &Constraints) -> SlotSet {
        let mut eligible = match home {
            Some(home) => {
                let ranks = self.ranks_of(home.worker()).iter();
                ranks.filter(|(_, rank)| *rank == home.dp_rank()).map(|&(slot, _)| slot).collect()
            }
            None => self.available.clone(),
        };
        if let Some(pin) = &filter.pin {
            eligible.keep_only(self.slots_of(pin));
        }
        if let Some(allow) = &filter.allow {
            eligible.keep_only(allow.iter().flat_map(|worker| self.slots_of(worker)));
        }
        for slot in filter.avoid.iter().flat_map(|worker| self.slots_of(worker)) {
            eligible.remove(slot);
        }
        eligible
    }

    fn ranks_of(&self, worker: &str) -> &[(Slot, u32)] {
        self.ranks.get(worker).map_or(&[], Vec::as_slice)
    }

    fn slots_of(&self, worker: &str) -> impl Iterator<Item = Slot> {
        self.ranks_of(worker).iter().map(|&(slot, _)| slot)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use fastrand::Rng;
    use warmlane_core::{BlockSize, EngineKind, Layout, Target};
    use warmlane_selector::Filter;

    use super::*;
    use crate::config::Member;

    #[test]
    fn it_agrees_with_asking_the_filter_about_each_member() {
        let mut rng = Rng::with_seed(1);
        let name = |rng: &mut Rng| Arc::<str>::from(format!("w{}", rng.u8(..12)));
        let names = |rng: &mut Rng, most| Vec::from_iter((0..rng.u8(..most)).map(|_| name(rng)));
        let target = |rng: &mut Rng| Target::new(name(rng), rng.u32(..3));
        let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
        for _ in 0..500 {
            let mut slots = Vec::new();
            for _ in 0..rng.u8(..150) {
                let mut state = MemberState::new(Member::new(target(&mut rng), layout));
                let states =
                    [Availability::Available, Availability::Draining, Availability::Unavailable];
                state.availability = states[rng.usize(..3)];
                slots.push((rng.u8(..8) > 0).then_some(state));
            }
            let mut filter = Filter::default();
            filter.pin = (rng.u8(..4) == 0).then(|| name(&mut rng));
            filter.allow = rng.bool().then(|| names(&mut rng, 16).into());
            filter.avoid = names(&mut rng, 3);
            let home = (rng.u8(..4) == 0).then(|| target(&mut rng));

            let constraints = Constraints { filter: filter.clone(), home: home.clone() };
            let eligible = Eligibility::of(&slots).resolve(&constraints);
            for (slot, state) in (0..).map(Slot::new).zip(&slots) {
                let expected = state.as_ref().is_some_and(|state| {
                    let target = &state.member.target;
                    let takes_it = match &home {
                        Some(home) => {
                            home == target && state.availability != Availability::Unavailable
                        }
                        None => state.availability == Availability::Available,
                    };
                    takes_it && filter.admits(target.worker())
                });
                assert_eq!(eligible.contains(slot), expected, "{constraints:?}, {state:?}");
            }
        }
    }
}
