//! A log reads the same however it was saved, and what is not a row costs no row.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use warmlane_observe::logs::{ReadError, Survey};

use crate::rows::{candidate, decisions, selected, survey};

const ID: &str = "r \"é\"/🦀";

fn rows() -> [String; 3] {
    let it = (ID, "aggregated", Some(7));
    [candidate(it, "a", 1.0, 2.0), candidate(it, "b", 5.0, 1.0), selected(it, "a", 2)]
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_form_gives_the_same_decision() {
    let plain = rows().join("\n");
    let each = |wrap: &dyn Fn(&str) -> String| rows().map(|row| wrap(&row)).join("\n").into_bytes();
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{plain}").encode_utf16().flat_map(bytes))
    };
    let between = |junk: &[u8]| rows().map(String::into_bytes).join(junk);
    let (head, tail) = plain.as_bytes().split_at(40);
    let forms = [
        ("CRLF", between(b"\r\n")),
        ("CR", between(b"\r")),
        ("no line ends", between(b"")),
        ("a byte-order mark", format!("\u{feff}{plain}").into_bytes()),
        ("UTF-16LE", utf16(u16::to_le_bytes)),
        ("UTF-16BE", utf16(u16::to_be_bytes)),
        ("gzip", gzip(&plain)),
        ("gzip members", [gzip(head), gzip(""), gzip(tail)].concat()),
        ("escapes", plain.replace('é', r"\u00e9").replace('/', r"\/").into_bytes()),
        ("CRI", each(&|row| format!("2026-01-01T00:00:00.1Z stderr F {row}"))),
        ("compose", each(&|row| format!("\x1b[36m{{router}}-1 |\x1b[0m {row}\x1b[0m"))),
        ("Docker", each(&|row| json!({"log": format!("{row}\n")}).to_string())),
        ("journal", each(&|row| json!({"_PID": "1", "MESSAGE": row}).to_string())),
        ("nested fields", each(&|row| format!(r#"{{"fields":{row},"spans":[{{}}]}}"#))),
        ("a row cut off before each", each(&|row| format!(r#"{{"message":"sel{row}"#))),
        ("numbers as text", plain.replace(":7", r#":"7""#).replace(":2.0", r#":"2""#).into_bytes()),
        ("foreign lines", between(b"\n{\"message\":\"selected\"}\n[1]\n\npanic {\n")),
        ("not UTF-8", between(b"\n\xff\xfe\0\n\xc3 ")),
        ("deep nesting", between(format!("\n{}\n", r#"{"a":"#.repeat(5000)).as_bytes())),
        ("a huge line", between(format!("\n{}\n", "{".repeat(3 << 20)).as_bytes())),
    ];
    let expected = decisions(&plain, ID);
    assert_eq!(expected[0].winner().unwrap().term("cost_load"), Some(2.0));
    for (form, log) in forms {
        assert_eq!(decisions(&log, ID), expected, "{form}");
        assert_eq!(survey(&log).0, survey(&plain).0, "{form}");
    }
}

#[test]
fn times_in_any_zone_are_the_same_moment() {
    let period = |at: &str| {
        let row =
            json!({"timestamp": at, "message": "finished", "request_id": "r", "outcome": "x"});
        survey(row.to_string()).0.period
    };
    let utc = period("2026-01-01T12:00:00.5Z").unwrap();
    for at in ["01 12:00:00.5", "01T17:30:00.5+05:30", "01T05:00:00.5-0700", "02T01:00:00.5+13"] {
        assert_eq!(period(&format!("2026-01-{at}")), Some(utc), "{at}");
    }
    for at in ["1970-01-01T00:00:00+01:00", "9999-12-31T23:59:59-01:00", "2026-01-01T12:00:00+é"] {
        assert_eq!(period(at), None, "{at}");
    }
}

#[test]
fn what_was_lost_is_counted() {
    let [first, second, last] = rows();
    let log = format!("{first}\n\n{}\n{last}\n{{\"dropped_rows\":12}}", &second[..30]);
    let (summary, reading) = survey(log);
    assert_eq!((reading.lines, reading.unreadable, reading.dropped_rows), (4, 1, 12));
    assert_eq!(summary.pools[0].incomplete, 1);
}

#[test]
fn a_gzip_stream_is_read_as_far_as_it_goes() {
    let row = |n| selected(("r", "decode", Some(n)), "a", 1) + "\n";
    let packed = gzip(String::from_iter((0..2000).map(row)));
    let (summary, reading) = survey(&packed[..packed.len() / 2]);
    assert!((500..1500).contains(&summary.pools[0].decisions), "{summary:?}");
    assert!(reading.damage.is_some());

    let (summary, reading) = survey([&packed, &b"this is no gzip member"[..]].concat());
    assert_eq!((summary.pools[0].decisions, reading.damage.is_some()), (2000, true));
    assert_eq!(survey(&packed).1.damage, None);
}

#[test]
fn another_compression_is_named() {
    let error = Survey::new().read(&b"\x28\xb5\x2f\xfd\0\0"[..]).unwrap_err();
    assert!(matches!(error, ReadError::Packed("zstd")));
}

#[test]
fn random_damage_never_costs_a_later_row() {
    let mut chance = fastrand::Rng::with_seed(1);
    let whole = selected(("last", "whole", Some(1)), "a", 1);
    for _ in 0..500 {
        let mut log = rows().join("\n").into_bytes();
        for _ in 0..chance.usize(1..6) {
            let at = chance.usize(..log.len());
            log[at] = chance.choice(b"{}[]\"\\:,-9e\n\xff").copied().unwrap();
        }
        log.extend(format!("\n{whole}").bytes());
        assert!(survey(&log).0.pools.iter().any(|pool| pool.worker_type == "whole"));
    }
}
