use fastrand::Rng;
use serde_json::{Map, Value};
use warmlane_engines::{Edits, JsonError, Object};

#[test]
fn edits_agree_with_rebuilding_the_object() {
    const KEYS: [(&str, &str); 4] = [("a", "a"), ("a", "\\u0061"), ("b", "b"), ("c", "c")];
    const VALUES: [&str; 5] = ["1", "null", r#""}, \"a\": {""#, r#"{"a": [1, {}]}"#, r#""\\""#];
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut pick = |from: &[&'static str]| from[rng.usize(..from.len())];
        let fields = (0..seed % 5).map(|_| {
            let (key, space) = (pick(&KEYS.map(|(_, spelled)| spelled)), pick(&["", " ", "\r\n"]));
            format!("{space}\"{key}\"{space}:{space}{}{space}", pick(&VALUES))
        });
        let text = format!(" {{{}}}\n", Vec::from_iter(fields).join(","));
        let object = Object::parse(&text).unwrap();
        assert_eq!(object.edited(&Edits::default()), text);

        let mut expected: Map<String, Value> = serde_json::from_str(&text).unwrap();
        let mut edits = Edits::default();
        for key in [pick(&["a", "b"]), pick(&["c", "d"])] {
            assert_eq!(object.read::<Value>(key).as_ref(), expected.get(key), "{text}");
            let value = pick(&VALUES);
            edits = if value == "1" || value == "null" {
                expected.shift_remove(key);
                edits.remove(key)
            } else {
                expected.insert(key.to_owned(), serde_json::from_str(value).unwrap());
                edits.set(key, value)
            };
        }
        let edited: Value = serde_json::from_str(&object.edited(&edits)).expect(&text);
        assert_eq!(edited.to_string(), Value::from(expected).to_string(), "{text}");
    }
}

#[test]
fn nesting_and_fields_are_bounded_but_brackets_in_strings_are_text() {
    let nested = |depth| format!("{{\"a\":{}{}}}", "[".repeat(depth), "]".repeat(depth));
    assert!(Object::parse(nested(127)).is_ok());
    assert!(matches!(Object::parse(nested(128)), Err(JsonError::TooDeep)));
    assert!(Object::parse(format!(r#"{{"a": "\"{}"}}"#, "[".repeat(500))).is_ok());
    let crowded = format!("{{{}\"a\":1}}", "\"a\":1,".repeat(1024));
    assert!(Object::parse(crowded).unwrap_err().to_string().contains("more than 1024 fields"));
    assert!(matches!(Object::parse("{} {}"), Err(JsonError::Syntax(_))));
}

#[test]
fn pythons_words_for_numbers_pass_as_they_are_written_and_only_as_values() {
    let text =
        r#"{"a": NaN, "logit_bias": {"5": -Infinity}, "b": "NaN \" Infinity", "c": Infinity}"#;
    let body = Object::parse(text).unwrap();
    let values = Vec::from_iter(body.fields().map(|(_, value)| value));
    assert_eq!(values, ["NaN", r#"{"5": -Infinity}"#, r#""NaN \" Infinity""#, "Infinity"]);
    for wrong in
        [r#"{NaN: 1}"#, r#"{"a": Inf}"#, r#"{"a": NaNa}"#, r#"{"a": Né}"#, r#"{"a": "\é N"#]
    {
        assert!(Object::parse(wrong).is_err(), "{wrong}");
    }
}
