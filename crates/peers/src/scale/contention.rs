//! How long a lookup takes, waiting for the lock included, while another thread writes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::{Mutex, MutexGuard};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};

use super::churn::{Churn, SYSTEM_BLOCKS, Shape};
use crate::measure::{percentiles, table};

const LENGTH: Duration = Duration::from_secs(1);
/// Between lookups: 20,000 requests a second.
const PAUSE: Duration = Duration::from_micros(50);

type Unlock = fn(MutexGuard<'_, RunIndex>);

pub fn measure(shape: Shape) -> Result<()> {
    table(
        "Lookups beside a writer, in wall time on two cores",
        &["Writer", "Million blocks written a second", "Lookup p50 / p99, µs"],
    );
    let writers: [(&str, Option<Unlock>); 3] = [
        ("none", None),
        ("flat out", Some(|guard| drop(guard))),
        ("flat out, handing the lock over", Some(|guard| MutexGuard::unlock_fair(guard))),
    ];
    for (name, unlock) in writers {
        let (churn, index) = Churn::filled(shape);
        let (index, done) = (Mutex::new(index), AtomicBool::new(false));
        let (written, waits) = std::thread::scope(|scope| {
            let writer = scope.spawn(|| unlock.map_or(0, |how| write(&index, &churn, how, &done)));
            let waits = read(&index, churn.clone());
            done.store(true, Ordering::Relaxed);
            (writer.join().expect("the writer does not panic"), waits)
        });
        let rate = written as f64 / LENGTH.as_secs_f64() / 1e6;
        println!("| {name} | {rate:.0} | {} |", percentiles(&mut waits?));
    }
    Ok(())
}

/// Makes up a batch, applies it, and starts on the next. Returns the blocks stored and removed.
fn write(index: &Mutex<RunIndex>, churn: &Churn, unlock: Unlock, done: &AtomicBool) -> usize {
    let (mut churn, mut written) = (churn.clone(), 0);
    while !done.load(Ordering::Relaxed) {
        let (slot, events) = churn.next_batch();
        let mut guard = index.lock();
        let applied = guard.apply(slot, &events);
        unlock(guard);
        written += applied.stored + applied.removed;
    }
    written
}

fn read(index: &Mutex<RunIndex>, mut churn: Churn) -> Result<Vec<Duration>> {
    let (mut waits, mut overlaps, began) = (Vec::new(), Overlaps::default(), Instant::now());
    while began.elapsed() < LENGTH {
        let (slot, hashes) = churn.some_cached_prompt();
        let start = Instant::now();
        index.lock().lookup(&hashes, &mut overlaps);
        waits.push(start.elapsed());

        // The writer may have evicted the prompt by now, but only as a whole.
        let is_right = |(worker, &blocks): (usize, &u32)| {
            blocks as usize == SYSTEM_BLOCKS
                || (worker, blocks as usize) == (slot.index(), hashes.len())
        };
        let answer = overlaps.device();
        ensure!(answer.len() == churn.shape.workers, "a lookup left workers out");
        ensure!(answer.iter().enumerate().all(is_right), "a wrong answer beside the writer");
        while start.elapsed() < PAUSE {
            std::hint::spin_loop();
        }
    }
    Ok(waits)
}
