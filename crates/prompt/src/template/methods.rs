//! Python's methods of strings, lists and dicts, where `pycompat` lacks them or differs.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::operators::{self, ATTRIBUTE, ITEM, SLICED};
use super::python::{self, is_space};

/// A piece takes some fifty bytes however short it is, and the client chooses the text.
const MAX_PIECES: usize = 1 << 20;

pub(super) fn call(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    match (value.kind(), name) {
        (_, ATTRIBUTE) => operators::attribute(value, from_args::<(&str,)>(args)?.0),
        (_, SLICED) => operators::sliced(state, value),
        (_, ITEM) => operators::item(value, from_args::<(&str,)>(args)?.0),
        (ValueKind::String, "strip" | "lstrip" | "rstrip") => {
            let (chars,) = from_args(args)?;
            Ok(strip(value, name, chars))
        }
        (ValueKind::String, "partition" | "rpartition" | "removeprefix" | "removesuffix") => {
            let (affix,) = from_args(args)?;
            Ok(cut(value.as_str().unwrap_or_default(), name, affix))
        }
        (ValueKind::String, "split" | "rsplit") => {
            let (separator, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
            let separator = separator.or(named.get("sep")?);
            let most = most.or(named.get("maxsplit")?).and_then(|most| most.try_into().ok());
            let split = if name == "split" { split } else { rsplit };
            let text = value.as_str().unwrap_or_default();
            collect_paid(state, split(text, separator, most.unwrap_or(MAX_PIECES).min(MAX_PIECES)))
        }
        (ValueKind::String, "splitlines") if args.is_empty() => {
            let lines = python::lines(value.as_str().unwrap_or_default());
            collect_paid(state, lines.take(MAX_PIECES + 1).collect())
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

fn collect_paid(state: &State, pieces: Vec<&str>) -> Result<Value, Error> {
    if pieces.len() > MAX_PIECES {
        return Err(ErrorKind::OutOfFuel.into());
    }
    state.consume_fuel(pieces.iter().map(|piece| 1 + piece.len() as u64 / 64).sum())?;
    Ok(pieces.into_iter().collect())
}

/// Splits at most `most` times. Without a separator, any run of white space is one.
fn split<'a>(text: &'a str, separator: Option<&str>, most: usize) -> Vec<&'a str> {
    if let Some(separator) = separator {
        return text.splitn(most.saturating_add(1), separator).collect();
    }
    let (mut words, mut rest) = (Vec::new(), text.trim_start_matches(is_space));
    while words.len() < most
        && let Some((word, after)) = rest.split_once(is_space)
    {
        words.push(word);
        rest = after.trim_start_matches(is_space);
    }
    words.extend((!rest.is_empty()).then_some(rest));
    words
}

/// As [`split`], from the end.
fn rsplit<'a>(text: &'a str, separator: Option<&str>, most: usize) -> Vec<&'a str> {
    let mut words = Vec::new();
    if let Some(separator) = separator {
        words.extend(text.rsplitn(most.saturating_add(1), separator));
    } else {
        let mut rest = text.trim_end_matches(is_space);
        while words.len() < most
            && let Some((before, word)) = rest.rsplit_once(is_space)
        {
            words.push(word);
            rest = before.trim_end_matches(is_space);
        }
        words.extend((!rest.is_empty()).then_some(rest));
    }
    words.reverse();
    words
}

pub(super) fn strip(value: &Value, method: &str, chars: Option<&str>) -> Value {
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
