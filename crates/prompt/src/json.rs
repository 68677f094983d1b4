//! JSON read straight into template values, with its keys in the client's order.

use std::cell::Cell;
use std::fmt;

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

/// A value takes up to fifty times the memory of its text, so their number is bounded too.
const MAX_VALUES: usize = 500_000;

/// Python writes `Infinity` and `NaN` into JSON, and engines read them. These spellings of zero
/// take their place for a strict parser, and are turned back as each number is read.
const INFINITY: &str = "0e-0000001";
const NAN: &str = "0e-0000002";

/// A JSON object in the making.
pub(crate) type Members = Vec<(&'static str, Value)>;

/// Parses `raw` as Python does, or says what is wrong with it without quoting it.
pub(crate) fn parse(raw: &str) -> Result<Value, &'static str> {
    match parse_strictly(raw) {
        Err(_) if raw.contains("Infinity") || raw.contains("NaN") => {
            parse_strictly(&without_python_floats(raw))
        }
        outcome => outcome,
    }
}

/// `text` with a zero for each `Infinity` and `NaN` outside its strings.
pub(crate) fn without_python_floats(text: &str) -> String {
    let mut is_escaped = false;
    let is_quote = |c| {
        let is_quote = c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_quote
    };
    let mut strict = String::with_capacity(text.len());
    for (place, run) in text.split_inclusive(is_quote).enumerate() {
        let is_inside_string = place % 2 == 1;
        if is_inside_string {
            strict += run;
        } else {
            strict += &run.replace("Infinity", INFINITY).replace("NaN", NAN);
        }
    }
    strict
}

fn parse_strictly(raw: &str) -> Result<Value, &'static str> {
    let progress = Progress { values: 0.into(), numbers: 0.into(), unsearched: raw.into() };
    let mut reader = serde_json::Deserializer::from_str(raw);
    let value = (&progress).deserialize(&mut reader);
    value.and_then(|value| reader.end().map(|()| value)).map_err(|_| match progress.values.get() {
        ..=MAX_VALUES => "is not JSON with valid Unicode, numbers in range and under 128 levels",
        _ => "holds more than 500,000 values",
    })
}

/// The member `key` of an object, unless it is absent or null.
pub(crate) fn member(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// The member `key` of an object, if it is a string and not empty.
pub(crate) fn text(object: &Value, key: &str) -> Option<Value> {
    member(object, key).filter(|value| value.as_str().is_some_and(|text| !text.is_empty()))
}

/// The member `key` of `object`, or null.
pub(crate) fn nullable(object: &Value, key: &'static str) -> (&'static str, Value) {
    (key, member(object, key).into())
}

/// The member `key` of `object`, if it has one.
pub(crate) fn optional(object: &Value, key: &'static str) -> Option<(&'static str, Value)> {
    Some((key, member(object, key)?))
}

/// `value` if it is an object, or the object that it holds as JSON text.
pub(crate) fn object_in(value: &Value) -> Option<Value> {
    let parsed = match value.as_str() {
        Some(text) => parse(text).ok()?,
        None => value.clone(),
    };
    (parsed.kind() == ValueKind::Map).then_some(parsed)
}

pub(crate) fn empty_object() -> Value {
    Value::from_pairs::<_, (), ()>([])
}

/// Joins strings, without copying a lone one.
pub(crate) fn join(texts: &[Value], separator: &str) -> Value {
    match texts {
        [text] => text.clone(),
        _ => texts.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(separator).into(),
    }
}

/// A part of a message's content that holds `text`.
pub(crate) fn text_part(text: Value) -> Value {
    Value::from_pairs([("type", Value::from("text")), ("text", text)])
}

/// A part of a message's content that names a tool whose definition was held back.
pub(crate) fn tool_reference_part(name: Value) -> Value {
    Value::from_pairs([("type", Value::from("tool_reference")), ("name", name)])
}

/// Whether the member `key` of an object is the string `expected`.
pub(crate) fn member_is(object: &Value, key: &str, expected: &str) -> bool {
    member(object, key).is_some_and(|value| value.as_str() == Some(expected))
}

/// The members of an object, in order. Other values have none.
pub(crate) fn members(object: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    let object = if object.kind() == ValueKind::Map { object.as_object() } else { None };
    object.and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

/// The items of an array. Other values have none.
pub(crate) fn items(array: &Value) -> impl Iterator<Item = Value> + use<> {
    (array.kind() == ValueKind::Seq).then(|| array.try_iter().ok()).flatten().into_iter().flatten()
}

struct Progress<'a> {
    values: Cell<usize>,
    /// How many numbers have been read since the start of `unsearched`.
    numbers: Cell<usize>,
    unsearched: Cell<&'a str>,
}

impl<'a> Progress<'a> {
    fn number(&self, value: impl Into<Value>) -> Value {
        self.numbers.set(self.numbers.get() + 1);
        value.into()
    }

    /// The text of the number that was read last.
    fn spelling(&self) -> Option<&'a str> {
        let mut number = None;
        let mut rest = self.unsearched.get();
        while self.numbers.get() > 0 {
            rest = &rest[rest.find(|c| matches!(c, '"' | '-' | '0'..='9'))?..];
            let mut values = serde_json::Deserializer::from_str(rest).into_iter::<de::IgnoredAny>();
            values.next()?.ok()?;
            let (value, after) = rest.split_at(values.byte_offset());
            rest = after;
            if !value.starts_with('"') {
                number = Some(value);
                self.numbers.set(self.numbers.get() - 1);
                self.unsearched.set(rest);
            }
        }
        number
    }
}

impl<'de> DeserializeSeed<'de> for &Progress<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, reader: D) -> Result<Value, D::Error> {
        self.values.set(self.values.get() + 1);
        if self.values.get() > MAX_VALUES {
            return Err(de::Error::custom("too many values"));
        }
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &Progress<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::from(()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(self.number(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(self.number(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        let float = self.number(value);
        // `-0` and integers past 64 bits arrive as floats, but to Python they are integers.
        let spelling = (value == 0.0 || value.abs() > 9e18).then(|| self.spelling()).flatten();
        let Some(spelling) = spelling else { return Ok(float) };
        Ok(match spelling.trim_start_matches('-') {
            INFINITY => f64::INFINITY.copysign(value).into(),
            NAN => f64::NAN.into(),
            _ => spelling.parse::<i128>().map_or(float, Value::from),
        })
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| array.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Value, A::Error> {
        let pairs = std::iter::from_fn(|| object.next_entry_seed(self, self).transpose());
        pairs.collect::<Result<Vec<_>, _>>().map(Value::from_pairs)
    }
}
