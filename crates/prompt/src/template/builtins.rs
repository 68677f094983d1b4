//! The functions that `transformers` gives a template, and those that differ from Jinja's.

use jiff::Zoned;
use jiff::fmt::strtime;
use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::python::{self, JsonStyle, is_space};

/// Stands for the message of `raise_exception`, which may quote the prompt.
pub(super) const REFUSED: &str = "it refused the conversation";

const MAX_INDENT: usize = 256;
const MAX_TIME_FORMAT_BYTES: usize = 256;

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_formatter(|out, state, value| {
        match value.as_str() {
            Some(text) => out.write_str(text)?,
            None => out.write_str(&python::str(state, value)?)?,
        }
        Ok(())
    });
    environment.set_unknown_method_callback(method);
    environment.remove_global("debug");
    environment.add_function("raise_exception", |_: Value| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, REFUSED))
    });
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", string);
    environment.add_filter("trim", |state: &State, value: &Value, chars: Option<&str>| {
        Ok(strip(&string(state, value)?, "strip", chars))
    });
    environment.add_test("iterable", |value: &Value| {
        is_sequence(value) || value.kind() == ValueKind::Iterable
    });
    environment.add_test("sequence", is_sequence);
    environment
}

/// To Jinja, whatever has a length and can be indexed is a sequence.
fn is_sequence(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    match value.kind() {
        Map | Seq | String | Undefined => true,
        Iterable => value.len().is_some(),
        _ => false,
    }
}

fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        _ => python::str(state, value).map(Value::from),
    }
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.kind(), name) {
        (ValueKind::String, "strip" | "lstrip" | "rstrip") => {
            let (chars,) = from_args(args)?;
            Ok(strip(value, name, chars))
        }
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}

fn strip(value: &Value, method: &str, chars: Option<&str>) -> Value {
    let chars: Option<foldhash::HashSet<char>> = chars.map(|chars| chars.chars().collect());
    let strips = |c| chars.as_ref().map_or_else(|| is_space(c), |chars| chars.contains(&c));
    let text = value.as_str().unwrap_or_default();
    let stripped = match method {
        "lstrip" => text.trim_start_matches(strips),
        "rstrip" => text.trim_end_matches(strips),
        _ => text.trim_matches(strips),
    };
    if stripped.len() == text.len() { value.clone() } else { stripped.into() }
}

fn tojson(
    state: &State,
    value: &Value,
    ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let indent = option("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let (between_items, after_key) = match option("separators")? {
        Some(pair) => {
            let separator = |place| python::str(state, &pair.get_item_by_index(place)?);
            (separator(0)?, separator(1)?)
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = ascii.or(option("ensure_ascii")?).is_some_and(|ascii| ascii.is_true());
    let sorted = option("sort_keys")?.is_some_and(|sorted| sorted.is_true());
    python::dumps(state, value, &JsonStyle { ascii, indent, between_items, after_key, sorted })
}

/// The local time, as on the engine if both machines are in one time zone.
fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    state.consume_fuel(100)?;
    let text =
        (format.len() <= MAX_TIME_FORMAT_BYTES).then(|| strtime::format(format, &Zoned::now()));
    text.and_then(Result::ok).ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "bad format"))
}
