//! Tokens to the hashes that each index looks up, which the replay leaves out.

use std::hint::black_box;
use std::time::Duration;

use warmlane_core::{BlockSize, Namespace, hash_blocks};

use crate::measure::{micros, table, timed};

const ROUNDS: u32 = 20;
const PROMPTS: u32 = 200;

type Hash<'a> = &'a dyn Fn(&[u32]);

pub fn compare() {
    table(
        "Hashing a 12,000-token prompt, µs",
        &["Block", "Warmlane, chained", "kv-index", "Dynamo"],
    );
    let tokens: Vec<u32> = (0..12_000).collect();
    for size in [16, 64] {
        let block_size = BlockSize::new(size).expect("not zero");
        let contenders: [Hash; 3] = [
            &|tokens| _ = black_box(hash_blocks(tokens, block_size, Namespace::BASE)),
            &|tokens| {
                _ = black_box(kv_index::compute_request_content_hashes(tokens, size as usize))
            },
            &|tokens| {
                let options = Default::default();
                black_box(dynamo_kv_router::compute_block_hash_for_seq(tokens, size, options));
            },
        ];
        let mut totals = [Duration::ZERO; 3];
        for _ in 0..ROUNDS {
            for (hash, total) in contenders.iter().zip(&mut totals) {
                timed(total, || (0..PROMPTS).for_each(|_| hash(black_box(&tokens))));
            }
        }
        let [ours, kv, dynamo] = totals.map(|total| micros(total / (ROUNDS * PROMPTS)));
        println!("| {size} | {ours:.1} | {kv:.1} | {dynamo:.1} |");
    }
}
