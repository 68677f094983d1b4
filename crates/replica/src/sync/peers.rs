//! Which other replicas are alive.
//!
//! A peer is believed only while it echoes a recent reading of this replica's own clock. A message
//! that was held up on its way echoes an old one, so it cannot bring a dead peer back, and nothing
//! need be remembered of the dead. The replicas' clocks need not agree.

use std::collections::BTreeMap;
use std::time::Duration;

use super::builder::MessageBuilder;
use super::mirror::Mirror;
use super::ranks::Ranks;
use crate::format::{Item, Message};

/// How long a peer is believed after the reading that it echoed.
const LEASE: Duration = Duration::from_secs(4);
const MAX_PEERS: usize = 128;

#[derive(Default)]
pub(super) struct Peers {
    peers: BTreeMap<u64, Peer>,
    /// The [`Ranks::changes`] that the bookings reflect.
    booked_at_change: u64,
    pub(super) missed_messages: u64,
}

#[derive(Default)]
struct Peer {
    seq: u64,
    /// The peer's latest clock reading.
    clock: Option<u64>,
    heard_at: Duration,
    lease_until: Duration,
    mirror: Mirror,
}

/// What a message asks of this replica.
#[derive(Default)]
pub(super) struct PeerRequests {
    /// The two do not know each other yet, so the next beat should come early.
    pub(super) greeting: bool,
    pub(super) prompts: Vec<u64>,
}

impl Peers {
    pub(super) fn receive(
        &mut self,
        me: u64,
        message: Message,
        ranks: &Ranks,
        now: Duration,
    ) -> PeerRequests {
        let mut requests = PeerRequests::default();
        let Message { sender, seq, items } = message;
        if sender == me || (self.peers.len() >= MAX_PEERS && !self.peers.contains_key(&sender)) {
            return requests;
        }
        let peer = self.peers.entry(sender).or_default();
        // A message that was overtaken counts as lost. The next roll makes up for it.
        if seq <= peer.seq {
            return requests;
        }
        if now < peer.lease_until {
            self.missed_messages = self.missed_messages.saturating_add(seq - peer.seq - 1);
        }
        peer.seq = seq;
        peer.heard_at = now;

        let mut items = items.into_iter().peekable();
        while let Some(item) = items.next() {
            match item {
                Item::Beat { clock, echoes } => {
                    let echo = echoes.into_iter().find(|&(replica, _)| replica == me);
                    requests.greeting |= peer.clock.is_none() || echo.is_none();
                    peer.clock = Some(clock);
                    if let Some((_, reading)) = echo {
                        let until = Duration::from_millis(reading).min(now).saturating_add(LEASE);
                        peer.lease_until = peer.lease_until.max(until);
                    }
                }
                Item::Want { replica, ids } if replica == me => requests.prompts.extend(ids),
                item if now < peer.lease_until => peer.mirror.apply(item, &mut items, ranks),
                _ => {}
            }
        }
        requests
    }

    /// Drops the bookings of peers whose lease is over, and follows ranks that came or went.
    pub(super) fn review(&mut self, ranks: &Ranks, now: Duration) {
        let changes = ranks.changes();
        let ranks_changed = std::mem::replace(&mut self.booked_at_change, changes) != changes;
        self.peers.retain(|_, peer| {
            if now >= peer.lease_until {
                peer.mirror = Mirror::default();
                peer.lease_until = Duration::ZERO;
            } else if ranks_changed {
                peer.mirror.rebook(ranks);
            }
            now < peer.heard_at.saturating_add(LEASE)
        });
    }

    pub(super) fn echoes(&self) -> Vec<(u64, u64)> {
        self.peers.iter().filter_map(|(&replica, peer)| Some((replica, peer.clock?))).collect()
    }

    /// Asks for missing prompts, as far as there is room.
    pub(super) fn fill(&mut self, builder: &mut MessageBuilder) {
        for (&replica, peer) in &mut self.peers {
            let ids = peer.mirror.take_wants(builder.room_for(size_of::<u64>()));
            if !ids.is_empty() {
                builder.add(Item::Want { replica, ids });
            }
        }
    }

    /// The bookings of each peer that is believed.
    pub(super) fn mirrors(&self) -> impl Iterator<Item = &Mirror> {
        self.peers.values().filter(|peer| !peer.lease_until.is_zero()).map(|peer| &peer.mirror)
    }
}
