//! Warmlane's index at ten times the usual size, restoring a snapshot, and beside a writer.

mod churn;
mod contention;

use std::time::Duration;

use anyhow::{Result, ensure};
use warmlane_core::{CacheEvent, EngineHash, Tier};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};

use crate::measure::{micros, nanos_each, table, timed, weigh};
use churn::{Churn, Shape};

const USUAL: Shape = Shape { workers: 64, prompt: 750, prompts_per_worker: 40 };

pub fn check() -> Result<()> {
    contention::measure(USUAL)?;
    table(
        "Ten times the size",
        &[
            "Workers",
            "Prompt tokens",
            "Indexed blocks",
            "Lookup of a cached prompt, µs",
            "Store or remove, ns a block",
            "Bytes a block",
        ],
    );
    for pair in [
        [6_250, 62_500].map(|prompt| Shape { workers: 8, prompt, prompts_per_worker: 8 }),
        [410, 4096].map(|workers| Shape { workers, prompts_per_worker: 17, ..USUAL }),
        [110, 1090].map(|prompts_per_worker| Shape { prompts_per_worker, ..USUAL }),
    ] {
        grow(pair)?;
    }

    table("Snapshots", &["Workers", "Holes", "Blocks", "Segments", "Export, s", "Import, s"]);
    for (workers, prompts_per_worker) in [(64, 220), (1024, 14)] {
        for holes in [false, true] {
            restore(Shape { workers, prompts_per_worker, ..USUAL }, holes)?;
        }
    }
    Ok(())
}

struct Trial {
    churn: Churn,
    index: RunIndex,
    writing: Duration,
    written: usize,
    reading: Duration,
}

const LOOKUPS_A_TURN: usize = 32;
const TURNS: usize = 20;

/// Measures two sizes in turns, each replacing all of its blocks twice.
fn grow(pair: [Shape; 2]) -> Result<()> {
    let mut trials = pair.map(|shape| {
        let (churn, index) = Churn::filled(shape);
        Trial { churn, index, writing: Duration::ZERO, written: 0, reading: Duration::ZERO }
    });
    let mut overlaps = Overlaps::default();
    for _ in 0..TURNS {
        for Trial { churn, index, writing, written, reading } in &mut trials {
            let Shape { workers, prompt, prompts_per_worker } = churn.shape;
            // Small groups, so that the events are in the CPU's cache, as just decoded ones are.
            let group = 30_000_usize.div_ceil(prompt);
            for _ in 0..(2 * workers * prompts_per_worker).div_ceil(TURNS * group) {
                let batches: Vec<_> = (0..group).map(|_| churn.next_batch()).collect();
                timed(writing, || {
                    for (slot, events) in &batches {
                        let applied = index.apply(*slot, events);
                        *written += applied.stored + applied.removed;
                    }
                });
            }
            let prompts: Vec<_> = (0..LOOKUPS_A_TURN).map(|_| churn.some_cached_prompt()).collect();
            timed(reading, || prompts.iter().for_each(|one| index.lookup(&one.1, &mut overlaps)));
            prompts.iter().try_for_each(|one| churn.verify(index, one))?;
        }
    }
    for Trial { churn, index, writing, written, reading } in trials {
        let blocks = churn.blocks_in(&index);
        println!(
            "| {} | {} | {blocks} | {:.2} | {:.1} | {:.1} |",
            churn.shape.workers,
            churn.shape.prompt * 16,
            micros(reading) / (TURNS * LOOKUPS_A_TURN) as f64,
            nanos_each(writing, written),
            weigh(index)? as f64 / blocks as f64,
        );
    }
    Ok(())
}

fn restore(shape: Shape, holes: bool) -> Result<()> {
    let (mut churn, mut index) = Churn::filled(shape);
    for slot in churn.slots().filter(|_| holes) {
        let segments = index.export(slot);
        let ids = segments.iter().flat_map(|segment| segment.blocks()).map(|&(id, _)| id);
        let blocks: Vec<EngineHash> = ids.skip(100).step_by(1000).collect();
        index.apply(slot, &[CacheEvent::Removed { tier: Tier::Device, blocks }]);
    }

    let (mut exporting, mut importing, mut segments) = (Duration::ZERO, Duration::ZERO, 0);
    let mut restored = RunIndex::new();
    for slot in churn.slots() {
        let saved = timed(&mut exporting, || index.export(slot));
        timed(&mut importing, || restored.import(slot, &saved))?;
        segments += saved.len();
    }

    let blocks = churn.blocks_in(&restored);
    ensure!(blocks == churn.blocks_in(&index), "the import lost blocks");
    let [mut before, mut after] = [Overlaps::default(), Overlaps::default()];
    for (_, hashes) in (0..1000).map(|_| churn.some_cached_prompt()) {
        index.lookup(&hashes, &mut before);
        restored.lookup(&hashes, &mut after);
        ensure!(before.device() == after.device(), "the import changed an answer");
    }
    println!(
        "| {} | {} | {blocks} | {segments} | {:.2} | {:.2} |",
        shape.workers,
        if holes { "1 block in 1,000" } else { "none" },
        exporting.as_secs_f64(),
        importing.as_secs_f64(),
    );
    Ok(())
}
