//! From a line to the rows in it.

use std::borrow::Cow;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::Reading;

/// Further fields of a row are ignored.
const MAX_FIELDS: usize = 96;
/// Longer text is cut when it is kept. The router's request ids are at most 256 bytes.
const MAX_TEXT_BYTES: usize = 512;
/// How many braces of a line may fail to begin an object, so that no line takes quadratic time.
const MAX_FALSE_STARTS: usize = 16;
const YEAR_10000: u64 = 253_402_300_800;
/// Where Docker's `json-file` and `journalctl -o json` put the line that they wrap.
const WRAPPERS: [&str; 2] = ["log", "MESSAGE"];

/// The end of a request: its `finished` row.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finish {
    /// The request.
    pub request_id: String,
    /// When the request ended.
    pub at: Option<SystemTime>,
    /// The name of the request's [`Outcome`](crate::Outcome).
    pub outcome: String,
    /// The worker that held the request last.
    pub worker: Option<String>,
    /// The time to the first token, if the reply was streamed.
    pub ttft_ms: Option<f64>,
    /// The request's whole time.
    pub duration_ms: Option<f64>,
    /// The cached prompt tokens that the engine reported.
    pub delivered_tokens: Option<u64>,
}

/// A warning or an error about a request, such as a failed attempt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Incident {
    /// When the incident happened.
    pub at: Option<SystemTime>,
    /// What happened.
    pub message: String,
    /// The worker concerned.
    pub worker: Option<String>,
    /// The cause.
    pub why: Option<String>,
}

impl Incident {
    /// Whether a worker failed before it had begun to answer.
    pub fn is_failed_attempt(&self) -> bool {
        self.message == "attempt failed"
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Candidate,
    Selected,
    Finished,
    Incident,
}

/// One JSON object, borrowed from its line.
pub(super) struct Row<'a> {
    fields: Vec<(Cow<'a, str>, Value<'a>)>,
}

/// Gives `visit` each row of `line` that is about a request, whatever stands before or after it.
pub(super) fn for_each_row(
    line: Option<&[u8]>,
    reading: &mut Reading,
    visit: &mut dyn FnMut(Kind, &Row<'_>),
) {
    let line = line.unwrap_or_default();
    let text = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::Borrowed);
    let mut readable = false;
    let mut take = |row: Row<'_>| {
        readable = true;
        match row.kind() {
            Some(kind) => visit(kind, &row),
            None => {
                let dropped = row.count("dropped_rows").unwrap_or(0);
                reading.dropped_rows = reading.dropped_rows.saturating_add(dropped);
            }
        }
    };
    for row in objects(&text) {
        let wrapped = || WRAPPERS.iter().find_map(|name| row.text(name));
        match row.text("request_id").is_none().then(wrapped).flatten() {
            Some(inner) => objects(inner).for_each(&mut take),
            None => take(row),
        }
    }
    reading.unreadable += u64::from(!readable);
}

fn objects(mut rest: &str) -> impl Iterator<Item = Row<'_>> {
    std::iter::from_fn(move || {
        for _ in 0..MAX_FALSE_STARTS {
            rest = &rest[rest.find('{')?..];
            let mut stream = serde_json::Deserializer::from_str(rest).into_iter();
            if let Some(Ok(Value::Object(row))) = stream.next() {
                rest = &rest[stream.byte_offset()..];
                return Some(row);
            }
            rest = &rest[1..];
        }
        None
    })
}

impl Row<'_> {
    fn kind(&self) -> Option<Kind> {
        self.text("request_id")?;
        let in_pool = || self.text("worker_type").and(self.text("worker")).is_some();
        match self.text("message")? {
            "candidate" if in_pool() => Some(Kind::Candidate),
            "selected" if in_pool() => Some(Kind::Selected),
            "finished" if self.text("outcome").is_some() => Some(Kind::Finished),
            "turned away" => Some(Kind::Incident),
            _ => matches!(self.text("level")?, "WARN" | "ERROR").then_some(Kind::Incident),
        }
    }

    fn get(&self, name: &str) -> Option<&Value<'_>> {
        self.fields.iter().find_map(|(key, value)| (key == name).then_some(value))
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        if let Value::Text(text) = self.get(name)? { Some(text) } else { None }
    }

    /// A text field, cut to a length that is safe to keep.
    pub(super) fn string(&self, name: &str) -> Option<String> {
        self.text(name).map(|text| clipped(text).to_owned())
    }

    pub(super) fn number(&self, name: &str) -> Option<f64> {
        self.get(name)?.as_number().filter(|number| !number.is_nan())
    }

    pub(super) fn count(&self, name: &str) -> Option<u64> {
        match self.get(name)? {
            Value::Count(count) => Some(*count),
            other => other.as_number().filter(|number| *number >= 0.0).map(|number| number as u64),
        }
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        matches!(self.get(name), Some(Value::Flag(true))) || self.text(name) == Some("true")
    }

    pub(super) fn time(&self) -> Option<SystemTime> {
        parse_time(self.text("timestamp")?)
    }

    /// The terms of a `candidate` row.
    pub(super) fn terms(&self) -> impl Iterator<Item = (&str, f64)> {
        let fields = self.fields.iter().filter(|(name, _)| !is_fixed_field(name));
        fields.filter_map(|(name, value)| Some((clipped(name), value.as_number()?)))
    }

    pub(super) fn finish(&self) -> Finish {
        Finish {
            request_id: self.string("request_id").unwrap_or_default(),
            at: self.time(),
            outcome: self.string("outcome").unwrap_or_default(),
            worker: self.string("worker"),
            ttft_ms: self.number("ttft_ms"),
            duration_ms: self.number("duration_ms"),
            delivered_tokens: self.count("delivered_tokens"),
        }
    }

    pub(super) fn incident(&self) -> Incident {
        Incident {
            at: self.time(),
            message: self.string("message").unwrap_or_default(),
            worker: self.string("worker"),
            why: self.string("why"),
        }
    }
}

fn is_fixed_field(name: &str) -> bool {
    matches!(name, "timestamp" | "level" | "target" | "message" | "span" | "trace_id")
        || matches!(name, "request_id" | "worker_type" | "decision_id")
        || matches!(name, "worker" | "dp_rank" | "logit")
}

/// RFC 3339. The router writes UTC, but a log store may export another zone.
fn parse_time(text: &str) -> Option<SystemTime> {
    const DATE_BYTES: usize = "2026-01-01".len();
    let sign = text.rfind(['+', '-']).filter(|&at| at > DATE_BYTES);
    let (local, zone) = text.split_at(sign.unwrap_or(text.len()));
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    if zone.is_empty() {
        return Some(local);
    }
    let hhmm = u64::from(format!("{:0<4}", zone[1..].replace(':', "")).parse::<u16>().ok()?);
    let offset = Duration::from_secs(hhmm / 100 * 3600 + hhmm % 100 * 60);
    let utc =
        if zone.starts_with('+') { local.checked_sub(offset) } else { local.checked_add(offset) };
    // Only these can be written as RFC 3339 again.
    utc.filter(|utc| utc.duration_since(UNIX_EPOCH).is_ok_and(|age| age.as_secs() < YEAR_10000))
}

fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

enum Value<'a> {
    Text(Cow<'a, str>),
    Count(u64),
    Number(f64),
    Flag(bool),
    Object(Row<'a>),
    List,
}

impl Value<'_> {
    fn as_number(&self) -> Option<f64> {
        match *self {
            Self::Count(count) => Some(count as f64),
            Self::Number(number) => Some(number),
            // Some log stores export every field as text.
            Self::Text(ref text) => text.parse().ok(),
            _ => None,
        }
    }
}

impl<'de> Deserialize<'de> for Value<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Value<'de>, E> {
        Ok(Value::Text(Cow::Borrowed(text)))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value<'de>, E> {
        Ok(Value::Text(Cow::Owned(text.to_owned())))
    }

    fn visit_u64<E: de::Error>(self, count: u64) -> Result<Value<'de>, E> {
        Ok(Value::Count(count))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Value<'de>, E> {
        Ok(Value::Number(number as f64))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value<'de>, E> {
        Ok(Value::Number(number))
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<Value<'de>, E> {
        Ok(Value::Flag(flag))
    }

    /// JSON has no other way to write a cost that is not finite.
    fn visit_unit<E: de::Error>(self) -> Result<Value<'de>, E> {
        Ok(Value::Number(f64::NAN))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Value<'de>, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value<'de>, A::Error> {
        let mut fields = Vec::with_capacity(24);
        while let Some(entry) = map.next_entry()? {
            match entry {
                // `tracing-subscriber`'s own JSON format, which a program that embeds the host has.
                (Value::Text(name), Value::Object(inner)) if name == "fields" => {
                    fields.extend(inner.fields);
                }
                (_, Value::Object(_) | Value::List) => {}
                (Value::Text(name), value) => fields.push((name, value)),
                _ => {}
            }
            fields.truncate(MAX_FIELDS);
        }
        Ok(Value::Object(Row { fields }))
    }
}
