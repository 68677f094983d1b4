//! The queue's lists and alarms beside a scan of every waiting request.

use fastrand::Rng;
use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, RequestId, View};

use super::*;

const MEMBERS: u32 = 3;

fn millis(rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(..40))
}

fn hold(rng: &mut Rng, now: Duration, versions: &[u64]) -> HoldTimer {
    let slot = Slot::new(rng.u32(..MEMBERS));
    let awaited = rng.bool().then(|| (slot, versions[slot.index()]));
    HoldTimer { until: now + 4 * millis(rng), review_at: now + millis(rng), awaited }
}

/// A request is pinned to the worker whose name is its slot's number, or may go anywhere.
fn eligible(ask: &Ask) -> impl Iterator<Item = Slot> {
    let admits = |number: &u32| ask.constraints().filter.admits(&number.to_string());
    (0..MEMBERS).filter(admits).map(Slot::new)
}

#[test]
fn the_next_request_and_the_next_timer_are_those_that_a_scan_finds() {
    let config = QueueConfig::default();
    let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let (mut queue, mut versions) = (Queue::new(&config), [0; MEMBERS as usize]);
        let mut now = Duration::ZERO;
        for _ in 0..400 {
            let any = Ticket(rng.u64(..=queue.issued));
            match rng.u8(..8) {
                0 | 1 => {
                    let view = View::of_tokens(layout, &[1], Namespace::BASE);
                    let mut ask = Ask::new(RequestId::anonymous(), view.into());
                    ask.priority = rng.i32(0..2);
                    ask.pin = rng.bool().then(|| rng.u32(..MEMBERS).to_string().into());
                    let (handicap, hold) = (millis(&mut rng), hold(&mut rng, now, &versions));
                    queue.push(&ask, &config, eligible(&ask).collect(), handicap, hold, now);
                }
                2 => drop(queue.remove(any)),
                3 => queue.set_hold(any, hold(&mut rng, now, &versions)),
                4 => versions[rng.usize(..versions.len())] += 1,
                _ => now += millis(&mut rng) / 8,
            }
            queue.wake(now, |slot| versions[slot.index()]);

            let holds = queue.waiters.values().map(|waiter| waiter.hold);
            let moments = holds.flat_map(|hold| [hold.until, hold.review_at]);
            assert_eq!(queue.next_timer(), moments.filter(|&moment| moment > now).min());

            let open: SlotSet = (0..MEMBERS).filter(|_| rng.bool()).map(Slot::new).collect();
            let due = [Due::Over, Due::Review][rng.usize(..2)];
            let is_due = |hold: HoldTimer| {
                let news = hold.awaited.is_some_and(|(slot, seen)| versions[slot.index()] != seen);
                hold.is_over(now) || (due == Due::Review && (news || hold.review_at <= now))
            };
            let can_go = |waiter: &Waiter| {
                is_due(waiter.hold) && eligible(&waiter.ask).any(|slot| open.contains(slot))
            };
            let expected = queue.waiters.iter().filter(|(_, waiter)| can_go(waiter)).min_by_key(
                |(ticket, waiter)| (Reverse(waiter.ask.priority), waiter.sort_time, **ticket),
            );
            let found = queue.next(&open, due).map(|(ticket, _)| ticket);
            assert_eq!(found, expected.map(|(&ticket, _)| ticket), "seed {seed}");
            // Leaving, or being held again, is what happens to most requests that come due.
            match (found, rng.u8(..3)) {
                (Some(ticket), 0) => drop(queue.remove(ticket)),
                (Some(ticket), 1) => queue.set_hold(ticket, hold(&mut rng, now, &versions)),
                _ => {}
            }
        }
    }
}
