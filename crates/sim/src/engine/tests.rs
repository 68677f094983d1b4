use warmlane_core::{Namespace, hash_blocks};

use super::*;

const SIZE: BlockSize = BlockSize::DEFAULT;

/// A job whose tokens all equal `content`.
fn job(tag: usize, content: u32, prompt_tokens: u32, output_tokens: u32) -> Job<usize> {
    let tokens = vec![content; (prompt_tokens + output_tokens) as usize];
    let hashes = hash_blocks(&tokens, SIZE, Namespace::BASE);
    Job { tag, prompt_tokens, output_tokens, hashes, part: PoolRole::Aggregated }
}

fn engine(kv_tokens: u64) -> Engine<usize> {
    Engine::new(Profile::default(), SIZE, kv_tokens, None)
}

/// Every report up to `until`, with its time in seconds.
fn run(engine: &mut Engine<usize>, until: Duration) -> Vec<(f64, Report<usize>)> {
    let mut all = Vec::new();
    while let Some(due) = engine.due().filter(|due| *due <= until) {
        let mut reports = Vec::new();
        engine.advance(&mut reports);
        all.extend(reports.into_iter().map(|report| (due.as_secs_f64(), report)));
    }
    all
}

fn time_of(reports: &[(f64, Report<usize>)], wanted: &Report<usize>) -> f64 {
    reports.iter().find(|(_, report)| report == wanted).unwrap_or_else(|| panic!("{wanted:?}")).0
}

#[test]
fn steps_take_the_time_of_the_formula() {
    let mut engine = engine(100_000);
    engine.submit(Duration::ZERO, job(0, 7, 10_000, 3)).unwrap();
    let reports = run(&mut engine, Duration::MAX);

    let prefill = 2.0 * 6e-3 + 28e-6 * 10_000.0 + 1e-9 * 10_000.0 * 5_000.0;
    let decode = 2.0 * (6e-3 + 28e-6) + 45e-9 * (10_001.0 + 10_002.0);
    let at = |total| time_of(&reports, &Report::Output { tag: 0, total });
    assert!((at(1) - prefill).abs() < 1e-8);
    assert!((at(3) - prefill - decode).abs() < 1e-8);
    assert!((Profile::default().cold_prefill(10_000).as_secs_f64() - prefill).abs() < 1e-8);
}

#[test]
fn a_fully_cached_prompt_computes_its_last_block_again() {
    let mut engine = engine(1_000);
    engine.submit(Duration::ZERO, job(0, 7, 64, 1)).unwrap();
    engine.submit(Duration::ZERO, job(1, 7, 64, 1)).unwrap();
    let reports = run(&mut engine, Duration::MAX);
    assert_eq!(time_of(&reports, &Report::Admitted { tag: 1, cached_tokens: 48 }), 0.0);
    assert_eq!(engine.busy_blocks(), 0);
}

#[test]
fn a_job_waits_for_kv_that_a_prefill_holds_and_one_too_large_is_refused() {
    let mut engine = engine(160);
    assert_eq!(engine.submit(Duration::ZERO, job(9, 9, 160, 1)), Err(TooLarge));
    let held = Job { part: PoolRole::Prefill, ..job(0, 1, 100, 1) };
    let held = engine.submit(Duration::ZERO, held).unwrap();
    engine.submit(Duration::ZERO, job(1, 2, 100, 1)).unwrap();
    run(&mut engine, Duration::MAX);
    assert_eq!((engine.waiting(), engine.busy_blocks()), (1, 7));

    engine.remove(Duration::from_secs(5), held);
    let reports = run(&mut engine, Duration::MAX);
    assert_eq!(time_of(&reports, &Report::Admitted { tag: 1, cached_tokens: 0 }), 5.0);
}

#[test]
fn skipping_over_decode_steps_changes_no_time() {
    for seed in 0..10 {
        let play = |report_every| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut engine = Engine::new(Profile::default(), SIZE, 30_000, report_every);
            let (mut now, mut reports, mut ids) = (Duration::ZERO, Vec::new(), Vec::new());
            let mut outputs = Vec::new();
            for tag in 0..30 {
                now += Duration::from_millis(rng.u64(..400));
                reports.extend(run(&mut engine, now));
                outputs.push(rng.u32(1..120));
                let job = job(tag, rng.u32(..6), rng.u32(1..12_000), outputs[tag]);
                ids.push(engine.submit(now, job).unwrap());
                if rng.u8(..4) == 0 {
                    engine.remove(now, ids[rng.usize(tag.saturating_sub(3)..=tag)]);
                }
            }
            reports.extend(run(&mut engine, Duration::MAX));
            assert_eq!((engine.busy_blocks(), engine.decoding_kv, engine.running()), (0, 0, 0));
            reports.retain(|(_, report)| match report {
                Report::Output { tag, total } => *total == 1 || *total == outputs[*tag],
                _ => true,
            });
            reports
        };
        let (skipped, stepped) = (play(None), play(Some(Duration::ZERO)));
        assert_eq!(skipped.len(), stepped.len());
        for (time, report) in &skipped {
            let same =
                |(at, other): &(f64, Report<usize>)| (at - time).abs() < 1e-6 && other == report;
            assert!(stepped.iter().any(same), "seed {seed}: {report:?} at {time}");
        }
    }
}
