//! What all decisions share until the members change, laid out to be read in one sweep.

use std::sync::Arc;

use warmlane_core::{BlockSize, Layout, Roster, Slot};

use super::{Place, available};

/// An available member.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entrant {
    pub(super) slot: Slot,
    pub(super) capacity_tokens: f64,
}

#[derive(Debug)]
pub(super) struct Lineup {
    pub(super) roster: Roster,
    pub(super) layouts: Arc<[Layout]>,
    /// For each of `layouts`, in slot order.
    pub(super) entrants: Vec<Vec<Entrant>>,
    pub(super) largest_block: BlockSize,
    /// How many entrants there are in all.
    pub(super) available: usize,
}

impl Lineup {
    pub(super) fn of(places: &[Option<Place>]) -> Self {
        let mut layouts = Vec::new();
        for Place { member, .. } in places.iter().flatten() {
            if !layouts.contains(&member.layout) {
                layouts.push(member.layout);
            }
        }
        let entrants = |layout: &Layout| {
            let alike = available(places).filter(|(_, place)| place.member.layout == *layout);
            let tokens = |place: &Place| place.member.capacity_tokens.map(|tokens| tokens as f64);
            let entrant = |(slot, place)| Entrant {
                slot,
                capacity_tokens: tokens(place).unwrap_or(f64::INFINITY),
            };
            alike.map(entrant).collect()
        };
        let target = |place: &Option<Place>| Some(place.as_ref()?.member.target.clone());
        let largest_block = layouts.iter().map(|layout| layout.block_size()).max();
        Self {
            roster: places.iter().map(target).collect(),
            entrants: layouts.iter().map(entrants).collect(),
            layouts: layouts.into(),
            largest_block: largest_block.unwrap_or(BlockSize::DEFAULT),
            available: available(places).count(),
        }
    }
}
