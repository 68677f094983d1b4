//! No payload panics the decoder, or takes memory or stack on its own say-so.

use serde_json::json;
use warmlane_core::EngineKind;
use warmlane_kv_events::{Batch, DecodeError, Decoder, MAX_PAYLOAD_BYTES};

use crate::fixtures::{self, pack, payload, store};

fn decode(payload: &[u8]) -> Result<Batch, DecodeError> {
    Decoder::new(EngineKind::Vllm).decode(payload)
}

#[test]
fn every_cut_of_every_fixture_is_reported_as_truncated() {
    for whole in fixtures::encoded().iter().map(payload) {
        for end in 0..whole.len() {
            assert_eq!(decode(&whole[..end]), Err(DecodeError::Truncated));
        }
    }
}

#[test]
fn a_damaged_payload_that_is_refused_leaves_the_decoder_as_it_was() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut refused = 0;
    for whole in fixtures::encoded().iter().map(payload) {
        for _ in 0..50 {
            let mut damaged = whole.clone();
            damaged[random.usize(..whole.len())] = random.u8(..);
            let mut decoder = Decoder::new(EngineKind::Vllm);
            if decoder.decode(&damaged).is_err() {
                assert_eq!(decoder.decode(&whole), decode(&whole));
                refused += 1;
            }
        }
    }
    assert!(refused > 1000, "{refused}");
}

#[test]
fn lengths_are_checked_before_they_are_believed() {
    for marker in [0xc6, 0xc9, 0xdb, 0xdd, 0xdf] {
        let payload = [b"\x92\x00\x91\x92\xacBlockRemoved", &[marker, 255, 255, 255, 255][..]];
        assert_eq!(decode(&payload.concat()), Err(DecodeError::Truncated));
    }
    let bytes = MAX_PAYLOAD_BYTES + 1;
    assert_eq!(decode(&vec![0; bytes]), Err(DecodeError::Oversized { bytes: bytes as u64 }));
}

#[test]
fn nesting_of_any_depth_takes_no_stack() {
    let payload = [&[0x92][..], &[0x91; 200_000], &[0, 0x90]].concat();
    assert_eq!(decode(&payload), Ok(Batch::default()));
}

#[test]
fn every_msgpack_type_can_be_skipped() {
    let values: [&[u8]; 16] = [
        b"\xc3",
        b"\xc4\x01a",
        b"\xc5\x00\x01a",
        b"\xc7\x01\x05a",
        b"\xc8\x00\x01\x05a",
        b"\xcaabcd",
        b"\xd0\x80",
        b"\xd1\x80a",
        b"\xd2\x80abc",
        b"\xd4\x05a",
        b"\xd8\x050123456789abcdef",
        b"\xd9\x01a",
        b"\xda\x00\x01a",
        b"\xdd\x00\x00\x00\x01\x01",
        b"\xde\x00\x01\x01\x02",
        b"\xff",
    ];
    for value in values {
        let rank = decode(&[b"\x93", value, b"\x90\x07"].concat()).map(|batch| batch.dp_rank);
        assert_eq!(rank, Ok(Some(7)), "{value:?}");
    }
}

#[test]
fn an_error_names_what_is_wrong() {
    let with = |more| pack(&[store(&[1], &[1, 2], 2, more)]);
    let cases = [
        (with(json!({"block_hashes": 1})), "block_hashes is not a list"),
        (with(json!({"parent_block_hash": 1.5})), "a block hash is neither"),
        (with(json!({"token_ids": ["a"]})), "a token is neither"),
        (with(json!({"block_size": -1})), "block_size is not a size"),
        (pack(&[json!({"type": "BlockRemoved"})]), "no block_hashes"),
        (pack(&[json!({"block_hashes": []})]), "no tag"),
        ([pack(&[]), vec![0]].concat(), "bytes follow"),
        (b"{\"json\": true}".to_vec(), "not an array"),
    ];
    for (payload, cause) in cases {
        let error = decode(&payload).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
