//! Finds where server-sent events end, and where their data lies.

use std::borrow::Cow;
use std::ops::Range;

use bytes::{Bytes, BytesMut};

/// The largest event. One that echoes a million prompt token ids takes about half of this.
pub(crate) const MAX_EVENT_BYTES: usize = 16 << 20;

/// Holds back the part of an event whose end has not come yet.
#[derive(Debug, Default)]
pub(crate) struct Framer {
    partial: BytesMut,
}

impl Framer {
    /// The whole events that `piece` completes.
    pub(crate) fn push(&mut self, mut piece: Bytes) -> Bytes {
        if self.partial.is_empty() {
            let whole = piece.split_to(events(&piece).last().map_or(0, |event| event.end));
            self.partial.extend_from_slice(&piece);
            return whole;
        }
        // What is held has no blank line, so one can begin only in its last two bytes.
        let searched = self.partial.len().saturating_sub(2);
        self.partial.extend_from_slice(&piece);
        let end = events(&self.partial[searched..]).last().map_or(0, |event| searched + event.end);
        self.partial.split_to(end).freeze()
    }

    pub(crate) fn held(&self) -> usize {
        self.partial.len()
    }

    pub(crate) fn take_rest(&mut self) -> Bytes {
        std::mem::take(&mut self.partial).freeze()
    }
}

/// Where each whole event of `bytes` lies, with its blank line. Lines end in LF or CRLF.
pub(crate) fn events(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let end = memchr::memchr_iter(b'\n', &bytes[start..]).find_map(|found| {
            let next_line = start + found + 1;
            match bytes[next_line..] {
                [b'\n', ..] => Some(next_line + 1),
                [b'\r', b'\n', ..] => Some(next_line + 2),
                _ => None,
            }
        })?;
        Some(std::mem::replace(&mut start, end)..end)
    })
}

/// Where an event's data lies, if it is on one line.
type Place = Option<Range<usize>>;

/// An event's data.
pub(crate) fn data_of(event: &[u8]) -> Option<(Cow<'_, [u8]>, Place)> {
    let mut line_start = 0;
    let line_ends = memchr::memchr_iter(b'\n', event).chain([event.len()]);
    let mut places = line_ends.filter_map(|end| {
        let line = &event[std::mem::replace(&mut line_start, end + 1)..end];
        let value = line.strip_prefix(b"data:")?;
        let value = value.strip_prefix(b" ").unwrap_or(value);
        Some(end - value.len()..end - usize::from(value.ends_with(b"\r")))
    });
    let first = places.next()?;
    let mut data = Cow::Borrowed(&event[first.clone()]);
    let mut place = Some(first);
    for more in places {
        data.to_mut().push(b'\n');
        data.to_mut().extend_from_slice(&event[more]);
        place = None;
    }
    Some((data, place))
}
