//! Strings: where they end, and what they mean.

use std::borrow::Cow;

use wide::u8x16;

/// A string as it is written, with its quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quoted<'a> {
    raw: &'a str,
    has_escapes: bool,
}

impl<'a> Quoted<'a> {
    /// The string that `text` opens with, or else what is wrong with it and where.
    pub(crate) fn at_start_of(text: &'a str) -> Result<Self, (&'static str, usize)> {
        let (bytes, mut at, mut has_escapes) = (text.as_bytes(), 1, false);
        loop {
            at += plain_length(&bytes[at..]);
            at += match bytes[at..] {
                [b'"', ..] => return Ok(Self { raw: &text[..=at], has_escapes }),
                [b'\\', b'u', ref rest @ ..] if code_unit(rest).is_some() => 6,
                [b'\\', letter, ..] if escaped(letter).is_some() => 2,
                [b'\\', ..] => return Err(("invalid escape", at + 1)),
                _ => return Err(("control character in a string", at)),
            };
            has_escapes = true;
        }
    }

    /// The string as it is written, with its quotes.
    pub fn raw(self) -> &'a str {
        self.raw
    }

    /// What the string means. It is `None` if an escape gives half of a surrogate pair, which Python
    /// allows and no `str` can hold.
    pub fn text(self) -> Option<Cow<'a, str>> {
        let mut rest = &self.raw[1..self.raw.len() - 1];
        if !self.has_escapes {
            return Some(Cow::Borrowed(rest));
        }
        let mut text = String::with_capacity(rest.len());
        loop {
            let (plain, escape) = rest.split_at(plain_length(rest.as_bytes()));
            text.push_str(plain);
            let (meaning, length) = match escape.as_bytes() {
                [_, b'u', digits @ ..] => code_point(digits)?,
                [_, letter, ..] => (escaped(*letter)?, 2),
                _ => return Some(Cow::Owned(text)),
            };
            text.push(meaning);
            rest = &escape[length..];
        }
    }
}

/// How many of `bytes` come before the first quote, backslash or control character.
#[inline]
fn plain_length(bytes: &[u8]) -> usize {
    let (blocks, tail) = bytes.as_chunks::<16>();
    for (number, block) in blocks.iter().enumerate() {
        let block = u8x16::from_array(*block);
        let is = |byte| block.simd_eq(u8x16::splat(byte));
        let is_control = block.min(u8x16::splat(0x1f)).simd_eq(block);
        let found = (is(b'"') | is(b'\\') | is_control).to_bitmask();
        if found != 0 {
            return 16 * number + found.trailing_zeros() as usize;
        }
    }
    let is_plain = |byte: &&u8| !matches!(byte, b'"' | b'\\' | ..=0x1f);
    16 * blocks.len() + tail.iter().take_while(is_plain).count()
}

fn escaped(letter: u8) -> Option<char> {
    Some(match letter {
        b'n' => '\n',
        b't' => '\t',
        b'r' => '\r',
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'"' | b'\\' | b'/' => letter.into(),
        _ => return None,
    })
}

/// The number in the four hexadecimal digits that `bytes` open with.
fn code_unit(bytes: &[u8]) -> Option<u16> {
    let add = |sum: u16, &digit| Some(sum << 4 | char::from(digit).to_digit(16)? as u16);
    bytes.first_chunk::<4>()?.iter().try_fold(0, add)
}

/// The character that `digits` give after a `\u`, and the length of its one or two escapes.
fn code_point(digits: &[u8]) -> Option<(char, usize)> {
    let first = code_unit(digits)?;
    let second = digits[4..].strip_prefix(br"\u").and_then(code_unit);
    let meaning = char::decode_utf16([first].into_iter().chain(second)).next()?.ok()?;
    Some((meaning, 6 * meaning.len_utf16()))
}
