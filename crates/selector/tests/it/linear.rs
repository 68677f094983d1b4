//! Cases that were checked against Dynamo 1.6.1, at block size 16.

use warmlane_core::{BlockSize, Scorecard};
use warmlane_selector::{Candidate, Context, Settings};

use crate::{candidates, context, decode_pool, run};

/// Device, host and disk blocks, prefill tokens, active and new blocks.
fn pool(prompt: u32, rows: &[[u32; 6]]) -> Vec<Candidate> {
    candidates(prompt, rows, |one, &[device, host, disk, prefill, active, new]| {
        (one.device_tokens, one.host_tokens, one.disk_tokens) = (device * 16, host * 16, disk * 16);
        (one.prefill_tokens, one.new_tokens) = (prefill.into(), new * 16);
        one.active_tokens = f64::from(active * 16);
    })
}

fn table(card: &Scorecard) -> Vec<[f64; 5]> {
    let terms =
        ["raw_prefill_blocks", "overlap_credit_blocks", "adjusted_prefill_blocks", "decode_blocks"];
    let line = |row: warmlane_core::Row<'_>| {
        let [raw, credit, adjusted, decode] = terms.map(|term| row.term(term).unwrap());
        [raw, credit, adjusted, decode, row.logit()]
    };
    card.rows().map(line).collect()
}

#[test]
fn load_and_overlap_are_added_up() {
    let pool = pool(160, &[[8, 0, 0, 320, 20, 10], [0, 0, 0, 0, 25, 10], [5, 0, 0, 0, 30, 6]]);
    let (card, winner) = run("linear", &Settings::default(), context(), &pool);
    let rows = [[30., 8., 22., 30., 52.], [10., 0., 10., 35., 45.], [10., 5., 5., 36., 41.]];
    assert_eq!((table(&card), winner), (rows.to_vec(), 2));
}

#[test]
fn slower_tiers_earn_less() {
    let pool = pool(170, &[[4, 0, 0, 0, 0, 10], [2, 4, 3, 0, 0, 10]]);
    let (card, winner) = run("linear", &Settings::default(), context(), &pool);
    let rows = [[10.625, 4., 6.625, 10., 16.625], [10.625, 5.75, 4.875, 10., 14.875]];
    assert_eq!((table(&card), winner), (rows.to_vec(), 1));
    assert_eq!(card.row(1).term("overlap_blocks"), Some(5.75));
}

#[test]
fn decay_takes_credit_from_the_worker_with_more_prefill() {
    let pool = pool(160, &[[10, 0, 0, 96, 6, 10], [0, 0, 0, 0, 4, 10]]);
    let cold = [10., 0., 10., 14., 34.];
    let mut settings = Settings::default();
    settings.prefill_load_scale = Some(2.0);
    let (card, winner) = run("linear", &settings, context(), &pool);
    assert_eq!((table(&card), winner), (vec![[16., 10., 6., 16., 28.], cold], 0));

    settings.overlap_credit_decay = Some(1.0);
    let (card, winner) = run("linear", &settings, context(), &pool);
    assert_eq!((table(&card), winner), (vec![[16., 6.25, 9.75, 16., 35.5], cold], 1));
    assert_eq!(card.row(0).term("overlap_credit_decay"), Some(0.625));
}

#[test]
fn the_decode_pool_counts_load_alone() {
    let pool = pool(160, &[[10, 0, 0, 0, 30, 10], [0, 0, 0, 0, 24, 10]]);
    let (card, winner) = run("linear", &Settings::default(), decode_pool(), &pool);
    assert_eq!((table(&card), winner), (vec![[0., 0., 0., 40., 40.], [0., 0., 0., 34., 34.]], 1));
}

#[test]
fn the_tuned_preset_means_the_same_at_any_block_size() {
    let mut pool = pool(640, &[[8, 0, 0, 64, 20, 40]]);
    pool[0].requests = 3;
    let logit = |size| {
        let context = Context::new(BlockSize::new(size).unwrap());
        run("linear-tuned", &Settings::default(), context, &pool).0.logits()[0]
    };
    assert_eq!(logit(16), 4.0 * (44.0 - 2.0 * 8.0) + 60.0 + 64.0 * 3.0);
    assert_eq!(logit(64), logit(16) / 4.0);
}
