//! Each release's bytes give the events that its fixture describes.

use serde_json::{Value, json};
use warmlane_core::{
    BlockSize, CacheEvent, ContentHash, EngineHash, EngineKind, Namespace, Parent, Repeat, Tier,
};
use warmlane_kv_events::Decoder;
use xxhash_rust::xxh3::xxh3_64;

use crate::fixtures::{self, Worker, list, pack, payload, removal, store, unhex};

fn id(hex: &Value) -> EngineHash {
    let bytes = unhex(hex);
    EngineHash::from_bits(bytes[..].try_into().map_or_else(|_| xxh3_64(&bytes), u64::from_be_bytes))
}

/// The event that a fixture's description stands for, without adapters, salts or images.
fn plain_event(event: &Value, engine: EngineKind) -> Option<CacheEvent> {
    if event["type"] == "AllBlocksCleared" {
        return Some(CacheEvent::Cleared);
    }
    if event["group_idx"] == 1 || event["ownership"].is_string() {
        return None;
    }
    let tier = match event["medium"].as_str() {
        None | Some("GPU") => Tier::Device,
        Some("CPU" | "CPU_PINNED") => Tier::Host,
        Some(_) => Tier::Disk,
    };
    let ids: Vec<_> = list(&event["block_hashes"]).iter().map(id).collect();
    let repeat = if engine == EngineKind::Vllm { Repeat::AddsCopy } else { Repeat::Ignored };
    Some(match event["block_size"].as_u64() {
        None => CacheEvent::Removed { tier, blocks: ids },
        Some(0) => CacheEvent::Copied { tier, blocks: ids, repeat },
        Some(size) => {
            let first = |token: &Value| token.get(0).unwrap_or(token).as_u64().unwrap() as u32;
            let tokens: Vec<u32> = list(&event["token_ids"]).iter().map(first).collect();
            let blocks = ids.into_iter().zip(tokens.chunks(size as usize).map(ContentHash::of));
            let parent = match &event["parent_block_hash"] {
                Value::Null => Parent::Root(Namespace::BASE),
                hex => Parent::Block(id(hex)),
            };
            CacheEvent::Stored { tier, parent, blocks: blocks.collect(), repeat }
        }
    })
}

/// The namespace of a fixture's store, and whether its blocks hold more than text.
fn partition(line: &Value) -> (Namespace, bool) {
    let named = line["decoded"]["events"][0]["lora_name"].is_string();
    match line["name"].as_str().unwrap() {
        "lora" if named => (Namespace::new(Some("sql"), None), false),
        "lora" => (Namespace::new(Some("\x007"), None), false),
        "cache_salt" => (Namespace::new(None, Some("tenant-a")), false),
        "cache_salt_and_lora" => (Namespace::new(Some("sql"), Some("tenant-a")), false),
        "lora_image_salt" => (Namespace::new(Some("sql"), Some("tenant-a")), true),
        "ownership_and_image_spans" => (Namespace::new(None, Some("tenant-a")), true),
        "prompt_embeds_digest" => (Namespace::BASE, true),
        _ => (Namespace::BASE, false),
    }
}

#[test]
fn every_encoded_fixture_decodes_to_its_description() {
    let lines = fixtures::encoded();
    assert_eq!(lines.len(), 100);
    for line in lines {
        let case = format!("{} {} {}", line["engine"], line["version"], line["name"]);
        let (batch, described) = (fixtures::decode(&line), &line["decoded"]);
        let plain = |event| plain_event(event, fixtures::engine(&line));
        let mut expected: Vec<_> = list(&described["events"]).iter().filter_map(plain).collect();

        let (namespace, keyed) = partition(&line);
        if let Some(CacheEvent::Stored { parent: Parent::Root(root), blocks, .. }) =
            expected.first_mut()
        {
            *root = namespace;
            let CacheEvent::Stored { blocks: decoded, .. } = &batch.events[0] else { panic!() };
            for (text, decoded) in blocks.iter_mut().zip(decoded) {
                assert_eq!(text.1 != decoded.1, keyed, "{case}");
                text.1 = decoded.1;
            }
        }
        assert_eq!(batch.events, expected, "{case}");
        assert_eq!(json!(batch.dp_rank), described["dp_rank"], "{case}");

        let on_device = |event: &_| matches!(event, CacheEvent::Stored { tier: Tier::Device, .. });
        let size = if line["name"] == "page_size_1" { 1 } else { 4 };
        let size = BlockSize::new(size).filter(|_| expected.iter().any(on_device));
        assert_eq!(batch.block_size, size, "{case}");
    }
}

#[test]
fn unknown_fields_tags_and_media_are_skipped() {
    let odd = json!({"deep": [[{"a": [1.5, true, -7, null]}]], "block_hashes": "no list"});
    let late_tag = json!({"new": odd, "block_hashes": [1], "type": "BlockRemoved"});
    let events = [
        json!({"type": "BlockMoved", "block_hashes": "no list"}),
        json!(["BlockMoved", odd]),
        store(&[9], &[1, 2], 2, json!({"medium": "TAPE"})),
        removal(&[9], json!({"medium": "TAPE"})),
        late_tag,
        json!(["BlockRemoved", [2], "GPU", null, odd, odd]),
        json!(["AllBlocksCleared", odd]),
    ];
    let payload = rmp_serde::to_vec(&json!([1, events, null, odd])).unwrap();
    let batch = Decoder::new(EngineKind::Vllm).decode(&payload).unwrap();

    let removed =
        |id| CacheEvent::Removed { tier: Tier::Device, blocks: vec![EngineHash::from_bits(id)] };
    assert_eq!(batch.events, [removed(1), removed(2), CacheEvent::Cleared]);
    assert_eq!(batch.dp_rank, None);
}

#[test]
fn adapters_and_salts_get_no_credit_from_each_other() {
    let (x, y) = (Some("x"), Some("y"));
    let stores = [
        (json!({}), Namespace::BASE),
        (
            json!({"lora_id": 1, "lora_name": "x", "extra_keys": [["x"], ["x"]]}),
            Namespace::new(x, None),
        ),
        (json!({"lora_id": 2, "lora_name": "y"}), Namespace::new(y, None)),
        (json!({"extra_keys": [["x"], null]}), Namespace::new(None, x)),
        (json!({"cache_salt": "y"}), Namespace::new(None, y)),
        (json!({"lora_name": "x", "extra_keys": [["x", "x"], ["x"]]}), Namespace::new(x, x)),
        (
            json!({"request_cache_salt": "y", "cache_salt": "z", "lora_name": "y"}),
            Namespace::new(y, y),
        ),
        (json!({"request_cache_salt": null, "cache_salt": "y"}), Namespace::BASE),
        (json!({"cache_salt": "y", "request_cache_salt": null}), Namespace::BASE),
    ];
    let only_an_id = (json!({"lora_id": 1}), Namespace::new(Some("never asked for"), None));
    for (fields, own) in stores.iter().chain([&only_an_id]) {
        let mut worker = Worker::new(EngineKind::Vllm);
        worker.hear(&pack(&[store(&[1, 2], &[1, 2, 3, 4], 2, fields.clone())]));
        for (_, asked) in &stores {
            let expected = if asked == own { 2 } else { 0 };
            assert_eq!(worker.tiers(&[1, 2, 3, 4], 2, *asked)[0], expected, "{fields}");
        }
    }
}

#[test]
fn text_matches_up_to_an_image_and_images_differ() {
    let with_image = |image: &str| {
        let spans = json!({"mm_routing_spans": [[], [[0, 2, image]], null]});
        [json!({"extra_keys": [null, [[image, 0]], null]}), spans].map(|keys| {
            let mut worker = Worker::new(EngineKind::Vllm);
            let batch = worker.hear(&pack(&[store(&[1, 2, 3], &[1, 2, 3, 4, 5, 6], 2, keys)]));
            assert_eq!(worker.overlap(&[1, 2, 3, 4, 5, 6], 2), 1);
            batch
        })
    };
    let (cat, dog) = (with_image("cat"), with_image("dog"));
    assert!(cat[0] != dog[0] && cat[1] != dog[1]);
}

#[test]
fn a_block_offloaded_twice_stays_until_its_last_removal() {
    let mut worker = Worker::new(EngineKind::Vllm);
    let cpu = || json!({"medium": "CPU"});
    let placeholder = store(&[1], &[], 0, cpu());
    worker.hear(&pack(&[store(&[1], &[1, 2], 2, json!({})), placeholder.clone(), placeholder]));
    let mut after = |event| {
        worker.hear(&pack(&[event]));
        worker.tiers(&[1, 2], 2, Namespace::BASE)
    };
    assert_eq!(after(removal(&[1], json!({"medium": "GPU"}))), [0, 1, 0]);
    assert_eq!(after(removal(&[1], cpu())), [0, 1, 0]);
    assert_eq!(after(removal(&[1], cpu())), [0, 0, 0]);
}

#[test]
fn an_offload_that_leaves_out_the_salt_keeps_its_block_salted() {
    let salted = Namespace::new(None, Some("s"));
    let mut worker = Worker::new(EngineKind::Vllm);
    worker.hear(&pack(&[store(&[1], &[1, 2], 2, json!({"extra_keys": [["s"]]}))]));
    worker.hear(&pack(&[store(&[1], &[1, 2], 2, json!({"medium": "CPU"}))]));
    assert_eq!(worker.tiers(&[1, 2], 2, salted), [1, 0, 0]);

    worker.hear(&pack(&[removal(&[1], json!({}))]));
    assert_eq!(worker.tiers(&[1, 2], 2, salted), [0, 1, 0]);
    assert_eq!(worker.tiers(&[1, 2], 2, Namespace::BASE), [0, 0, 0]);
}

#[test]
fn every_release_gives_the_same_overlap() {
    let lines = fixtures::encoded();
    let roots: Vec<_> = lines.iter().filter(|line| line["name"] == "store_root").collect();
    assert_eq!(roots.len(), 8);
    let mut prompt = fixtures::token_ids(&roots[0]["decoded"]["events"][0]["token_ids"]);
    prompt.extend(fixtures::token_ids(&lines[1]["decoded"]["events"][0]["token_ids"]));

    for root in roots {
        let mut worker = Worker::new(fixtures::engine(root));
        let overlaps = ["store_root", "store_child", "remove", "clear"].map(|name| {
            let wanted = |line: &&Value| line["version"] == root["version"] && line["name"] == name;
            worker.hear(&payload(lines.iter().find(wanted).unwrap()));
            worker.overlap(&prompt, 4)
        });
        assert_eq!(overlaps, [2, 3, 1, 0], "{} {}", root["engine"], root["version"]);
    }
}

#[test]
fn blocks_of_another_owner_or_machine_are_not_the_workers() {
    let held = |worker: &Worker| worker.tiers(&[1, 2, 3, 4], 2, Namespace::BASE);
    let on_host = |name: &str, value: Value| json!({"medium": "CPU", name: value});
    let stored = |fields: Value| pack(&[store(&[1, 2], &[1, 2, 3, 4], 2, fields)]);
    for foreign in [on_host("ownership", json!("kvcr")), on_host("locality", json!("REMOTE"))] {
        for own in [on_host("ownership", Value::Null), on_host("locality", json!("LOCAL"))] {
            let mut worker = Worker::new(EngineKind::Vllm);
            worker.hear(&stored(foreign.clone()));
            assert_eq!(held(&worker), [0, 0, 0], "{foreign}");
            worker.hear(&stored(own.clone()));
            worker.hear(&pack(&[removal(&[1, 2], foreign.clone())]));
            assert_eq!(held(&worker), [0, 2, 0], "{foreign} after {own}");
        }
    }
}
