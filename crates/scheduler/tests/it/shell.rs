//! The async handle: bookings that free themselves, waiters that leave, and its timer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::{JoinHandle, JoinSet, yield_now};
use tokio::time::{Instant, sleep};
use warmlane_core::{BlockSize, Layout};
use warmlane_scheduler::{
    Ask, Bound, DEFAULT_POLICY, Placement, PoolConfig, Refusal, Schedule, Scheduler, Seat,
};

use crate::bench::*;

fn pool<const N: usize>(
    name: &str,
    change: impl FnOnce(&mut PoolConfig),
) -> (Scheduler, [Seat; N]) {
    let scheduler = Scheduler::new(config(change), policy(name));
    let seats = std::array::from_fn(|number| scheduler.join(member(number)));
    assert!(!scheduler.has_capacity());
    seats.iter().for_each(|seat: &Seat| seat.set_available(true));
    (scheduler, seats)
}

fn capped<const N: usize>(most: u32) -> (Scheduler, [Seat; N]) {
    pool("linear", |config| config.queue.max_concurrency = Some(most))
}

async fn enqueue(scheduler: &Scheduler, ask: Ask) -> JoinHandle<Result<Placement, Refusal>> {
    let (handle, depth) = (scheduler.clone(), scheduler.queue_depth());
    let task = tokio::spawn(async move { handle.schedule(&ask).await });
    while scheduler.queue_depth() == depth {
        assert!(!task.is_finished(), "it did not wait");
        yield_now().await;
    }
    task
}

fn is_idle(seat: &Seat) -> bool {
    let load = seat.load();
    (load.active_requests, load.active_blocks, load.prefill_tokens) == (0, 0.0, 0)
}

#[tokio::test(start_paused = true)]
async fn output_blocks_depend_on_the_total_alone() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..300 {
        let (prompt, output, tracking) = (rng.u32(..100), rng.u32(..200), rng.u8(..4) > 0);
        let expected = rng.bool().then(|| rng.u32(1..200));
        let (scheduler, [seat]) = pool("linear", |config| config.track_output_blocks = tracking);
        let ask = ask_with(0..prompt, |ask| ask.expected_output_tokens = expected);
        let mut blocks = Vec::new();
        for largest_chunk in [1, 40, 10_000] {
            let mut booking = scheduler.schedule(&ask).await.unwrap().booking;
            let mut total = 0;
            while total < output {
                total = output.min(total + rng.u32(1..=largest_chunk));
                booking.first_token();
                booking.output(0, total);
            }
            blocks.push(seat.load().active_blocks);
            booking.finish(Some(output));
            assert!(is_idle(&seat));
        }
        assert_eq!(blocks, [blocks[0]; 3]);
        if !tracking || expected.is_none() {
            let tokens = prompt + if tracking { output } else { 0 };
            assert_eq!(blocks[0], f64::from(tokens.div_ceil(16)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn cancelled_waiters_leave_at_once() {
    let (scheduler, _seats) = capped::<2>(1);
    let _running = scheduler.schedule(&pinned("w0", 0..16)).await.unwrap();
    let mut waiters = Vec::new();
    for _ in 0..200 {
        waiters.push(enqueue(&scheduler, pinned("w0", 0..16)).await);
    }
    for waiter in waiters {
        waiter.abort();
        assert!(waiter.await.unwrap_err().is_cancelled());
    }
    assert_eq!(scheduler.queue_depth(), 0);
    let placed = scheduler.schedule(&ask(0..16)).await.unwrap();
    assert_eq!((placed.decision.winner().worker(), placed.waited), ("w1", Duration::ZERO));
    yield_now().await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0, "the timer ends");
}

#[tokio::test(start_paused = true)]
async fn a_booking_granted_to_a_waiter_that_has_gone_is_passed_on() {
    let (scheduler, [seat]) = capped(1);
    let running = scheduler.schedule(&ask(0..16)).await.unwrap();
    let gone = enqueue(&scheduler, ask(0..16)).await;
    let next = enqueue(&scheduler, ask(0..16)).await;
    drop(running);
    gone.abort();
    drop(next.await.unwrap().unwrap());
    assert!(is_idle(&seat));
}

#[tokio::test(start_paused = true)]
async fn time_alone_refuses_one_waiter_and_serves_another() {
    let (scheduler, _seats) =
        pool::<1>("linear", |config| config.queue.busy_prefill_tokens = Some(1));
    let unstreamed = ask_with(0..5000, |ask| ask.streamed = false);
    let (_running, start) = (scheduler.schedule(&unstreamed).await.unwrap(), Instant::now());
    let patient = enqueue(&scheduler, ask(0..16)).await;
    sleep(Duration::from_millis(10)).await;
    let hasty = ask_with(0..16, |ask| ask.deadline = Some(Duration::from_millis(90)));
    assert_eq!(scheduler.schedule(&hasty).await.unwrap_err(), Refusal::Overloaded(Bound::Wait));
    assert_eq!(start.elapsed().as_millis(), 100);
    assert_eq!(patient.await.unwrap().unwrap().waited.as_millis(), 500);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_seat_refuses_its_waiters() {
    let (scheduler, seats) = pool::<1>("linear", |config| {
        (config.queue.max_concurrency, config.queue.max_wait) = (Some(1), Duration::MAX);
    });
    let _running = scheduler.schedule(&ask(0..16)).await.unwrap();
    let waiter = enqueue(&scheduler, ask(0..16)).await;
    sleep(Duration::from_secs(86_400)).await;
    drop(seats);
    assert_eq!(waiter.await.unwrap().unwrap_err(), Refusal::NoWorker);
}

/// Sends `requests` at once, each through `serve`, and gives the most that ever ran together.
async fn most_at_once<F: Future<Output = ()> + Send + 'static>(
    scheduler: &Scheduler,
    requests: u32,
    serve: fn() -> F,
) -> u32 {
    let (running, mut tasks) = (Arc::new(AtomicU32::new(0)), JoinSet::new());
    for _ in 0..requests {
        let (scheduler, running) = (scheduler.clone(), Arc::clone(&running));
        tasks.spawn(async move {
            let mut placed = scheduler.schedule(&ask(0..40)).await.unwrap();
            let together = running.fetch_add(1, SeqCst) + 1;
            placed.booking.first_token();
            serve().await;
            running.fetch_sub(1, SeqCst);
            together
        });
    }
    tasks.join_all().await.into_iter().max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_cap_holds_for_streams_that_run_for_hours() {
    let (scheduler, [seat]) = pool("linear", |config| {
        (config.queue.max_concurrency, config.queue.max_wait) = (Some(8), Duration::MAX);
    });
    assert_eq!(most_at_once(&scheduler, 108, || sleep(Duration::from_secs(36_000))).await, 8);
    assert!(is_idle(&seat));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_cap_holds_across_threads() {
    // This test runs on the real clock, so no wait may have a bound that a slow machine could
    // reach.
    let (scheduler, seats) = pool::<2>("linear", |config| {
        config.queue.max_concurrency = Some(3);
        config.queue.max_wait = Duration::MAX;
    });
    assert!(most_at_once(&scheduler, 2000, yield_now).await <= 6);
    assert!(seats.iter().all(is_idle));
}

/// How long four engines need for 40 prompts of 8,500 tokens and one of 60,000, when each computes
/// one prompt at a time, at 25,000 tokens a second, and then decodes for 3 s.
async fn makespan(name: &str, threshold: Option<u64>) -> f64 {
    let (scheduler, _seats) =
        pool::<4>(name, |config| config.queue.busy_prefill_tokens = threshold);
    let engines = Arc::new([(); 4].map(|()| tokio::sync::Mutex::new(())));
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for request in 0..41 {
        let tokens = if request == 0 { 60_000 } else { 8500 };
        let ask = ask(request * 100_000..request * 100_000 + tokens);
        let (scheduler, engines) = (scheduler.clone(), Arc::clone(&engines));
        tasks.spawn(async move {
            let mut placed = scheduler.schedule(&ask).await.unwrap();
            let turn = engines[placed.decision.winner_row().slot().index()].lock().await;
            sleep(Duration::from_micros(40) * tokens).await;
            drop(turn);
            placed.booking.first_token();
            sleep(Duration::from_secs(3)).await;
        });
    }
    tasks.join_all().await;
    start.elapsed().as_secs_f64()
}

#[tokio::test(start_paused = true)]
async fn neither_a_prefill_threshold_nor_the_default_policy_throttles_long_prompts() {
    let unqueued = makespan("linear", None).await;
    assert!(makespan("linear", Some(30_000)).await < 1.05 * unqueued);
    assert!(makespan(DEFAULT_POLICY, None).await < 1.05 * unqueued);
}

#[test]
fn the_layouts_follow_members_that_join_change_and_leave() {
    let (scheduler, [first]) = pool("linear", |_| ());
    let (usual, mut other) = (member(0).layout, member(1));
    other.layout = Layout::new(usual.engine(), BlockSize::new(7).unwrap());
    assert_eq!(*scheduler.layouts(), [usual]);
    let second = scheduler.join(other.clone());
    assert_eq!(*scheduler.layouts(), [usual, other.layout]);
    drop(first);
    assert_eq!(*scheduler.layouts(), [other.layout]);
    second.update(member(1));
    assert_eq!(*scheduler.layouts(), [usual]);
}
