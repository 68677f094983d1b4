//! Reads and edits the top level of a JSON object without rebuilding it, so that unknown fields,
//! key order and the spelling of numbers all survive.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, MapAccess, Visitor};
use serde_json::value::RawValue;

const MAX_DEPTH: usize = 128;
const MAX_FIELDS: usize = 1024;

/// Why a body is not one that the router accepts.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JsonError {
    /// The body is not UTF-8.
    #[error("it is not UTF-8")]
    Encoding,
    /// The body is some other JSON value, or empty.
    #[error("it is not a JSON object")]
    NotAnObject,
    /// The body nests too deeply.
    #[error("it is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    /// The body is malformed, or has over 1,024 top-level fields.
    #[error("it is not valid JSON: {0}")]
    Syntax(String),
    /// The body is declared as a multipart form, and is not a plain one.
    #[error("it is not a valid multipart form: {0}")]
    Form(&'static str),
}

/// A valid JSON object's text, and where each of its fields lies.
#[doc(alias = "RawObject")]
#[derive(Clone, Debug)]
pub struct Object<T> {
    text: T,
    fields: Vec<Field>,
}

#[derive(Clone, Debug)]
struct Field {
    /// Where the key lies, with its quotes.
    key: Range<usize>,
    /// The key's meaning, if it is written with escapes.
    unescaped: Option<Box<str>>,
    value: Range<usize>,
}

impl<T: AsRef<str>> Object<T> {
    /// Checks all of `text` and notes its top-level fields. `NaN`, `Infinity` and `-Infinity` pass as
    /// numbers, since Python writes them and the engines read them.
    ///
    /// # Errors
    /// If `text` is not one JSON object, nests over 128 deep, or has over 1,024 top-level fields.
    pub fn parse(text: T) -> Result<Self, JsonError> {
        let whole = text.as_ref();
        // Python's parser skips a byte-order mark, so engines accept one.
        let json = whole.strip_prefix('\u{feff}').unwrap_or(whole);
        if !json.trim_ascii_start().starts_with('{') {
            return Err(JsonError::NotAnObject);
        }
        if nests_too_deeply(json.as_bytes()) {
            return Err(JsonError::TooDeep);
        }
        let found = find_fields(whole).or_else(|error| match with_finite_numbers(whole) {
            Some(standard) => find_fields(&standard),
            None => Err(error),
        });
        match found {
            Ok(fields) => Ok(Self { text, fields }),
            Err(error) => Err(JsonError::Syntax(error.to_string())),
        }
    }

    /// The text that was parsed.
    pub fn text(&self) -> &T {
        &self.text
    }

    /// Each key with its value's JSON text, in order.
    pub fn fields(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.fields.iter().map(|field| (self.key(field), &self.text.as_ref()[field.value.clone()]))
    }

    /// The JSON text of `key`'s value. Of several, the last counts, as it does for the engines.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.fields().rfind(|(name, _)| *name == key).map(|(_, value)| value)
    }

    /// `key`'s value, if it is there and is a `V`.
    pub fn read<'a, V: Deserialize<'a>>(&'a self, key: &str) -> Option<V> {
        serde_json::from_str(self.get(key)?).ok()
    }

    /// `key`'s value, if it is an object.
    pub fn object(&self, key: &str) -> Option<Object<&str>> {
        Object::parse(self.get(key)?).ok()
    }

    /// The text with `edits` made. A set field keeps its place, or else goes last.
    pub fn edited(&self, edits: &Edits) -> String {
        let text = self.text.as_ref();
        let close = text.rfind('}').unwrap_or(text.len());
        let body_start = self.fields.first().map_or(close, |field| field.key.start);
        let mut out = String::with_capacity(text.len() + 256);
        out.push_str(&text[..body_start]);
        let mut end_of_last = body_start;
        for field in &self.fields {
            let value = match edits.find(self.key(field)) {
                Some(edit) => edit.as_deref(),
                None => Some(&text[field.value.clone()]),
            };
            if let Some(value) = value {
                let from = if out.len() == body_start { field.key.start } else { end_of_last };
                out.push_str(&text[from..field.value.start]);
                out.push_str(value);
            }
            end_of_last = field.value.end;
        }
        for (key, value) in edits.0.iter().filter(|(key, _)| self.get(key).is_none()) {
            if let Some(value) = value {
                let comma = if out.len() == body_start { "" } else { "," };
                out.extend([comma, "\"", key, "\":", value]);
            }
        }
        out.push_str(&text[end_of_last..]);
        out
    }

    /// Whether `edits` would change anything.
    pub(crate) fn is_changed_by(&self, edits: &Edits) -> bool {
        edits.0.iter().any(|(key, value)| value.is_some() || self.get(key).is_some())
    }

    fn key<'a>(&'a self, field: &'a Field) -> &'a str {
        let plain = || &self.text.as_ref()[field.key.start + 1..field.key.end - 1];
        field.unescaped.as_deref().unwrap_or_else(plain)
    }
}

/// Changes to an [`Object`]'s fields. A later change to a key replaces an earlier one.
#[derive(Clone, Debug, Default)]
pub struct Edits(Vec<(&'static str, Option<Cow<'static, str>>)>);

impl Edits {
    /// Gives `key`, which must need no escaping, the value whose JSON text is `json`.
    #[must_use]
    pub fn set(self, key: &'static str, json: impl Into<Cow<'static, str>>) -> Self {
        self.with(key, Some(json.into()))
    }

    /// Removes every field called `key`.
    #[must_use]
    pub fn remove(self, key: &'static str) -> Self {
        self.with(key, None)
    }

    fn with(mut self, key: &'static str, value: Option<Cow<'static, str>>) -> Self {
        self.0.retain(|(held, _)| *held != key);
        self.0.push((key, value));
        self
    }

    fn find(&self, key: &str) -> Option<&Option<Cow<'static, str>>> {
        self.0.iter().find(|(held, _)| *held == key).map(|(_, value)| value)
    }
}

fn find_fields(whole: &str) -> serde_json::Result<Vec<Field>> {
    let json = whole.strip_prefix('\u{feff}').unwrap_or(whole);
    let mut reader = serde_json::Deserializer::from_str(json);
    let fields = reader.deserialize_map(FieldFinder(whole))?;
    reader.end().map(|()| fields)
}

/// `json` with Python's words for numbers replaced by digits, if it has any. Every byte keeps its
/// place, so the fields of the copy lie where the original's do.
fn with_finite_numbers(json: &str) -> Option<String> {
    let (bytes, mut at, mut standard) = (json.as_bytes(), 0, None);
    while let Some(found) = bytes.get(at..).and_then(|rest| memchr::memchr3(b'"', b'N', b'I', rest))
    {
        at += found;
        if bytes[at] == b'"' {
            at = end_of_string(bytes, at + 1);
            continue;
        }
        let words = [("NaN", "1e0"), ("Infinity", "1e000000")];
        let (word, digits) = words.into_iter().find(|(word, _)| json[at..].starts_with(word))?;
        standard.get_or_insert_with(|| bytes.to_vec())[at..][..word.len()]
            .copy_from_slice(digits.as_bytes());
        at += word.len();
    }
    String::from_utf8(standard?).ok()
}

/// Finds the fields of the text that it holds.
struct FieldFinder<'a>(&'a str);

impl<'de> Visitor<'de> for FieldFinder<'de> {
    type Value = Vec<Field>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Vec<Field>, M::Error> {
        let span = |part: &str| {
            let start = part.as_ptr().addr() - self.0.as_ptr().addr();
            start..start + part.len()
        };
        let mut fields = Vec::with_capacity(8);
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            if fields.len() == MAX_FIELDS {
                return Err(M::Error::custom(format_args!("more than {MAX_FIELDS} fields")));
            }
            let key = key.get();
            let unescaped = key.contains('\\').then(|| serde_json::from_str(key).ok()).flatten();
            fields.push(Field { key: span(key), unescaped, value: span(value.get()) });
        }
        Ok(fields)
    }
}

fn nests_too_deeply(json: &[u8]) -> bool {
    let (mut at, mut depth) = (0, 0_usize);
    while let Some(byte) = json.get(at) {
        at += 1;
        match byte {
            b'{' | b'[' if depth == MAX_DEPTH => return true,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            b'"' => at = end_of_string(json, at),
            _ => {}
        }
    }
    false
}

/// The position after the quote that closes the string in which `at` lies.
fn end_of_string(json: &[u8], mut at: usize) -> usize {
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if json[at + found] == b'"' {
            return at + found + 1;
        }
        at += found + 2;
    }
    json.len()
}
