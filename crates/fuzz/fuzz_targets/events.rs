//! Any run of payloads goes through the decoder and into an index without a panic, and leaves an
//! index that survives a snapshot.

#![no_main]

use libfuzzer_sys::fuzz_target;
use warmlane_core::{BlockHash, CacheEvent, EngineKind, Parent, Slot};
use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};
use warmlane_kv_events::Decoder;

/// Parts one payload from the next. No msgpack value begins with this byte.
const BETWEEN_PAYLOADS: [u8; 4] = [0xc1; 4];

fuzz_target!(|input: &[u8]| {
    // Two workers hear the same bytes, so that they share chains but count repeats differently.
    let workers = [(Slot::new(0), EngineKind::Vllm), (Slot::new(1), EngineKind::Sglang)];
    let (mut index, mut prompts) = (RunIndex::new(), Vec::new());
    for (slot, engine) in workers {
        let mut decoder = Decoder::new(engine);
        for batch in payloads(input).filter_map(|payload| decoder.decode(payload).ok()) {
            index.apply(slot, &batch.events);
            prompts.extend(batch.events.iter().filter_map(prompt));
        }
    }

    let mut restored = RunIndex::new();
    for (slot, _) in workers {
        restored.import(slot, &index.export(slot)).expect("an index takes what it gave");
        assert_eq!(restored.blocks(slot), index.blocks(slot));
    }
    for hashes in &prompts {
        for (slot, _) in workers {
            let tiers = tiers(&index, slot, hashes);
            assert_eq!(tiers, self::tiers(&restored, slot, hashes));
            assert_eq!(tiers[0], index.overlap(slot, hashes));
            assert!(tiers.iter().sum::<u32>() as usize <= hashes.len());
        }
    }
    for (slot, _) in workers {
        index.drop_slot(slot);
        assert_eq!(index.blocks(slot), 0);
    }
});

fn payloads(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let all = rest?;
        let end = all.array_windows().position(|window| *window == BETWEEN_PAYLOADS);
        rest = end.map(|end| &all[end + BETWEEN_PAYLOADS.len()..]);
        Some(&all[..end.unwrap_or(all.len())])
    })
}

/// The hashes of the prompt that a store begins.
fn prompt(event: &CacheEvent) -> Option<Vec<BlockHash>> {
    let CacheEvent::Stored { parent: Parent::Root(namespace), blocks, .. } = event else {
        return None;
    };
    let chain = blocks.iter().scan(namespace.root(), |hash, (_, content)| {
        *hash = hash.child(*content);
        Some(*hash)
    });
    Some(chain.collect())
}

fn tiers(index: &RunIndex, slot: Slot, hashes: &[BlockHash]) -> [u32; 3] {
    let mut overlaps = Overlaps::default();
    index.lookup(hashes, &mut overlaps);
    [overlaps.device(), overlaps.host(), overlaps.disk()]
        .map(|tier| tier.get(slot.index()).copied().unwrap_or(0))
}
