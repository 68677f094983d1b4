//! Traces and profiles, as people save them.

use std::time::Duration;

use warmlane_core::BlockSize;
use warmlane_sim::{Profile, Trace, TraceError};

const FIRST: &str =
    r#"{"timestamp": 0, "input_length": 600, "output_length": 9, "hash_ids": [0, 1]}"#;
const SECOND: &str =
    r#"{"timestamp": 250, "input_length": 1024, "output_length": 0, "hash_ids": [0, 2]}"#;

fn read(text: impl AsRef<[u8]>) -> Result<Trace, TraceError> {
    Trace::read(text.as_ref(), Trace::MOONCAKE_BLOCK_SIZE)
}

fn facts(trace: &Trace) -> Vec<(Option<Duration>, Vec<u32>, u32)> {
    trace
        .requests()
        .iter()
        .map(|one| (one.arrival(), one.token_ids(50_000), one.output_tokens()))
        .collect()
}

#[test]
fn prompts_agree_exactly_as_far_as_their_ids_do() {
    let again = FIRST.replace("[0, 1]", "[5, 1]");
    let trace = read(format!("{FIRST}\n{again}\n{SECOND}")).unwrap();
    let [(_, first, 9), (_, again, 9), (arrival, second, 1)] = &facts(&trace)[..] else {
        panic!("{trace:?}")
    };
    assert_eq!(
        (first.len(), second.len(), *arrival),
        (600, 1024, Some(Duration::from_millis(250)))
    );
    assert_eq!(first[..512], second[..512]);
    assert_ne!(first[512..514], second[512..514]);
    assert_ne!(first[512..], again[512..], "an id counts only after the same ids");
    assert_eq!(trace.rate(), Some(12.0));
}

#[test]
fn the_way_a_trace_is_saved_changes_nothing() {
    let plain = format!("{FIRST}\n{SECOND}\n");
    let expected = facts(&read(&plain).unwrap());
    for saved in [
        format!("\u{feff}{FIRST}\r\n{SECOND}\r\n"),
        format!("\n \t\n{FIRST}\n\n\u{feff}{SECOND}"),
        format!("{SECOND}\n{FIRST}\n"),
        plain.replace('{', r#"{"user": {"name": "x"}, "#),
        plain.replace(": 0, \"in", ": 1700000000000, \"in").replace("250", "1700000000250.0"),
        plain.replace("600", "600.0").replace("[0, 1]", "[0.0, 1.0]"),
        plain.replace("600", "\"600\"").replace("[0, 1]", r#"["0", "1"]"#),
    ] {
        assert_eq!(facts(&read(&saved).unwrap()), expected, "{saved}");
    }
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    let utf16: Vec<u8> =
        format!("\u{feff}{FIRST}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let third = |line: String| format!("{FIRST}\n\n{line}\n").into_bytes();
    for (text, says) in [
        (third(FIRST[..40].to_owned()), "line 3: EOF while parsing"),
        (third(FIRST.replace("timestamp", "time")), r#"line 3: "timestamp" is missing"#),
        (third(FIRST.replace(": 0,", ": \"NaN\",")), r#"line 3: "timestamp" is "NaN""#),
        (third(FIRST.replace("600", "-1")), r#"line 3: "input_length" is -1; it must be a whole"#),
        (third(FIRST.replace(" 9", " 1e30")), r#"line 3: "output_length" is 1e+30"#),
        (third(FIRST.replace("[0, 1]", "[0, null]")), r#"line 3: "hash_ids" is [0,null]"#),
        (third(FIRST.replace("600", "32")), "line 3: 32 input tokens need 1 hash_ids of 512"),
        (third("x".repeat(17 << 20)), "line 3: it is over 16 MiB"),
        (format!("[{FIRST}]").into_bytes(), "line 1: it begins an array"),
        (third(FIRST.replace(" 9", " NaN")), r#"line 3: expected value at column 56, near "NaN"#),
        (format!("{FIRST}\r{SECOND}\r").into_bytes(), "line 1: lines end in a lone CR"),
        (vec![0x1f, 0x8b, 8, 0], "line 1: the file is compressed"),
        (utf16, "line 1: the file is UTF-16"),
        (b"\r\n".to_vec(), "the trace has no requests"),
    ] {
        let error = read(text).unwrap_err().to_string();
        assert!(error.starts_with(says), "{error}");
    }
    assert!(Trace::read(FIRST.replace("600", "32").as_bytes(), BlockSize::DEFAULT).is_ok());
}

#[test]
fn a_profile_keeps_defaults_and_refuses_what_cannot_be() {
    let profile = Profile::from_toml("\u{feff}token_us = 100\r\nattention_ns = 0.0").unwrap();
    assert_eq!(profile.cold_prefill(1_000), Duration::from_millis(6 + 100));
    assert_eq!(profile.faster(2.0).cold_prefill(1_000), Duration::from_millis(53));
    assert_eq!(Profile::instant().cold_prefill(u32::MAX), Duration::ZERO);
    for (text, says) in [
        ("step_us = 1", "unknown field `step_us`"),
        ("step_ms = -1", "step_ms is -1"),
        ("kv_read_ns = nan", "kv_read_ns is NaN"),
        ("step_tokens = 0", "at least 1"),
    ] {
        let error = Profile::from_toml(text).unwrap_err().to_string();
        assert!(error.contains(says), "{error}");
    }
}
