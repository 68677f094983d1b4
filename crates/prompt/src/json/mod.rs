//! JSON as template values, with its keys in the client's order.

mod object;
mod parse;

use minijinja::Value;
use minijinja::value::ValueKind;

pub(crate) use self::object::object;
pub(crate) use self::parse::parse;

/// A JSON object in the making.
pub(crate) type Members = Vec<(&'static str, Value)>;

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
    object(Members::new())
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
    object([("type", Value::from("text")), ("text", text)])
}

/// A part of a message's content that names a tool whose definition was held back.
pub(crate) fn tool_reference_part(name: Value) -> Value {
    object([("type", Value::from("tool_reference")), ("name", name)])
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
