//! Random calls in any order: each request is answered once, limits hold, and load ends at zero.

use std::collections::HashSet;
use std::time::Duration;

use fastrand::Rng;
use warmlane_core::{CacheEvent, PoolRole, Slot};
use warmlane_scheduler::{Admission, Ask, Knowledge, POLICY_NAMES};

use crate::bench::*;

const WORKERS: u32 = 3;

fn random_ask(rng: &mut Rng) -> Ask {
    let start = rng.u32(..4) * 1600;
    ask_with(start..start + rng.u32(..800), |ask| {
        ask.streamed = rng.bool();
        ask.local_prefill = rng.bool();
        ask.priority = [0, 0, i32::MIN, i32::MAX][rng.usize(..4)];
        ask.expected_output_tokens = rng.bool().then(|| rng.u32(..100));
        ask.pin = (rng.u8(..5) == 0).then(|| format!("w{}", rng.u32(..=WORKERS)).into());
        ask.deadline = [None, Some(Duration::MAX), Some(Duration::from_millis(90))][rng.usize(..3)];
    })
}

#[test]
fn nothing_is_lost_or_left_over() {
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
                (13, _) => pool.set_available(slot, rng.u8(..4) > 0),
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
                    slots = slots.max(slot.index() as u32 + 1);
                }
                _ => match pool.submit(&random_ask(&mut rng), now) {
                    Ok(Admission::Placed(grant)) => bookings.push(grant.booking),
                    Ok(Admission::Queued(ticket)) => waiting.push(ticket),
                    Err(_) => {}
                },
            }
            for (ticket, answer) in bench.wait(rng.u64(..20)) {
                waiting.swap_remove(waiting.iter().position(|&one| one == ticket).unwrap());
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
}
