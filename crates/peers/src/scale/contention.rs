//! How long a lookup takes, waiting for the lock included, while another thread writes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use core_affinity::{get_core_ids, set_for_current};
use cpu_time::ThreadTime;
use parking_lot::{Mutex, MutexGuard};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};

use super::churn::{Churn, SYSTEM_BLOCKS, Shape};
use crate::measure::{percentiles, table};

const LENGTH: Duration = Duration::from_secs(1);
/// Between lookups: up to 20,000 requests a second.
const PAUSE: Duration = Duration::from_micros(50);

type Unlock = fn(MutexGuard<'_, RunIndex>);

struct Shared {
    index: Mutex<RunIndex>,
    /// How far the writer has got, so that the reader can ask for prompts that are cached.
    served: AtomicUsize,
    done: AtomicBool,
}

pub fn measure(shape: Shape) -> Result<()> {
    table(
        "Lookups beside a writer, in wall time on two cores",
        &[
            "Writer",
            "Million blocks written a second",
            "Lookup p50 / p99, µs",
            "Lock held p50 / p99, CPU µs",
        ],
    );
    let [first, second, ..] = get_core_ids().unwrap_or_default()[..] else {
        println!("| not run: this needs two cores | | | |");
        return Ok(());
    };
    let writers: [(&str, Option<Unlock>); 3] = [
        ("none", None),
        ("flat out", Some(|guard| drop(guard))),
        ("flat out, handing the lock over", Some(|guard| MutexGuard::unlock_fair(guard))),
    ];
    for (name, unlock) in writers {
        let (churn, index) = Churn::filled(shape);
        let shared =
            Shared { index: index.into(), served: churn.served.into(), done: false.into() };
        // On one core the threads would take turns, and that would measure the kernel's time slice.
        let ((written, mut holds), waits) = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                set_for_current(first);
                unlock.map(|unlock| shared.write(churn.clone(), unlock)).unwrap_or_default()
            });
            let reader = scope.spawn(|| {
                set_for_current(second);
                shared.read(churn.clone())
            });
            let waits = reader.join();
            shared.done.store(true, Relaxed);
            (writer.join().expect("the writer failed"), waits.expect("the reader failed"))
        });
        let rate = written as f64 / LENGTH.as_secs_f64() / 1e6;
        println!(
            "| {name} | {rate:.0} | {} | {} |",
            percentiles(&mut waits?),
            percentiles(&mut holds)
        );
    }
    Ok(())
}

impl Shared {
    /// Makes up a batch, applies it, and starts on the next. Returns the blocks stored and removed,
    /// and the CPU time of each batch, which other processes cannot stretch as they do the waits.
    fn write(&self, mut churn: Churn, unlock: Unlock) -> (usize, Vec<Duration>) {
        let (mut written, mut holds) = (0, Vec::new());
        while !self.done.load(Relaxed) {
            let (slot, events) = churn.next_batch();
            let mut index = self.index.lock();
            let start = ThreadTime::now();
            let applied = index.apply(slot, &events);
            holds.push(start.elapsed());
            unlock(index);
            self.served.store(churn.served, Relaxed);
            written += applied.stored + applied.removed;
        }
        (written, holds)
    }

    fn read(&self, mut churn: Churn) -> Result<Vec<Duration>> {
        let (mut waits, mut overlaps, began) = (Vec::new(), Overlaps::default(), Instant::now());
        while began.elapsed() < LENGTH {
            churn.served = self.served.load(Relaxed);
            let (slot, hashes) = churn.some_cached_prompt();
            let start = Instant::now();
            self.index.lock().lookup(&hashes, &mut overlaps);
            waits.push(start.elapsed());

            // The writer may have evicted the prompt by now, but only as a whole.
            let mut expected = vec![SYSTEM_BLOCKS as u32; churn.shape.workers];
            let evicted = overlaps.device() == expected;
            expected[slot.index()] = hashes.len() as u32;
            ensure!(evicted || overlaps.device() == expected, "a wrong answer beside the writer");
            while start.elapsed() < PAUSE {
                std::hint::spin_loop();
            }
        }
        Ok(waits)
    }
}
