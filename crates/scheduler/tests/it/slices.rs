//! A seat's export, import and drop, which let go of the pool's lock between slices.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use warmlane_core::{BlockHash, CacheEvent, Slot};
use warmlane_indexer::{Export, Garbage, Step};
use warmlane_scheduler::{
    Applied, CacheIndex, ImportError, Overlaps, RunIndex, Schedule, Scheduler, Seat, Segment,
};

use crate::bench::*;

/// The tokens of 20,000 blocks, which take several slices.
const TOKENS: u32 = 320_000;

#[derive(Default)]
struct Flags {
    /// While this is set, an export makes no progress.
    stalling: AtomicBool,
    exporting: AtomicBool,
    reclaimed: AtomicBool,
}

/// The real index, with a test's hand on its slices.
struct Watched(RunIndex, Arc<Flags>);

impl CacheIndex for Watched {
    fn apply(&mut self, slot: Slot, events: &[CacheEvent]) -> Applied {
        self.0.apply(slot, events)
    }

    fn lookup(&self, hashes: &[BlockHash], overlaps: &mut Overlaps) {
        self.0.lookup(hashes, overlaps);
    }

    fn overlap(&self, slot: Slot, hashes: &[BlockHash]) -> u32 {
        self.0.overlap(slot, hashes)
    }

    fn drop_slot(&mut self, _: Slot) {
        panic!("a shared pool must not drop an index in one step");
    }

    fn blocks(&self, slot: Slot) -> usize {
        self.0.blocks(slot)
    }

    fn export(&self, slot: Slot) -> Vec<Segment> {
        self.0.export(slot)
    }

    fn import(&mut self, slot: Slot, segments: &[Segment]) -> Result<(), ImportError> {
        self.0.import(slot, segments)
    }

    fn export_slice(&self, slot: Slot, export: &mut Export) -> Step {
        if self.1.exporting.swap(true, SeqCst) && self.1.stalling.load(SeqCst) {
            return Step::More;
        }
        self.0.export_slice(slot, export)
    }

    fn retire_slot(&mut self, slot: Slot) {
        self.0.retire_slot(slot);
    }

    fn can_reclaim(&self) -> bool {
        self.0.can_reclaim()
    }

    fn reclaim(&mut self) -> Garbage {
        let garbage = self.0.reclaim();
        self.1.reclaimed.store(!self.0.can_reclaim(), SeqCst);
        garbage
    }
}

/// A pool in which `w0` holds [`TOKENS`], and `w1` the first half of them.
fn pool() -> (Scheduler, [Seat; 2], Arc<Flags>) {
    let flags = Arc::new(Flags::default());
    let index = Box::new(Watched(RunIndex::new(), flags.clone()));
    let scheduler = Scheduler::with_index(config(|_| ()), policy("linear"), index);
    let seats = [0, 1].map(|number| scheduler.join(member(number)));
    for (seat, tokens) in seats.iter().zip([TOKENS, TOKENS / 2]) {
        seat.set_available(true);
        seat.apply(&[stored(0..tokens)]);
    }
    (scheduler, seats, flags)
}

fn wait_for(flag: &AtomicBool) {
    while !flag.load(SeqCst) {
        thread::yield_now();
    }
}

/// Runs `meanwhile` after the first slice of `export`.
fn interrupt<T: Send>(
    flags: &Flags,
    export: impl FnOnce() -> T + Send,
    meanwhile: impl FnOnce(),
) -> T {
    flags.stalling.store(true, SeqCst);
    thread::scope(|scope| {
        let exporter = scope.spawn(export);
        wait_for(&flags.exporting);
        meanwhile();
        flags.stalling.store(false, SeqCst);
        exporter.join().unwrap()
    })
}

#[test]
fn requests_and_the_events_of_others_go_on_during_an_export_and_leave_it_exact() {
    let mut alone = Bench::linear(1);
    alone.apply(W0, stored(0..TOKENS));
    let (scheduler, [exported, other], flags) = pool();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let meanwhile = || {
        other.apply(&[removed(0..TOKENS / 4), stored(TOKENS..2 * TOKENS)]);
        let mut placed = runtime.block_on(scheduler.schedule(&ask(0..1000))).unwrap();
        assert_eq!(placed.decision.winner().worker(), "w0");
        placed.booking.first_token();
        other.forget_cache();
    };
    assert_eq!(interrupt(&flags, || exported.try_export(), meanwhile), Some(alone.pool.export(W0)));
}

#[test]
fn a_change_of_the_index_aborts_a_try_and_makes_an_export_start_again() {
    let changes: [fn(&Seat); 4] = [
        Seat::forget_cache,
        |seat| _ = seat.apply(&[CacheEvent::Cleared, stored(0..160)]),
        |seat| _ = seat.apply(&[removed(0..16)]),
        |seat| seat.import(&[]).unwrap(),
    ];
    for change in changes {
        let (_, [seat, _], flags) = pool();
        assert_eq!(interrupt(&flags, || seat.try_export(), || change(&seat)), None);

        let (_, [seat, _], flags) = pool();
        let segments = interrupt(&flags, || seat.export(), || change(&seat));
        assert_eq!(Some(segments), seat.try_export());
    }
}

#[test]
fn a_cleared_index_is_empty_at_once_and_is_freed_without_another_call() {
    let (_, [seat, _other], flags) = pool();
    let applied = seat.apply(&[removed(0..16), CacheEvent::Cleared, stored(0..160)]);
    assert_eq!((applied.removed, applied.cleared, applied.stored), (1, true, 10));
    assert_eq!((seat.load().indexed_blocks, seat.overlap(&view(0..320))), (10, 10));
    wait_for(&flags.reclaimed);
}

#[test]
fn an_export_and_an_import_each_take_the_lock_many_times() {
    let scheduler = Scheduler::new(config(|_| ()), policy("linear"));
    let [from, to] = [0, 1].map(|number| scheduler.join(member(number)));
    from.apply(&[stored(0..TOKENS)]);
    let holds = || scheduler.lock_holds().count();

    let before = holds();
    let segments = from.export();
    assert!(holds() >= before + 5);
    let before = holds();
    to.import(&segments).unwrap();
    assert!(holds() >= before + 5);
    assert_eq!(to.export(), segments);
}
