//! Reads traces in the JSON Lines format that Mooncake published.

use std::io::{self, BufRead, Read};

use serde_json::{Map, Value};
use warmlane_core::BlockSize;

use super::{Span, Start, Trace, TraceRequest, mix};
use crate::profile::seconds;

const MAX_LINE_BYTES: u64 = 16 << 20;
const MAX_REQUESTS: usize = 5_000_000;
const MAX_IDS: usize = 100_000_000;
const MAX_TOKENS: u32 = 10_000_000;
/// Far enough for milliseconds since 1970, and too near for microseconds.
const MAX_TIMESTAMP: f64 = 1e13;

/// Why a trace cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TraceError {
    /// The reader failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A line is not a request.
    #[error("line {line}: {problem}")]
    Line {
        /// Its number, from 1.
        line: usize,
        /// What is wrong with it.
        problem: String,
    },
    /// There is no request.
    #[error("the trace has no requests")]
    Empty,
}

impl Trace {
    /// The tokens that one of `hash_ids` stands for in Mooncake's own traces.
    pub const MOONCAKE_BLOCK_SIZE: BlockSize = BlockSize::new(512).unwrap();

    /// Reads lines such as
    /// `{"timestamp": 0, "input_length": 600, "output_length": 9, "hash_ids": [0, 7]}`.
    ///
    /// Times are in milliseconds, in any order. Each id stands for `block_size` tokens of the
    /// prompt. Blank lines and other keys are passed over. A trace holds at most 5 million requests
    /// and 100 million ids.
    ///
    /// # Errors
    /// If reading fails, a line is not such a request, or the trace is empty or too large.
    pub fn read(mut reader: impl BufRead, block_size: BlockSize) -> Result<Self, TraceError> {
        let (mut requests, mut ids, mut bytes) = (Vec::new(), 0, Vec::new());
        for line in 1.. {
            bytes.clear();
            if reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? == 0 {
                break;
            }
            let at_line = |problem| TraceError::Line { line, problem };
            let Some(fields) = fields(&bytes).map_err(at_line)? else { continue };
            let (time, request) = request(&fields, block_size.get(), line).map_err(at_line)?;
            ids += request.spans.len();
            if requests.len() == MAX_REQUESTS || ids > MAX_IDS {
                let limits =
                    format!("a trace holds at most {MAX_REQUESTS} requests and {MAX_IDS} ids");
                return Err(at_line(limits));
            }
            requests.push((time, request));
        }
        requests.sort_by(|(one, _), (other, _)| one.total_cmp(other));
        let first = requests.first().ok_or(TraceError::Empty)?.0;
        let from_start = |(time, request): (f64, TraceRequest)| TraceRequest {
            start: Start::At(seconds((time - first) / 1e3)),
            ..request
        };
        Ok(Self { requests: requests.into_iter().map(from_start).collect() })
    }
}

/// The object on a line, or `None` if the line is blank.
fn fields(line: &[u8]) -> Result<Option<Map<String, Value>>, String> {
    const ONE_A_LINE: &str = "a trace has one JSON object on each line (`jq -c` writes that)";
    // Files that were joined with `cat` have a byte-order mark at each seam.
    let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    let problem = match text {
        _ if line.len() as u64 == MAX_LINE_BYTES => format!("it is over 16 MiB long; {ONE_A_LINE}"),
        [] => return Ok(None),
        [0x1f, 0x8b, ..] => "the file is compressed; unpack it with gunzip".to_owned(),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..] => {
            "the file is UTF-16; save it as UTF-8".to_owned()
        }
        [b'[', ..] => format!("it begins an array; {ONE_A_LINE}"),
        // Only keys that are passed over can hold text in another encoding.
        _ => match serde_json::from_str(&String::from_utf8_lossy(text)) {
            Ok(fields) => return Ok(Some(fields)),
            Err(_) if text.contains(&b'\r') => "lines end in a lone CR; use LF or CRLF".to_owned(),
            Err(error) => {
                let rest = text.get(error.column().saturating_sub(1)..).unwrap_or_default();
                let excerpt = String::from_utf8_lossy(&rest[..rest.len().min(20)]);
                let error = error.to_string().replace(" at line 1 column ", " at column ");
                format!("{error}, near {excerpt:?}; {ONE_A_LINE}")
            }
        },
    };
    Err(problem)
}

fn request(
    fields: &Map<String, Value>,
    block_size: u32,
    line: usize,
) -> Result<(f64, TraceRequest), String> {
    let field = |name: &str| fields.get(name).ok_or_else(|| format!("{name:?} is missing"));
    let wrong = |name: &str, wanted: &str| {
        let found: String = fields[name].to_string().chars().take(40).collect();
        format!("{name:?} is {found}; it must be {wanted}")
    };
    let tokens = |name: &str, least: u32| {
        number(field(name)?)
            .filter(|count| {
                count.fract() == 0.0 && (least.into()..=MAX_TOKENS.into()).contains(count)
            })
            .map(|count| count as u32)
            .ok_or_else(|| wrong(name, &format!("a whole number from {least} to {MAX_TOKENS}")))
    };
    let time = number(field("timestamp")?).filter(|time| time.abs() < MAX_TIMESTAMP);
    let time = time.ok_or_else(|| wrong("timestamp", "a number of milliseconds"))?;
    let prompt_tokens = tokens("input_length", 1)?;
    // An engine samples at least one token, if only to end the reply.
    let output_tokens = tokens("output_length", 0)?.max(1);
    let ids = field("hash_ids")?.as_array().and_then(|ids| ids.iter().map(id).collect());
    let ids: Vec<u64> =
        ids.ok_or_else(|| wrong("hash_ids", "a list of whole numbers or strings"))?;

    let (full, begun) = (prompt_tokens / block_size, prompt_tokens.div_ceil(block_size));
    if ids.len() != full as usize && ids.len() != begun as usize {
        return Err(format!(
            "{prompt_tokens} input tokens need {begun} hash_ids of {block_size} tokens, but there \
             are {}; if each id stands for another length, give that as the trace's block size",
            ids.len()
        ));
    }
    // Chained, so that an id that recurs after another prefix is not taken for a hit.
    let mut chain = 0;
    let prompt = ids.iter().zip(1_u32..).map(|(id, count)| {
        chain = mix(chain, *id);
        Span { id: chain, end: count.saturating_mul(block_size).min(prompt_tokens) }
    });
    // The trace does not say what was generated, so nothing is taken to share it.
    let rest = Span { id: mix(u64::MAX, line as u64), end: prompt_tokens + output_tokens };
    let spans = prompt.chain([rest]).collect();
    let start = Start::At(Default::default());
    Ok((time, TraceRequest { start, prompt_tokens, output_tokens, spans }))
}

/// A number, also where a table's export has quoted it.
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn id(value: &Value) -> Option<u64> {
    let of_text = |text: &str| {
        let whole = text.parse::<i128>().map(|whole| whole as u64);
        whole.unwrap_or_else(|_| text.bytes().fold(1, |hash, byte| mix(hash, byte.into())))
    };
    let Value::Number(number) = value else { return value.as_str().map(of_text) };
    // Past 2^53 a float stands for several ids.
    let float = number.as_f64().filter(|id| id.fract() == 0.0 && id.abs() < 9e15);
    number.as_i128().or(float.map(|id| id as i128)).map(|id| id as u64)
}
