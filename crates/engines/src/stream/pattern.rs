//! Recognizes an event that differs from an earlier one only in its output.
//!
//! Most of a stream's events do, unless each brings counts, log-probabilities or a number of its own.
//! What such an event says of the request's progress is known without parsing it.

use warmlane_json::Reader;

/// An event with more than this around its output is not worth keeping.
const MAX_BYTES: usize = 1024;

/// An event, with a hole where its output was.
#[derive(Debug, Default)]
pub(super) struct Pattern {
    around: Vec<u8>,
    hole: usize,
}

impl Pattern {
    /// Becomes the pattern of `event`, unless `output` lies elsewhere than within it.
    pub(super) fn learn(&mut self, event: &[u8], output: &str) {
        self.around.clear();
        if let Some(start) = output.as_bytes().first().and_then(|first| event.element_offset(first))
            && event.len() - output.len() <= MAX_BYTES
        {
            self.around.extend_from_slice(&event[..start]);
            self.around.extend_from_slice(&event[start + output.len()..]);
            self.hole = start;
        }
    }

    /// Whether `event` is this one with any one JSON value in the hole.
    pub(super) fn fits(&self, event: &[u8]) -> bool {
        self.output_of(event).is_some_and(|output| {
            // A line break would begin another field of the event.
            memchr::memchr(b'\n', output.as_bytes()).is_none()
                && Reader::new(output).skip_value() == Ok(output)
        })
    }

    fn output_of<'a>(&self, event: &'a [u8]) -> Option<&'a str> {
        let (before, after) = self.around.split_at_checked(self.hole).filter(|_| self.hole > 0)?;
        str::from_utf8(event.strip_prefix(before)?.strip_suffix(after)?).ok()
    }
}
