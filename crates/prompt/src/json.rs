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
    let count = Cell::new(0);
    let mut reader = serde_json::Deserializer::from_str(raw);
    let value = Counted(&count).deserialize(&mut reader);
    value.and_then(|value| reader.end().map(|()| value)).map_err(|_| match count.get() {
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

#[derive(Clone, Copy)]
struct Counted<'a>(&'a Cell<usize>);

impl<'de> DeserializeSeed<'de> for Counted<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, reader: D) -> Result<Value, D::Error> {
        self.0.set(self.0.get() + 1);
        if self.0.get() > MAX_VALUES {
            return Err(de::Error::custom("too many values"));
        }
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Counted<'_> {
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
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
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
