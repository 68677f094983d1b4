//! JSON read straight into template values, with its keys in the client's order.

use std::cell::Cell;
use std::fmt;

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

/// A value takes up to fifty times the memory of its text, so their number is bounded too.
const MAX_VALUES: usize = 500_000;

/// Parses `raw`, or says what is wrong with it without quoting it.
pub(crate) fn parse(raw: &str) -> Result<Value, &'static str> {
    let progress = Progress { values: 0.into(), numbers: 0.into(), unsearched: raw.into() };
    let mut reader = serde_json::Deserializer::from_str(raw);
    let value = (&progress).deserialize(&mut reader);
    value.and_then(|value| reader.end().map(|()| value)).map_err(|_| match progress.values.get() {
        ..=MAX_VALUES => "is not JSON with valid Unicode, finite numbers and under 128 levels",
        _ => "holds more than 500,000 values",
    })
}

/// The member `key` of an object, unless it is absent or null.
pub(crate) fn member(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// Whether the member `key` of an object is the string `expected`.
pub(crate) fn member_is(object: &Value, key: &str, expected: &str) -> bool {
    member(object, key).is_some_and(|value| value.as_str() == Some(expected))
}

/// The members of an object, in order. Other values have none.
pub(crate) fn members(object: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    let object = object.as_object().filter(|_| object.kind() == ValueKind::Map);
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
            let value;
            (value, rest) = rest.split_at(values.byte_offset());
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
        Ok(spelling.and_then(|text| text.parse::<i128>().ok()).map_or(float, Value::from))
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
