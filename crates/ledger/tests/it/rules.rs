use warmlane_core::{Fidelity, Slot, View};
use warmlane_ledger::{Entry, Ledger, Load, MAX_CHOICES};

use crate::view;

const A: Slot = Slot::new(0);

#[test]
fn chunks_of_any_size_book_the_same_blocks() {
    for chunks in [&[1; 48][..], &[1, 32, 15], &[48]] {
        let mut ledger = Ledger::new();
        let id = ledger.book(Entry::new(A, &view(16, &[1; 16])));
        assert_eq!(ledger.load(A).blocks, 1.0);
        let mut total = 0;
        for chunk in chunks {
            total += chunk;
            ledger.output(id, 0, total);
        }
        assert_eq!(ledger.load(A).blocks, 4.0, "{chunks:?}");
    }
}

#[test]
fn full_blocks_are_shared_and_the_partial_one_is_not() {
    let (mut ledger, prompt) = (Ledger::new(), view(16, &[1; 170]));
    ledger.book(Entry::new(A, &prompt));
    assert_eq!(ledger.load(A).blocks, 11.0);
    ledger.book(Entry::new(A, &prompt));
    assert_eq!(ledger.load(A).blocks, 12.0);
}

#[test]
fn blocks_past_the_hashed_prefix_are_private() {
    let whole = view(16, &[1; 32]);
    let prompt = View::new(whole.layout(), 160, whole.hashes().clone(), Fidelity::Prefix);
    let mut ledger = Ledger::new();
    ledger.book(Entry::new(A, &prompt));
    ledger.book(Entry::new(A, &prompt));
    assert_eq!(ledger.load(A).blocks, 2.0 + 8.0 + 8.0);
}

#[test]
fn decay_spares_shared_blocks() {
    let mut ledger = Ledger::new();
    let id = ledger.book(Entry::new(A, &view(16, &[1; 32])).expected_output_tokens(Some(68)));
    ledger.output(id, 0, 30); // the second output block began at token 17
    assert_eq!(ledger.load(A).blocks, 2.0 + 2.0 * 0.75);
    ledger.output(id, 0, 1000);
    assert_eq!(ledger.load(A).blocks, 2.0);
}

#[test]
fn a_freed_id_cannot_touch_the_booking_that_took_its_place() {
    let (mut ledger, prompt) = (Ledger::new(), view(16, &[1; 16]));
    let old = ledger.book(Entry::new(A, &prompt));
    ledger.free(old);
    let new = ledger.book(Entry::new(A, &prompt).prefill_tokens(16));
    assert_eq!(old.index(), new.index());
    let before = ledger.load(A);
    ledger.output(old, 0, 100);
    ledger.release_prefill(old);
    ledger.free(old);
    assert_eq!(ledger.load(A), before);
}

#[test]
fn absurd_reports_neither_overflow_nor_stick() {
    let mut ledger = Ledger::new();
    let prompt = View::new(view(1, &[]).layout(), u32::MAX, [], Fidelity::Text);
    let entry = Entry::new(A, &prompt).prefill_tokens(u32::MAX);
    let ids = [None, Some(0), Some(u32::MAX)].map(|n| ledger.book(entry.expected_output_tokens(n)));
    for id in ids {
        (0..MAX_CHOICES).for_each(|choice| ledger.output(id, choice, u32::MAX));
        let before = ledger.load(A);
        ledger.output(id, u32::MAX, u32::MAX);
        assert_eq!(ledger.load(A), before);
    }
    ids.into_iter().for_each(|id| ledger.free(id));
    assert_eq!(ledger.load(A), Load::default());
}
