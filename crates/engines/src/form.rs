//! A `multipart/form-data` body, as the audio routes take it, split into parts and no further.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use memchr::memmem;

use crate::json::JsonError;

const MAX_PARTS: usize = 1024;
const MAX_PART_HEAD_BYTES: usize = 8 << 10;

pub(crate) struct Form {
    boundary: String,
    parts: Vec<Part>,
}

struct Part {
    name: String,
    /// The part's headers, with the blank line after them.
    head: Bytes,
    content: Bytes,
}

impl Form {
    /// The boundary that `headers` declare, if they declare a form.
    pub(crate) fn boundary(headers: &HeaderMap) -> Option<String> {
        let (kind, parameters) = headers.get(CONTENT_TYPE)?.to_str().ok()?.split_once(';')?;
        let is_form = kind.trim().eq_ignore_ascii_case("multipart/form-data");
        is_form.then(|| parameter(parameters, "boundary"))?.map(str::to_owned)
    }

    /// Splits `body`. Whatever an engine's parser might read in another way is refused, so that no
    /// field can pass under a name that the router has not seen.
    pub(crate) fn parse(boundary: String, body: Bytes) -> Result<Self, JsonError> {
        let delimiter = format!("--{boundary}");
        let marks: Vec<usize> = memmem::find_iter(&body, &delimiter).take(MAX_PARTS + 1).collect();
        let after = |mark: usize| mark + delimiter.len();
        if !marks.last().is_some_and(|&last| body[after(last)..].starts_with(b"--")) {
            return Err(JsonError::Form("it has no closing boundary, or too many parts"));
        }
        let part = |pair: &[usize]| {
            let bytes =
                body[after(pair[0])..pair[1]].strip_prefix(b"\r\n")?.strip_suffix(b"\r\n")?;
            Part::parse(body.slice_ref(bytes))
        };
        let parts: Option<Vec<Part>> = marks.windows(2).map(part).collect();
        Ok(Self { parts: parts.ok_or(JsonError::Form("a part has no plain name"))?, boundary })
    }

    pub(crate) fn model(&self) -> Option<&str> {
        let part = self.parts.iter().rfind(|part| part.name == "model")?;
        str::from_utf8(&part.content).ok()
    }

    /// The content type that names the boundary which the router went by, and no other.
    pub(crate) fn content_type(&self) -> Option<HeaderValue> {
        format!("multipart/form-data; boundary=\"{}\"", self.boundary).try_into().ok()
    }

    /// The form with the parts that `keep` takes by name and content, and any other `model`.
    pub(crate) fn edited(&self, model: Option<&str>, keep: impl Fn(&str, &[u8]) -> bool) -> Bytes {
        let delimiter = format!("--{}", self.boundary);
        let mut pieces: Vec<&[u8]> = Vec::new();
        for part in self.parts.iter().filter(|part| keep(&part.name, &part.content)) {
            let content = match model {
                Some(model) if part.name == "model" => model.as_bytes(),
                _ => &part.content,
            };
            pieces.extend([delimiter.as_bytes(), b"\r\n", &part.head, content, b"\r\n"]);
        }
        pieces.extend([delimiter.as_bytes(), b"--\r\n"]);
        pieces.concat().into()
    }
}

impl Part {
    fn parse(mut bytes: Bytes) -> Option<Self> {
        let end = memmem::find(&bytes[..bytes.len().min(MAX_PART_HEAD_BYTES)], b"\r\n\r\n")?;
        let head = bytes.split_to(end + 4);
        let text = String::from_utf8_lossy(&head);
        let mut dispositions = text.lines().filter_map(|line| {
            let (header, value) = line.split_once(':')?;
            header.trim().eq_ignore_ascii_case("content-disposition").then_some(value)
        });
        let name = parameter(dispositions.next()?, "name")?;
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.[]".contains(&byte));
        let name = (is_plain && dispositions.next().is_none()).then(|| name.to_owned())?;
        Some(Self { name, head, content: bytes })
    }
}

/// The value of `key` among a header's `;`-separated parameters, if it is given once and plainly.
fn parameter<'a>(parameters: &'a str, key: &str) -> Option<&'a str> {
    let pairs = parameters.split(';').filter_map(|pair| pair.split_once('='));
    // A star begins the other spellings of a key: encoded, or in several pieces.
    let stem = |name: &'a str| name.trim().split('*').next().unwrap_or_default();
    let mut given = pairs.filter(|&(name, _)| stem(name).eq_ignore_ascii_case(key));
    let (name, value) = given.next()?;
    let value = value.trim().trim_matches('"');
    let is_plain = !name.contains('*') && !value.is_empty() && !value.contains(['"', '\\']);
    (is_plain && given.next().is_none()).then_some(value)
}
