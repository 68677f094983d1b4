//! Hashing a 12,000-token prompt.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use warmlane_core::{BlockSize, Namespace, hash_blocks};

fn main() {
    let tokens: Vec<u32> = (0..12_000).collect();
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("hash_blocks");
    group.throughput(Throughput::Elements(tokens.len() as u64));
    for size in [1, 16, 64].into_iter().filter_map(BlockSize::new) {
        group.bench_function(format!("block_size_{size}"), |bench| {
            bench.iter(|| hash_blocks(black_box(&tokens), size, Namespace::BASE));
        });
    }
    group.finish();
    criterion.final_summary();
}
