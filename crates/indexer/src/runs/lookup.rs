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
    len: u16,
}

impl Leg<'_> {
    /// Moves each slot whose `reach` ends within one of its spans to the end of that span, or of
    /// the leg. Returns whether it moved any to the end of the leg.
    fn advance(&self, tier: Tier, reach: &mut [u32]) -> bool {
        match self.spans.fronts() {
            Some(fronts) if tier == Tier::Device && self.offset == 0 => {
                self.by_fronts(fronts, reach)
            }
            _ => self.by_spans(tier, reach),
        }
    }

    fn by_fronts(&self, fronts: &[u16], reach: &mut [u32]) -> bool {
        // Masks and `i16`, as branches or an unsigned minimum would keep this from being vectorized.
        let (depth, len, mut best) = (self.depth, self.len as i16, 0);
        for (reach, &front) in reach.iter_mut().zip(fronts) {
            let gain = (front as i16).min(len) & -i16::from(*reach == depth);
            *reach += u32::from(gain as u16);
            best = gain.max(best);
        }
        best == len
    }

    fn by_spans(&self, tier: Tier, reach: &mut [u32]) -> bool {
        // Offsets, shifted to depths. Those before the leg may go below zero.
        let shift = i64::from(self.depth) - i64::from(self.offset);
        let end = i64::from(self.end());
        let mut through = false;
        for span in self.spans.of_tier(tier) {
            let reach = &mut reach[span.holder.slot.index()];
            let (from, to) =
                (i64::from(span.start) + shift, (i64::from(span.end) + shift).min(end));
            if (from..to).contains(&i64::from(*reach)) {
                *reach = to as u32;
                through |= to == end;
            }
        }
        through
    }

    fn end(&self) -> u32 {
        self.depth + u32::from(self.len)
    }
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
            let held = leg.spans.reach(holder, leg.offset) - leg.offset;
            blocks += u32::from(held.min(leg.len));
            if held < leg.len {
                break;
            }
        }
        blocks
    }

    /// Moves each slot's `reach` along the prompt for as long as it holds the blocks in `tier`.
    /// `furthest` is the greatest reach at the start. Returns whether it passed any lower tier's blocks.
    fn advance(&self, tier: Tier, hashes: &[BlockHash], reach: &mut [u32], furthest: u32) -> bool {
        let mut met_lower_tier = false;
        for leg in self.legs(hashes) {
            met_lower_tier |= !leg.spans.only_device();
            if !leg.advance(tier, reach) && furthest < leg.end() {
                break;
            }
        }
        met_lower_tier
    }

    /// The runs that a prompt passes through, up to its first hash that is not stored.
    fn legs(&self, hashes: &[BlockHash]) -> impl Iterator<Item = Leg<'_>> {
        let mut depth = 0;
        std::iter::from_fn(move || {
            let head = self.heads.get(*hashes.get(depth)?)?;
            let run = self.run(head.run);
            let len = run.matching(head.offset, &hashes[depth..]);
            let (spans, offset) = (&run.spans, head.offset);
            let leg = Leg { spans, offset, depth: depth as u32, len: len as u16 };
            depth += len;
            Some(leg)
        })
    }
}
