//! Formats each row on one line.
//!
//! Values are written as JSON in both formats, so no text from a client or an engine can break a
//! line or steer a terminal.

use std::io::Write;
use std::time::SystemTime;

use serde::Serialize;
use tracing::{Level, Metadata};

use super::rows::{Item, Notes, Value};
use crate::config::LogFormat;

/// Rows as they will be written. Writes to memory cannot fail, so their results are ignored here.
pub(super) struct Lines {
    format: LogFormat,
    colour: bool,
    pub(super) bytes: Vec<u8>,
    /// The names that the present row has had.
    names: Vec<&'static str>,
}

impl Lines {
    pub(super) fn new(format: LogFormat, colour: bool) -> Self {
        Self { format, colour, bytes: Vec::new(), names: Vec::new() }
    }

    pub(super) fn add(&mut self, notes: &Notes) {
        let (is_json, mut texts) = (self.format == LogFormat::Json, notes.texts.as_str());
        for row in notes.items.chunk_by(|_, next| !matches!(next, Item::Row(..))) {
            for &item in row {
                match item {
                    Item::Row(time, about) => self.begin(time, about),
                    Item::Span(name) if is_json => self.field("span", name),
                    Item::Span(_) => {}
                    Item::Field(name, Value::Bool(flag)) => self.field(name, &flag),
                    Item::Field(name, Value::Unsigned(number)) => self.field(name, &number),
                    Item::Field(name, Value::Signed(number)) => self.field(name, &number),
                    Item::Field(name, Value::Float(number)) => self.field(name, &number),
                    Item::Field(name, Value::Text(bytes)) => {
                        let text;
                        (text, texts) = texts.split_at(bytes);
                        if name == "message" && !is_json {
                            self.sentence(text);
                        } else {
                            self.field(name, text);
                        }
                    }
                }
            }
            self.bytes.extend_from_slice(if is_json { b"}\n" } else { b"\n" });
        }
    }

    fn begin(&mut self, time: SystemTime, about: &Metadata<'_>) {
        let (time, level) = (humantime::format_rfc3339_micros(time), *about.level());
        self.names.clear();
        if self.format == LogFormat::Json {
            _ = write!(self.bytes, "{{\"timestamp\":\"{time}\"");
            self.field("level", level.as_str());
            self.field("target", about.target());
            return;
        }
        let (on, off) = match level {
            Level::ERROR if self.colour => ("\x1b[31m", "\x1b[0m"),
            Level::WARN if self.colour => ("\x1b[33m", "\x1b[0m"),
            _ => ("", ""),
        };
        _ = write!(self.bytes, "{time} {on}{:>5}{off}", level.as_str());
    }

    /// Names come from the program's own source, and so need no escaping.
    fn field(&mut self, name: &'static str, value: &(impl Serialize + ?Sized)) {
        if self.names.contains(&name) {
            return;
        }
        self.names.push(name);
        let (before, after) = match self.format {
            LogFormat::Json => (",\"", "\":"),
            LogFormat::Text => (" ", "="),
        };
        for part in [before, name, after] {
            self.bytes.extend_from_slice(part.as_bytes());
        }
        _ = serde_json::to_writer(&mut self.bytes, value);
    }

    /// A text row's message, which is the first field, stands without its name or quotes.
    fn sentence(&mut self, sentence: &str) {
        // What a message quotes from outside must not read as a field, such as a request's id.
        let escaped = sentence.contains("=\"").then(|| sentence.replace("=\"", "=\\\""));
        let sentence = escaped.as_deref().unwrap_or(sentence);
        self.bytes.push(b' ');
        for part in sentence.split_inclusive(char::is_control) {
            let plain = part.trim_end_matches(char::is_control);
            _ = write!(self.bytes, "{plain}{}", part[plain.len()..].escape_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_stays_on_its_line() {
        let mut row = Lines::new(LogFormat::Text, false);
        row.sentence("say \"é\"\n\x1b[2J");
        row.field("worker", "a\nb");
        assert_eq!(str::from_utf8(&row.bytes), Ok(r#" say "é"\n\u{1b}[2J worker="a\nb""#));
    }

    #[test]
    fn a_message_cannot_end_in_a_field() {
        let mut row = Lines::new(LogFormat::Text, false);
        row.sentence(r#"set role=decode request_id="r""#);
        assert_eq!(str::from_utf8(&row.bytes), Ok(r#" set role=decode request_id=\"r""#));
    }
}
