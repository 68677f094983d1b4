//! The environment that `transformers` gives a template.

use jiff::ZonedDateTime;
use jiff::fmt::strtime;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::python::{self, JsonStyle};
use super::{filters, methods, operators};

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
    environment.set_unknown_method_callback(methods::call);
    environment.remove_global("debug");
    environment.add_function("raise_exception", |_: Value| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, REFUSED))
    });
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", tojson);
    filters::install(&mut environment);
    operators::install(&mut environment);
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
    let text = (format.len() <= MAX_TIME_FORMAT_BYTES)
        .then(|| strtime::format(format, &ZonedDateTime::now()));
    text.and_then(Result::ok).ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "bad format"))
}
