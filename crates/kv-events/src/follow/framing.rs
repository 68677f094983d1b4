//! Cuts a ZMTP 3 byte stream into messages, in bounded memory whatever lengths it claims.

use std::mem;

use crate::MAX_PAYLOAD_BYTES;

const MORE: u8 = 1;
const LONG: u8 = 2;
pub(super) const COMMAND: u8 = 4;

/// No engine sends more than four frames. Later ones take the place of the last.
const MAX_FRAMES: usize = 8;
/// A payload, with room for a topic and a sequence number.
const MAX_MESSAGE_BYTES: u64 = MAX_PAYLOAD_BYTES as u64 + 4096;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Multipart {
    pub(super) frames: Vec<Vec<u8>>,
    pub(super) is_command: bool,
    /// The length of all frames as sent.
    bytes: u64,
}

impl Multipart {
    /// The message's size, if that is over the limit. The frames past the limit are then empty.
    pub(super) fn oversized(&self) -> Option<u64> {
        (self.bytes > MAX_MESSAGE_BYTES).then_some(self.bytes)
    }
}

#[derive(Debug, Default)]
pub(super) struct Framer {
    message: Multipart,
    /// The flags and length of the frame being read, as far as they have come.
    header: Vec<u8>,
    /// Once the header is whole, how much of the body is still to come.
    unread: Option<u64>,
}

impl Framer {
    /// Consumes `input` up to the end of a message, or all of it.
    pub(super) fn push(&mut self, input: &mut &[u8]) -> Option<Multipart> {
        loop {
            let unread = match self.unread {
                Some(unread) => unread,
                None => self.begin_frame(input)?,
            };
            let here = usize::try_from(unread).map_or(input.len(), |all| all.min(input.len()));
            let body = input.split_off(..here)?;
            if self.message.oversized().is_none() {
                self.message.frames.last_mut()?.extend_from_slice(body);
            }
            self.unread = Some(unread - here as u64).filter(|&unread| unread > 0);
            if self.unread.is_some() {
                return None;
            }
            let flags = self.header.drain(..).next()?;
            if flags & MORE == 0 {
                self.message.is_command = flags & COMMAND != 0;
                return Some(mem::take(&mut self.message));
            }
        }
    }

    /// Reads a header, and gives the length of its body.
    fn begin_frame(&mut self, input: &mut &[u8]) -> Option<u64> {
        let whole = |header: &[u8]| match header {
            [flags, length @ ..] => length.len() == if flags & LONG == 0 { 1 } else { 8 },
            [] => false,
        };
        while !whole(&self.header) {
            self.header.push(*input.split_off_first()?);
        }
        let length = self.header[1..].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        self.message.bytes = self.message.bytes.saturating_add(length);
        self.message.frames.truncate(MAX_FRAMES - 1);
        self.message.frames.push(Vec::new());
        Some(length)
    }
}

/// Encodes a message whose frames are each under 256 bytes, as all that a follower sends are.
pub(super) fn encode(flags: u8, frames: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (position, frame) in frames.iter().enumerate() {
        let more = if position + 1 < frames.len() { MORE } else { 0 };
        bytes.extend([flags | more, u8::try_from(frame.len()).expect("a short frame")]);
        bytes.extend_from_slice(frame);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn long_header(flags: u8, length: u64) -> Vec<u8> {
        [&[flags | LONG][..], &length.to_be_bytes()].concat()
    }

    #[test]
    fn where_the_bytes_are_cut_changes_nothing() {
        let short = encode(0, &[b"", b"topic", b""]);
        let bytes =
            [short, long_header(0, 300), vec![7; 300], encode(COMMAND, &[b"ping"])].concat();
        for size in 1..=bytes.len() {
            let (mut framer, mut seen) = (Framer::default(), Vec::new());
            for mut chunk in bytes.chunks(size) {
                while let Some(message) = framer.push(&mut chunk) {
                    seen.push((message.frames, message.is_command));
                }
                assert!(chunk.is_empty());
            }
            let expected = [
                (vec![vec![], b"topic".to_vec(), vec![]], false),
                (vec![vec![7; 300]], false),
                (vec![b"ping".to_vec()], true),
            ];
            assert_eq!(seen, expected, "in pieces of {size}");
        }
    }

    #[test]
    fn neither_a_claimed_length_nor_endless_frames_take_memory() {
        let held = |bytes: Vec<u8>| {
            let mut framer = Framer::default();
            assert_eq!(framer.push(&mut &bytes[..]), None);
            let frames = &framer.message.frames;
            frames.len() + frames.iter().map(Vec::capacity).sum::<usize>()
        };
        assert_eq!(held([long_header(0, u64::MAX), vec![0; 10_000]].concat()), 1);
        assert_eq!(held(long_header(0, MAX_MESSAGE_BYTES)), 1);
        assert_eq!(held([MORE, 0].repeat(10_000)), MAX_FRAMES);
    }
}
