//! The guard and the real scheduler's books.

use std::time::Duration;

use fastrand::Rng;
use warmlane_host::{Host, Job, Progress, RequestGuard, Serve};

use crate::support::{Fleet, Willing, ask};

async fn start(fleet: &Fleet, prompt: u32, expected_output: Option<u32>) -> RequestGuard {
    let mut ask = ask("r", 1, prompt);
    ask.expected_output_tokens = expected_output;
    Host::new(Willing).serve(&fleet.pools, Job::new(ask, ())).await.unwrap().guard
}

/// Streams `chunks` as an engine reports them, and gives the active blocks afterwards.
fn stream(fleet: &Fleet, guard: &mut RequestGuard, chunks: &[u32]) -> f64 {
    let mut total = 0;
    for chunk in chunks {
        total += chunk;
        guard.tokens_arrived();
        guard.output(0, total);
    }
    fleet.load().1
}

#[tokio::test]
async fn forty_eight_tokens_take_a_one_block_prompt_to_four_however_they_are_cut() {
    for chunks in [&[1; 48][..], &[1, 32, 15], &[48]] {
        let fleet = Fleet::of_one(true);
        let mut guard = start(&fleet, 16, None).await;
        assert_eq!(fleet.load(), (1, 1.0, 16));
        assert_eq!(stream(&fleet, &mut guard, chunks), 4.0, "{chunks:?}");
    }
}

#[tokio::test]
async fn load_never_depends_on_the_chunking() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let (prompt, tracking) = (rng.u32(1..200), seed % 4 != 0);
        let expected_output = rng.bool().then(|| rng.u32(1..300));
        let chunks = Vec::from_iter((0..rng.usize(1..12)).map(|_| rng.u32(1..50)));
        let output: u32 = chunks.iter().sum();

        let mut blocks = Vec::new();
        for cut in [chunks, vec![1; output as usize], vec![output]] {
            let fleet = Fleet::of_one(tracking);
            let mut guard = start(&fleet, prompt, expected_output).await;
            blocks.push(stream(&fleet, &mut guard, &cut));
            drop(guard);
            assert_eq!(fleet.load(), (0, 0.0, 0), "seed {seed}");
        }
        assert_eq!(blocks, [blocks[0]; 3], "seed {seed}");

        let counted = if tracking { output } else { 0 };
        let (all, shared) = ((prompt + counted).div_ceil(16), prompt / 16);
        // Decay is taken once, at the first token of the newest block.
        let output_then = ((all - 1) * 16 + 1).saturating_sub(prompt);
        let weight =
            expected_output.map_or(1.0, |osl| 1.0 - f64::from(output_then) / f64::from(osl));
        let expected = f64::from(shared) + f64::from(all - shared) * weight.max(0.0);
        assert!((blocks[0] - expected).abs() < 1e-3, "seed {seed}: {} for {expected}", blocks[0]);
    }
}

#[tokio::test(start_paused = true)]
async fn prefill_goes_at_the_first_token_and_the_rest_at_any_ending_but_never_by_age() {
    let endings: [fn(RequestGuard); 3] = [|mut g| g.complete(), |mut g| g.fail("broke"), drop];
    for end in endings {
        let fleet = Fleet::of_one(false);
        let mut guard = start(&fleet, 40, None).await;
        assert_eq!(fleet.load(), (1, 3.0, 40));
        guard.tokens_arrived();
        tokio::time::sleep(Duration::from_secs(7 * 24 * 3600)).await;
        assert_eq!(fleet.load(), (1, 3.0, 0));
        end(guard);
        assert_eq!(fleet.load(), (0, 0.0, 0));
    }
}

#[tokio::test]
async fn reports_after_the_end_change_nothing() {
    let fleet = Fleet::of_one(true);
    let mut ended = start(&fleet, 16, None).await;
    ended.complete();
    let _other = start(&fleet, 40, None).await;
    let before = fleet.load();
    stream(&fleet, &mut ended, &[100]);
    ended.fail("late");
    assert_eq!((fleet.load(), before.0), (before, 1));
}
