//! Reading: how far each slot follows a prompt.

use warmlane_core::{BlockHash, Slot, Tier};

use super::spans::Spans;
use super::{Holder, Runs};
use crate::Overlaps;

/// The part of a prompt that lies in one run.
struct Leg<'a> {
    spans: &'a Spans,
    /// The offset in the run where it begins.
    offset: u16,
    /// The blocks of the prompt before it.
    depth: u32,
    len: u32,
}

impl Runs {
    /// Overwrites `overlaps` for slots `0..slots`, which include every holder.
    pub(crate) fn lookup(&self, hashes: &[BlockHash], slots: usize, overlaps: &mut Overlaps) {
        overlaps.clear();
        let [device, host, disk] = &mut overlaps.tiers;
        device.resize(slots, 0);
        if !self.advance(Tier::Device, hashes, device, 0) {
            return;
        }
        // Each lower tier goes on from the one above, and then keeps only what it added.
        let furthest = |reach: &[u32]| reach.iter().copied().max().unwrap_or(0);
        host.extend_from_slice(device);
        self.advance(Tier::Host, hashes, host, furthest(device));
        disk.extend_from_slice(host);
        self.advance(Tier::Disk, hashes, disk, furthest(host));
        for ((device, host), disk) in device.iter().zip(host).zip(disk) {
            *disk -= *host;
            *host -= device;
        }
    }

    /// How many leading blocks of a prompt `slot` holds on its device.
    pub(crate) fn overlap(&self, slot: Slot, hashes: &[BlockHash]) -> u32 {
        let holder = Holder { tier: Tier::Device, slot };
        let mut blocks = 0;
        for leg in self.legs(hashes) {
            let held = u32::from(leg.spans.reach(holder, leg.offset) - leg.offset);
            blocks += held.min(leg.len);
            if held < leg.len {
                break;
            }
        }
        blocks
    }

    /// Moves each slot's `reach` along the prompt for as long as it holds the blocks in `tier`.
    /// `furthest` is the greatest reach so far. Returns whether it passed any lower tier's blocks.
    fn advance(&self, tier: Tier, hashes: &[BlockHash], reach: &mut [u32], furthest: u32) -> bool {
        let (mut furthest, mut met_lower_tier) = (furthest, false);
        for leg in self.legs(hashes) {
            let end = leg.depth + leg.len;
            let depth_of = |offset: u16| leg.depth + u32::from(offset.saturating_sub(leg.offset));
            for span in leg.spans.of_tier(tier) {
                let reach = &mut reach[span.holder.slot.index()];
                if *reach >= depth_of(span.start) {
                    *reach = depth_of(span.end).min(end).max(*reach);
                    furthest = furthest.max(*reach);
                }
            }
            met_lower_tier |= !leg.spans.only_device();
            if furthest < end {
                break;
            }
        }
        met_lower_tier
    }

    /// The runs that a prompt passes through, up to its first hash that is not stored.
    fn legs(&self, hashes: &[BlockHash]) -> impl Iterator<Item = Leg<'_>> {
        let mut depth = 0;
        std::iter::from_fn(move || {
            let head = self.heads.get(hashes.get(depth)?)?;
            let run = self.run(head.run);
            let len = run.matching(head.offset, &hashes[depth..]);
            let (spans, offset) = (&run.spans, head.offset);
            let leg = Leg { spans, offset, depth: depth as u32, len: len as u32 };
            depth += len;
            Some(leg)
        })
    }
}
