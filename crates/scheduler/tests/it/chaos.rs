//! Random calls in any order: each request is answered once and goes only where it may, limits
//! hold, and load ends at zero.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use fastrand::Rng;
use warmlane_core::{CacheEvent, PoolRole, Slot, Target};
use warmlane_scheduler::{Admission, Ask, Grant, Knowledge, POLICY_NAMES, Refusal};

use crate::bench::*;
use crate::media::with_image;

const WORKERS: u32 = 3;

fn random_ask(rng: &mut Rng) -> Ask {
    let start = rng.u32(..4) * 1600;
    ask_with(start..start + rng.u32(..800), |ask| {
        if rng.u8(..4) == 0 {
            ask.prompt =
                with_image(start..start + rng.u32(..3) * 160, rng.u64(..3), rng.u64(..20)).into();
        }
        ask.streamed = rng.bool();
        ask.local_prefill = rng.bool();
        ask.priority = [0, 0, i32::MIN, i32::MAX][rng.usize(..4)];
        ask.expected_output_tokens = rng.bool().then(|| rng.u32(..100));
        ask.pin = (rng.u8(..5) == 0).then(|| format!("w{}", rng.u32(..=WORKERS)).into());
        let home = Target::new(format!("w{}", rng.u32(..=WORKERS)), 0);
        ask.home = (rng.u8(..4) == 0).then_some(home);
        ask.deadline = [None, Some(Duration::MAX), Some(Duration::from_millis(90))][rng.usize(..3)];
    })
}

/// Which requests each slot takes, as the test has last told the pool.
#[derive(Clone, Copy, PartialEq)]
enum Takes {
    All,
    OnlyItsOwn,
    Nothing,
}

/// Checks an answer against `takes`, and says whether a draining member got the request.
fn check(ask: &Ask, answer: Result<&Grant, &Refusal>, takes: &HashMap<Slot, Takes>) -> bool {
    let grant = match answer {
        Ok(grant) => grant,
        Err(refusal) => {
            assert!(ask.home.is_none() || *refusal != Refusal::NoWorker);
            return false;
        }
    };
    assert!(ask.home.as_ref().is_none_or(|home| home == grant.decision.winner()));
    assert!(grant.decision.winner_row().logit().is_finite());
    let takes = takes[&grant.decision.winner_row().slot()];
    assert!(takes == Takes::All || (takes == Takes::OnlyItsOwn && ask.home.is_some()));
    takes == Takes::OnlyItsOwn
}

#[test]
fn nothing_is_lost_or_left_over() {
    let mut sent_to_draining = 0;
    for seed in 0..42 {
        let mut rng = Rng::with_seed(seed);
        let name = POLICY_NAMES[seed as usize % POLICY_NAMES.len()];
        let mut bench = Bench::new(name, WORKERS as usize, |config| {
            config.role =
                [PoolRole::Aggregated, PoolRole::Prefill, PoolRole::Decode][rng.usize(..3)];
            config.track_output_blocks = rng.bool();
            config.queue.max_concurrency = Some(4);
            config.queue.busy_prefill_tokens = rng.bool().then_some(900);
            config.queue.max_depth = 10;
        });
        let (mut bookings, mut waiting, mut slots) = (Vec::new(), Vec::new(), WORKERS);
        let mut asks = HashMap::new();
        let mut takes: HashMap<_, _> =
            (0..slots).map(|slot| (Slot::new(slot), Takes::All)).collect();
        for _ in 0..500 {
            let (slot, now) = (Slot::new(rng.u32(..slots)), bench.now);
            let start = rng.u32(..4) * 1600;
            // Freed bookings stay in the list for a while, so stale updates are tried too.
            let booking = rng.choice(bookings.iter().rev().take(20)).copied();
            let pool = &mut bench.pool;
            match (rng.u8(..26), booking) {
                (0..3, Some(id)) => pool.first_token(id, now),
                (3, Some(id)) => pool.output(id, rng.u32(..3), rng.u32(..200)),
                (4..6, Some(id)) => pool.delivered(id, rng.u32(..300), now),
                (6..10, Some(id)) => pool.finish(id, rng.bool().then(|| rng.u32(..)), now),
                (10..12, Some(id)) => pool.free(id, now),
                (12, _) if !waiting.is_empty() => {
                    pool.cancel(waiting.swap_remove(rng.usize(..waiting.len())), now);
                }
                (13, _) => {
                    let to = [Takes::All, Takes::All, Takes::OnlyItsOwn, Takes::Nothing];
                    let to = to[rng.usize(..to.len())];
                    match to {
                        Takes::OnlyItsOwn => pool.set_draining(slot),
                        _ => pool.set_available(slot, to == Takes::All),
                    }
                    takes.insert(slot, to);
                }
                (14, _) => bench.apply(slot, stored(start..start + rng.u32(..800))),
                (15, _) if rng.bool() => bench.apply(slot, removed(start + 160..start + 320)),
                (15, _) => bench.apply(slot, CacheEvent::Cleared),
                (16, _) => bench.change_member(slot, |member| {
                    member.knowledge = [Knowledge::Events, Knowledge::Patchy][rng.usize(..2)];
                    member.capacity_tokens = rng.bool().then(|| rng.u64(..3) * 900);
                }),
                (17, _) if rng.u8(..4) == 0 => {
                    pool.leave(slot);
                    let slot = pool.join(member(slot.index()));
                    pool.set_available(slot, true);
                    takes.insert(slot, Takes::All);
                    slots = slots.max(slot.index() as u32 + 1);
                }
                _ => {
                    let ask = random_ask(&mut rng);
                    match pool.submit(&ask, now) {
                        Ok(Admission::Placed(grant)) => {
                            sent_to_draining += u32::from(check(&ask, Ok(&grant), &takes));
                            bookings.push(grant.booking);
                        }
                        Ok(Admission::Queued(ticket)) => {
                            waiting.push(ticket);
                            asks.insert(ticket, ask);
                        }
                        Err(refusal) => _ = check(&ask, Err(&refusal), &takes),
                    }
                }
            }
            for (ticket, answer) in bench.wait(rng.u64(..20)) {
                waiting.swap_remove(waiting.iter().position(|&one| one == ticket).unwrap());
                sent_to_draining += u32::from(check(&asks[&ticket], answer.as_ref(), &takes));
                bookings.extend(answer.ok().map(|grant| grant.booking));
            }
            assert_eq!(bench.pool.queue_depth(), waiting.len());
            assert!(bench.pool.next_deadline().is_none_or(|deadline| deadline > bench.now));
            assert!((0..slots).all(|slot| bench.pool.load(Slot::new(slot)).active_requests <= 4));
        }
        assert_eq!(bookings.iter().collect::<HashSet<_>>().len(), bookings.len());
        waiting.into_iter().for_each(|ticket| bench.pool.cancel(ticket, bench.now));
        bookings.into_iter().for_each(|id| bench.pool.free(id, bench.now));
        for load in (0..slots).map(|slot| bench.pool.load(Slot::new(slot))) {
            assert_eq!(
                (load.active_requests, load.active_blocks, load.prefill_tokens),
                (0, 0.0, 0)
            );
        }
    }
    assert!(sent_to_draining > 20, "only {sent_to_draining} requests met a draining home");
}
