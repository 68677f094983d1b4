//! The functions that `transformers` gives a template, and those that differ from Jinja's.

use jiff::ZonedDateTime;
use jiff::fmt::strtime;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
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
    environment.remove_filter("pprint");
    environment.add_function("raise_exception", |_: Value| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, REFUSED))
    });
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", string);
    environment.add_filter("format", format);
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

/// The engine's own `%s` would spell the floats in a list or an object as Rust does.
fn format(state: &mut State, text: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let by_name = text.as_str().is_some_and(|text| text.contains("%("));
    let spelled = args.into_values().into_iter().map(|arg| match arg.kind() {
        ValueKind::Seq | ValueKind::Map if !by_name => string(state, &arg).map(Into::into),
        _ => Ok(arg.into()),
    });
    let args = Rest(spelled.collect::<Result<_, Error>>()?);
    minijinja::filters::format(state, text, args)
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.kind(), name) {
        (ValueKind::String, "strip" | "lstrip" | "rstrip") => {
            let (chars,) = from_args(args)?;
            Ok(strip(value, name, chars))
        }
        (ValueKind::String, "partition" | "rpartition" | "removeprefix" | "removesuffix") => {
            let (affix,) = from_args(args)?;
            Ok(cut(value.as_str().unwrap_or_default(), name, affix))
        }
        (ValueKind::String, "rsplit") => {
            let (separator, most): (Option<&str>, Option<i64>) = from_args(args)?;
            let text = value.as_str().unwrap_or_default();
            state.consume_fuel(text.len() as u64 / 4)?;
            Ok(rsplit(text, separator, most.and_then(|most| most.try_into().ok())))
        }
        (ValueKind::String, "format") => {
            pay_for_format(state, value.as_str().unwrap_or_default(), args)?;
            pycompat::unknown_method_callback(state, value, name, args)
        }
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// Each field may repeat any argument and ask for any width, so the most it can take is paid first.
fn pay_for_format(state: &State, format: &str, args: &[Value]) -> Result<(), Error> {
    let lengths = args.iter().map(|arg| Ok(python::str(state, arg)?.len() as u64));
    let argument_bytes = lengths.sum::<Result<u64, Error>>()?;
    format.split('{').skip(1).try_for_each(|rest| {
        let field = rest.split_once('}').map_or(rest, |(field, _)| field);
        let numbers = field.split(|c: char| !c.is_ascii_digit()).filter(|run| !run.is_empty());
        let widths = numbers.map(|run| run.parse().unwrap_or(u64::MAX));
        state.consume_fuel(1 + widths.fold(argument_bytes, u64::saturating_add) / 64)
    })
}

fn cut(text: &str, method: &str, affix: &str) -> Value {
    let around = |(before, after)| (before, affix, after);
    match method {
        "partition" => text.split_once(affix).map_or((text, "", ""), around).into(),
        "rpartition" => text.rsplit_once(affix).map_or(("", "", text), around).into(),
        "removeprefix" => text.strip_prefix(affix).unwrap_or(text).into(),
        _ => text.strip_suffix(affix).unwrap_or(text).into(),
    }
}

fn rsplit(mut text: &str, separator: Option<&str>, most: Option<usize>) -> Value {
    let most = most.unwrap_or(usize::MAX);
    let mut parts = Vec::new();
    if let Some(separator) = separator {
        parts.extend(text.rsplitn(most.saturating_add(1), separator));
    } else {
        while let rest = text.trim_end_matches(is_space)
            && !rest.is_empty()
        {
            let split = rest.rsplit_once(is_space).filter(|_| parts.len() < most);
            let word;
            (text, word) = split.unwrap_or(("", rest));
            parts.push(word);
        }
    }
    parts.into_iter().rev().collect()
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
    let text = (format.len() <= MAX_TIME_FORMAT_BYTES)
        .then(|| strtime::format(format, &ZonedDateTime::now()));
    text.and_then(Result::ok).ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "bad format"))
}
