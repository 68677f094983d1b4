//! Values spelled as Python's `str()` and `json.dumps()` spell them.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use super::filters::is_generator;

/// Deeper than any request can be.
const MAX_DEPTH: usize = 160;

/// Python's `str.isspace`, which also counts the four ASCII separators.
pub(crate) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// Python's `str.splitlines`.
pub(super) fn lines(mut text: &str) -> impl Iterator<Item = &str> {
    let is_break =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let (line, rest) = text.split_at(text.find(is_break).unwrap_or(text.len()));
        text = rest.strip_prefix("\r\n").or(rest.strip_prefix(is_break)).unwrap_or(rest);
        Some(line)
    })
}

/// The arguments of `json.dumps`.
pub(super) struct JsonStyle {
    pub(super) ascii: bool,
    pub(super) indent: Option<String>,
    pub(super) between_items: String,
    pub(super) after_key: String,
    pub(super) sorted: bool,
}

/// `json.dumps(value)`.
pub(super) fn dumps(state: &State, value: &Value, style: &JsonStyle) -> Result<String, Error> {
    Speller { budget: Budget::Fuel(state), json: Some(style), out: String::new() }.finish(value)
}

/// `str(value)`.
pub(super) fn str(state: &State, value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => Speller { budget: Budget::Fuel(state), json: None, out: String::new() }.finish(value),
    }
}

/// Compact JSON, with keys in order and Python's `NaN`, unless it is longer than about `max_bytes`.
pub(crate) fn to_json(value: &Value, max_bytes: usize) -> Option<String> {
    let style = JsonStyle {
        ascii: false,
        indent: None,
        between_items: ",".into(),
        after_key: ":".into(),
        sorted: false,
    };
    Speller { budget: Budget::Bytes(max_bytes), json: Some(&style), out: String::new() }
        .finish(value)
        .ok()
}

/// `str(value)` for a value from a request.
pub(crate) fn to_python(value: &Value) -> String {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => value.to_string(),
        _ => Speller { budget: Budget::Bytes(usize::MAX), json: None, out: String::new() }
            .finish(value)
            .unwrap_or_default(),
    }
}

/// What bounds the work: the fuel of the render that it is part of, or else a length.
enum Budget<'a, 'template, 'env> {
    Fuel(&'a State<'template, 'env>),
    Bytes(usize),
}

struct Speller<'a, 'template, 'env> {
    budget: Budget<'a, 'template, 'env>,
    /// Without a style it writes Python's `repr`.
    json: Option<&'a JsonStyle>,
    out: String,
}

impl Speller<'_, '_, '_> {
    fn finish(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        Ok(self.out)
    }

    fn charge(&self, fuel: u64) -> Result<(), Error> {
        match self.budget {
            Budget::Fuel(state) => state.consume_fuel(fuel),
            Budget::Bytes(most) if self.out.len() > most => Err(ErrorKind::WriteFailure.into()),
            Budget::Bytes(_) => Ok(()),
        }
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deeply"));
        }
        let text = value.as_str();
        self.charge(1 + text.map_or(0, str::len) as u64 / 16)?;
        match (value.kind(), self.json) {
            (ValueKind::String, Some(style)) => {
                json_string(text.unwrap_or_default(), style.ascii, &mut self.out);
            }
            (ValueKind::String, None) => repr_string(text.unwrap_or_default(), &mut self.out),
            (ValueKind::None, Some(_)) => self.out += "null",
            (ValueKind::Bool, Some(_)) => {
                self.out += if value.is_true() { "true" } else { "false" }
            }
            (ValueKind::Number, _) if !value.is_integer() => {
                float(f64::try_from(value.clone())?, self.json.is_some(), &mut self.out);
            }
            (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) if !is_generator(value) => {
                self.container(value, depth)?;
            }
            (ValueKind::Undefined, None) => self.out += "Undefined",
            (ValueKind::Number, _) | (_, None) => write!(self.out, "{value}")?,
            (_, Some(_)) => return Err(Error::new(ErrorKind::InvalidOperation, "it is not JSON")),
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let is_tuple = value.is_tuple() && self.json.is_none();
        let (open, close) = match (is_map, is_tuple) {
            (true, _) => ("{", "}"),
            (_, true) if value.len() == Some(1) => ("(", ",)"),
            (_, true) => ("(", ")"),
            _ => ("[", "]"),
        };
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.json.is_some_and(|style| style.sorted) {
            let mut keys: Vec<_> = items.collect();
            keys.sort_by(|a, b| a.as_str().cmp(&b.as_str()));
            items = Box::new(keys.into_iter());
        }

        self.out += open;
        let mut empty = true;
        for item in items {
            if !std::mem::take(&mut empty) {
                self.pad(self.json.map_or(", ", |style| &style.between_items), 1)?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.key(&item, depth)?;
                self.value(&value.get_item(&item)?, depth + 1)?;
            } else {
                self.value(&item, depth + 1)?;
            }
        }
        if !empty {
            self.new_line(depth)?;
        }
        self.out += close;
        Ok(())
    }

    fn key(&mut self, key: &Value, depth: usize) -> Result<(), Error> {
        let quote = if self.json.is_some() && key.as_str().is_none() { "\"" } else { "" };
        self.out += quote;
        self.value(key, depth + 1)?;
        self.out += quote;
        self.pad(self.json.map_or(": ", |style| &style.after_key), 1)
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.json.and_then(|style| style.indent.as_ref()) else { return Ok(()) };
        self.out.push('\n');
        self.pad(indent, depth)
    }

    /// The template chooses the padding, so it pays before any is written.
    fn pad(&mut self, text: &str, times: usize) -> Result<(), Error> {
        self.charge((text.len() * times) as u64 / 16)?;
        self.out.extend(std::iter::repeat_n(text, times));
        Ok(())
    }
}

fn float(number: f64, json: bool, out: &mut String) {
    let scientific = format!("{number:e}");
    let parts = scientific.split_once('e');
    match parts.and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((_, -4..=15)) => {
            *out += &number.to_string();
            *out += if number.fract() == 0.0 { ".0" } else { "" };
        }
        Some((digits, exponent)) => *out += &format!("{digits}e{exponent:+03}"),
        None if json => *out += &scientific.replace("inf", "Infinity"),
        None => *out += &scientific.to_lowercase(),
    }
}

fn json_string(text: &str, ascii: bool, out: &mut String) {
    out.push('"');
    let mut rest = text;
    let needs_escape = |byte| matches!(byte, ..b' ' | b'"' | b'\\') || (ascii && byte > b'~');
    while let Some(place) = rest.bytes().position(needs_escape) {
        *out += &rest[..place];
        let mut chars = rest[place..].chars();
        match chars.next().unwrap_or_default() {
            c @ ('"' | '\\' | '\n' | '\r' | '\t') => out.extend(c.escape_default()),
            '\x08' => *out += "\\b",
            '\x0c' => *out += "\\f",
            c => c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| {
                *out += &format!("\\u{unit:04x}");
            }),
        }
        rest = chars.as_str();
    }
    out.extend([rest, "\""]);
}

fn repr_string(text: &str, out: &mut String) {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for c in text.chars() {
        match c {
            '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            _ if is_printable(c) => out.push(c),
            ..='\u{ff}' => *out += &format!("\\x{:02x}", c as u32),
            ..='\u{ffff}' => *out += &format!("\\u{:04x}", c as u32),
            _ => *out += &format!("\\U{:08x}", c as u32),
        }
    }
    out.push(quote);
}

/// Rust's debug output spares the same categories of Unicode as Python's, but for a combining mark
/// that opens a string.
fn is_printable(c: char) -> bool {
    if c.is_ascii() {
        !c.is_ascii_control()
    } else {
        String::from_iter([' ', c]).escape_debug().nth(1) == Some(c)
    }
}
