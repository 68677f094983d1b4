//! Who waits, and who goes next.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use warmlane_scheduler::{Ask, Bound, Grant, QueueConfig, QueueOrder, Refusal};

use crate::bench::*;

/// Workers that run one request at a time, and the request that keeps `w0` busy.
fn full(workers: usize, change: impl FnOnce(&mut QueueConfig)) -> (Bench, Grant) {
    let mut bench = Bench::new("linear", workers, |config| {
        config.queue.max_concurrency = Some(1);
        change(&mut config.queue);
    });
    let running = bench.place(&pinned("w0", 0..1));
    (bench, running)
}

/// The positions in `asks` in the order in which they are served.
fn order(change: impl FnOnce(&mut QueueConfig), asks: &[Ask]) -> Vec<usize> {
    let (mut bench, mut running) = full(1, change);
    let tickets: Vec<_> = asks.iter().map(|ask| bench.enqueue(ask)).collect();
    let next = |_| {
        let ticket;
        (ticket, running) = bench.succeed(&running);
        tickets.iter().position(|&queued| queued == ticket).unwrap()
    };
    asks.iter().map(next).collect()
}

#[test]
fn priority_comes_before_either_order() {
    let asks = [ask(100..400), ask(1000..1100), ask_with(2000..2900, |ask| ask.priority = 1)];
    assert_eq!(order(|_| (), &asks), [2, 0, 1]);
    assert_eq!(order(|queue| queue.order = Some(QueueOrder::ShortestFirst), &asks), [2, 1, 0]);
}

#[test]
fn shortest_means_least_uncached_and_overlap_is_read_on_leaving() {
    let (mut bench, running) = full(1, |queue| queue.order = Some(QueueOrder::ShortestFirst));
    bench.apply(W0, stored(0..960));
    bench.enqueue(&ask(5000..5100));
    let warm = bench.enqueue(&ask(0..1000));
    bench.apply(W0, stored(0..992));
    bench.wait(7);
    let (ticket, grant) = bench.succeed(&running);
    assert_eq!((ticket, grant.confirmed_tokens), (warm, 992));
    assert_eq!(grant.waited, Duration::from_millis(7));
}

#[test]
fn a_stream_of_short_prompts_cannot_starve_a_long_one() {
    let (mut bench, mut running) = full(1, |queue| queue.order = Some(QueueOrder::ShortestFirst));
    let long = bench.enqueue(&ask(0..5000));
    let overtaken = (0..1000).position(|_| {
        bench.enqueue(&ask(9000..9010));
        bench.wait(50);
        let ticket;
        (ticket, running) = bench.succeed(&running);
        ticket == long
    });
    assert!(overtaken.is_some_and(|times| times > 5), "{overtaken:?}");
}

#[test]
fn classes_share_by_weight_when_slots_free_one_at_a_time() {
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let weights = [rng.u32(1..6), rng.u32(1..6), 1];
        let (mut bench, mut running) = full(1, |queue| {
            queue.classes = vec![("0".into(), weights[0]), ("1".into(), weights[1])];
            queue.order = seed.is_multiple_of(2).then_some(QueueOrder::ShortestFirst);
        });
        let (mut classes, mut served, mut start) = (HashMap::new(), [0; 3], 0);
        // Class 2 is not listed; each class has its own size of prompt; 3 stands for urgent ones.
        let mut due = vec![0, 0, 1, 1, 2, 2];
        for _ in 0..400 {
            due.extend((rng.u8(..5) == 0).then_some(3));
            for class in due.drain(..) {
                start += 1000;
                let ask = ask_with(start..start + rng.u32(1..60 << class), |ask| {
                    ask.class = Some((class % 3).to_string().into());
                    ask.priority = i32::from(class == 3);
                });
                classes.insert(bench.enqueue(&ask), class);
            }
            let ticket;
            (ticket, running) = bench.succeed(&running);
            if let class @ 0..3 = classes[&ticket] {
                served[class] += running.decision.prompt_tokens();
                due.push(class);
            }
        }
        let shares = [0, 1, 2].map(|class| served[class] / weights[class]);
        let gap = shares.iter().max().unwrap() - shares.iter().min().unwrap();
        assert!(gap <= 240 + 120, "weights {weights:?}, tokens {served:?}");
    }
}

#[test]
fn a_request_pinned_to_a_busy_worker_blocks_nobody() {
    let (mut bench, _) = full(2, |_| ());
    bench.enqueue(&ask_with(0..1, |ask| (ask.pin, ask.priority) = (Some("w0".into()), 9)));
    let running = bench.place(&ask(0..1));
    let behind = bench.enqueue(&ask(0..1));
    assert_eq!(bench.succeed(&running).0, behind);
}

#[test]
fn each_bound_refuses_by_name() {
    let overloaded = |bound| Some(Refusal::Overloaded(bound));
    let (mut bench, _) = full(1, |queue| (queue.max_depth, queue.max_tokens) = (2, 100));
    let patient = bench.enqueue(&ask(0..60));
    assert_eq!(bench.refusal(&ask(0..41)), overloaded(Bound::Tokens));
    let within = |millis| ask_with(0..40, |ask| ask.deadline = Some(Duration::from_millis(millis)));
    assert_eq!(bench.refusal(&within(0)), overloaded(Bound::Wait));
    let hasty = bench.enqueue(&within(500));
    assert_eq!(bench.refusal(&ask(0..0)), overloaded(Bound::Depth));

    assert_eq!(bench.pool.next_deadline(), Some(Duration::from_millis(500)));
    for (ticket, millis) in [(hasty, 500), (patient, 59_500)] {
        assert!(bench.wait(millis - 1).is_empty());
        let [(answered, answer)] = bench.wait(1).try_into().unwrap();
        assert_eq!((answered, answer.err()), (ticket, overloaded(Bound::Wait)));
    }
    assert_eq!(bench.pool.next_deadline(), None);
}

#[test]
fn a_waiter_is_refused_when_its_last_worker_goes_and_served_when_one_comes() {
    let (mut bench, _) = full(2, |_| ());
    bench.place(&ask(0..1));
    bench.enqueue(&pinned("w1", 0..1));
    bench.enqueue(&ask(0..1));
    bench.enqueue(&ask(0..1));
    let answers = |bench: &mut Bench| -> Vec<_> {
        bench.wait(0).into_iter().map(|(_, answer)| answer.err()).collect()
    };
    bench.pool.set_available(W1, false);
    assert_eq!(answers(&mut bench), [Some(Refusal::PinnedUnavailable)]);
    let newcomer = bench.pool.join(member(2));
    bench.pool.set_available(newcomer, true);
    assert_eq!(answers(&mut bench), [None]);
    bench.pool.leave(newcomer);
    bench.pool.leave(W0);
    assert_eq!(answers(&mut bench), [Some(Refusal::NoWorker)]);
}

#[test]
fn an_idle_worker_admits_a_prompt_past_any_threshold() {
    let limits: [fn(&mut QueueConfig); 3] = [
        |queue| queue.busy_prefill_tokens = Some(100),
        |queue| queue.busy_kv_fraction = Some(0.1),
        |queue| queue.max_concurrency = Some(0),
    ];
    for limit in limits {
        let mut bench = Bench::new("linear", 1, |config| limit(&mut config.queue));
        bench.change_member(W0, |member| member.capacity_tokens = Some(1000));
        let running = bench.place(&ask(0..500));
        let ticket = bench.enqueue(&ask(1000..1500));
        assert!(bench.pool.query(&ask(0..1), bench.now).is_ok(), "a query never waits");
        assert_eq!(bench.succeed(&running).0, ticket);
    }
}

#[test]
fn a_ticket_cancelled_after_its_turn_frees_its_booking() {
    let (mut bench, running) = full(1, |_| ());
    let ticket = bench.enqueue(&ask(0..16));
    bench.finish(&running);
    bench.expected(0..1); // lets the queue move, without a poll
    bench.pool.cancel(ticket, bench.now);
    assert!(bench.wait(0).is_empty());
    assert_eq!(bench.pool.load(W0).active_requests, 0);
}
