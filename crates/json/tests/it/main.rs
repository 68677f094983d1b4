//! The reader, against `serde_json` and against what Python does otherwise.

use fastrand::Rng;
use serde_json::Value;
use serde_json::value::RawValue;
use warmlane_json::{Error, MAX_DEPTH, Reader, Token};

fn check(text: &str) -> Result<&str, Error> {
    let mut reader = Reader::new(text);
    let value = reader.skip_value()?;
    reader.end().map(|()| value)
}

/// `None` for half a surrogate pair, or a number that `serde_json` finds too large.
fn build(reader: &mut Reader<'_>) -> Option<Value> {
    Some(match reader.token().unwrap() {
        Token::Null => Value::Null,
        Token::Bool(flag) => flag.into(),
        Token::Number(spelling) => serde_json::from_str(spelling).ok()?,
        Token::String(string) => string.text()?.into(),
        Token::Array => {
            let items = std::iter::from_fn(|| reader.next_item().unwrap().then(|| build(reader)));
            items.collect::<Option<Vec<_>>>()?.into()
        }
        Token::Object => {
            let mut members = serde_json::Map::new();
            while let Some(key) = reader.next_key().unwrap() {
                members.insert(key.text()?.into(), build(reader)?);
            }
            members.into()
        }
    })
}

fn random_json(rng: &mut Rng, depth: u32) -> String {
    const PLAIN: [&str; 9] = ["null", "true", "false", "0", "-0", "17", "-1.50", "2e+3", "1E-2"];
    const PARTS: [&str; 12] = [
        "a",
        "sixteen bytes ...",
        "é語",
        "\u{7f}",
        r"\n",
        r#"\""#,
        r"\\",
        r"\/\b\f\r\t",
        r"\u00E9",
        r"\ud83d\ude00",
        r"\ud83d",
        "[{,",
    ];
    let string = |rng: &mut Rng| {
        format!("\"{}\"", String::from_iter((0..rng.u8(..6)).map(|_| PARTS[rng.usize(..12)])))
    };
    let space = ["", "", " ", "\r\n\t"][rng.usize(..4)];
    let (count, comma) = (rng.u8(..4), format!("{space},{space}"));
    match rng.u32(..if depth == 0 { 2 } else { 4 }) {
        0 => PLAIN[rng.usize(..9)].to_owned(),
        1 => string(rng),
        2 => {
            let items = Vec::from_iter((0..count).map(|_| random_json(rng, depth - 1)));
            format!("[{space}{}]", items.join(&comma))
        }
        _ => {
            let mut member = || format!("{}{space}:{}", string(rng), random_json(rng, depth - 1));
            format!("{{{}{space}}}", Vec::from_iter((0..count).map(|_| member())).join(&comma))
        }
    }
}

#[test]
fn sound_and_damaged_texts_are_read_as_serde_json_reads_them() {
    let damage = Vec::from_iter("\"\\,:[]{}-+.e0u \n\0\u{1f}é".chars());
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..20_000 {
        let mut rng = Rng::with_seed(seed);
        let mut chars = Vec::from_iter(random_json(&mut rng, 3).chars());
        let at = rng.usize(..chars.len());
        match rng.u8(..5) {
            0 => _ = chars.remove(at),
            1 => chars.insert(at, damage[rng.usize(..damage.len())]),
            2 => chars.truncate(at),
            _ => {}
        }
        let text = String::from_iter(chars);
        let expected = serde_json::from_str::<&RawValue>(&text).ok().map(RawValue::get);
        assert_eq!(check(&text).ok(), expected, "{text:?}");
        if expected.is_some() {
            accepted += 1;
            assert_eq!(
                build(&mut Reader::new(&text)),
                serde_json::from_str(&text).ok(),
                "{text:?}"
            );
        } else {
            refused += 1;
        }
    }
    assert!(accepted > 5000 && refused > 5000, "{accepted} and {refused}");
}

#[test]
fn pythons_words_are_numbers_and_no_others_are() {
    for word in ["NaN", "Infinity", "-Infinity"] {
        assert_eq!(Reader::new(word).token(), Ok(Token::Number(word)));
        assert!(!word.parse::<f64>().unwrap().is_finite());
    }
    for wrong in ["-NaN", "Inf", "nan", "NaN1", "1NaN", "Infinity.0", "-", "+1", "01", "{NaN: 1}"] {
        assert!(check(wrong).is_err(), "{wrong}");
    }
}

#[test]
fn depth_is_bounded_and_closed_levels_do_not_count() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(check(&format!("[{0},{0}]", nested(MAX_DEPTH - 1))).is_ok());
    assert!(check(&nested(MAX_DEPTH + 1)).unwrap_err().is_too_deep());
    assert!(check(&"[".repeat(1_000_000)).unwrap_err().is_too_deep());
}

#[test]
fn an_error_names_its_place_in_characters() {
    for (text, message) in [
        ("{\n \"é\": tru }", "expected a value at line 2 column 7"),
        ("[1 2]", "expected `,` or `]` at line 1 column 4"),
        ("{\"a\": 1,}", "expected a key in quotes at line 1 column 9"),
        ("\"a\tb\"", "control character in a string at line 1 column 3"),
        ("\"\\é\"", "invalid escape at line 1 column 3"),
        ("[\"abc", "the text ends early at line 1 column 6"),
    ] {
        assert_eq!(check(text).unwrap_err().to_string(), message);
    }
}
