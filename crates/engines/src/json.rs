//! Reads and edits the top level of a JSON object without rebuilding it, so that unknown fields,
//! key order and the spelling of numbers all survive.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use bytestring::ByteString;
use serde::Deserialize;
use warmlane_json::{MAX_DEPTH, Reader};

use crate::transport::Spliced;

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
        let fields = find_fields(whole, Reader::new(json))?;
        Ok(Self { text, fields })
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
        let text = self.text.as_ref();
        // Most keys differ in length, which takes no look at the text.
        let may_match =
            |field: &&Field| field.key.len() == key.len() + 2 || field.unescaped.is_some();
        let field = self.fields.iter().filter(may_match).rfind(|field| self.key(field) == key)?;
        Some(&text[field.value.clone()])
    }

    /// Whether `key` has a value other than `null`.
    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some_and(|json| json != "null")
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
        self.edited_but_for(edits, &(0..0)).0
    }

    /// The text with `edits` made, less the unedited value at `omitted`, and the place of that value.
    fn edited_but_for(&self, edits: &Edits, omitted: &Range<usize>) -> (String, usize) {
        let text = self.text.as_ref();
        let close = text.rfind('}').unwrap_or(text.len());
        let body_start = self.fields.first().map_or(close, |field| field.key.start);
        let mut out = String::with_capacity(text.len() - omitted.len() + 256);
        out.push_str(&text[..body_start]);
        let (mut end_of_last, mut place) = (body_start, 0);
        for field in &self.fields {
            let value = match edits.find(self.key(field)) {
                Some(edit) => edit.as_deref(),
                None => Some(&text[field.value.clone()]),
            };
            if let Some(value) = value {
                let from = if out.len() == body_start { field.key.start } else { end_of_last };
                out.push_str(&text[from..field.value.start]);
                if field.value == *omitted {
                    place = out.len();
                } else {
                    out.push_str(value);
                }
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
        (out, place)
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

impl Object<ByteString> {
    /// The text with `edits` made. Its longest value that stays, as a prompt does, is not copied.
    pub(crate) fn spliced(&self, edits: &Edits) -> Spliced {
        let kept = self.fields.iter().filter(|field| edits.find(self.key(field)).is_none());
        let longest = kept.map(|field| field.value.clone()).max_by_key(Range::len).unwrap_or(0..0);
        let (around, place) = self.edited_but_for(edits, &longest);
        let mut before = Bytes::from(around);
        let after = before.split_off(place);
        Spliced([before, self.text.as_bytes().slice(longest), after])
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

/// The fields of the object that `reader` is about to read, by their places in `whole`.
fn find_fields(whole: &str, mut reader: Reader<'_>) -> Result<Vec<Field>, JsonError> {
    let wrong = |error: warmlane_json::Error| {
        if error.is_too_deep() { JsonError::TooDeep } else { JsonError::Syntax(error.to_string()) }
    };
    let place = |part: &str| {
        let start = part.as_ptr().addr() - whole.as_ptr().addr();
        start..start + part.len()
    };
    let mut fields = Vec::with_capacity(8);
    reader.token().map_err(wrong)?;
    while let Some(key) = reader.next_key().map_err(wrong)? {
        if fields.len() == MAX_FIELDS {
            return Err(JsonError::Syntax(format!("more than {MAX_FIELDS} fields")));
        }
        let unescaped = match key.text() {
            Some(Cow::Owned(meaning)) => Some(meaning.into()),
            _ => None,
        };
        let value = reader.skip_value().map_err(wrong)?;
        fields.push(Field { key: place(key.raw()), unescaped, value: place(value) });
    }
    reader.end().map_err(wrong)?;
    Ok(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spliced_body_is_the_edited_text_and_shares_its_longest_kept_value() {
        let text = r#" { "a": "longest", "b" : [1, 2],"c":3, "b": 4 } "#;
        let object = Object::parse(ByteString::from(text)).unwrap();
        let none = Edits::default;
        for (edits, shared) in [
            (none().set("z", "0"), r#""longest""#),
            (none().remove("b").set("c", "null"), r#""longest""#),
            (none().remove("a"), "[1, 2]"),
            (none().set("a", "1").remove("b"), "3"),
            (none().set("a", "1").remove("b").remove("c"), ""),
        ] {
            let spliced = object.spliced(&edits);
            assert_eq!(spliced.0[1], shared);
            assert_eq!(spliced.joined(), object.edited(&edits));
        }
    }
}
