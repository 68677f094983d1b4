//! Reads msgpack in place. It neither allocates nor recurses, so no length or depth can hurt it.

use super::DecodeError;

/// A scalar, or the head of a container whose items follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Item<'a> {
    Nil,
    Unsigned(u64),
    /// Below zero. A signed encoding of any other number reads as `Unsigned`.
    Negative(i64),
    Str(&'a [u8]),
    Bin(&'a [u8]),
    /// So many values follow. There are at least as many bytes left.
    Array(usize),
    /// So many keys follow, each with its value.
    Map(usize),
    /// A boolean, a float or an extension: nothing that an event needs.
    Other,
}

impl<'a> Item<'a> {
    pub(super) fn text(self) -> Option<&'a [u8]> {
        if let Self::Str(text) = self { Some(text) } else { None }
    }

    fn values_inside(self) -> usize {
        match self {
            Self::Array(items) => items,
            Self::Map(pairs) => 2 * pairs,
            _ => 0,
        }
    }

    /// The number that this is, if it is one and fits.
    pub(super) fn small_number(self) -> Option<u32> {
        if let Self::Unsigned(number) = self { number.try_into().ok() } else { None }
    }
}

/// The unread rest of a payload. A copy is a bookmark.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(super) fn rest(self) -> &'a [u8] {
        self.0
    }

    #[inline(always)]
    pub(super) fn item(&mut self) -> Result<Item<'a>, DecodeError> {
        let [marker] = self.fixed()?;
        Ok(match marker {
            0x00..=0x7f => Item::Unsigned(marker.into()),
            0x90..=0x9f => Item::Array(self.count((marker & 0x0f).into())?),
            0xa0..=0xbf => Item::Str(self.take((marker & 0x1f).into())?),
            0xc0 => Item::Nil,
            0xcc => Item::Unsigned(u8::from_be_bytes(self.fixed()?).into()),
            0xcd => Item::Unsigned(u16::from_be_bytes(self.fixed()?).into()),
            0xce => Item::Unsigned(u32::from_be_bytes(self.fixed()?).into()),
            0xcf => Item::Unsigned(u64::from_be_bytes(self.fixed()?)),
            _ => return self.rarer_item(marker),
        })
    }

    fn rarer_item(&mut self, marker: u8) -> Result<Item<'a>, DecodeError> {
        let signed =
            |number: i64| u64::try_from(number).map_or(Item::Negative(number), Item::Unsigned);
        Ok(match marker {
            0x80..=0x8f => Item::Map(self.count((marker & 0x0f).into())?),
            0xc2 | 0xc3 => Item::Other,
            0xc4..=0xc6 => Item::Bin(self.sized(1 << (marker - 0xc4))?),
            0xc7..=0xc9 => {
                let length = self.length(1 << (marker - 0xc7))?;
                self.take(length + 1).map(|_| Item::Other)?
            }
            0xca => self.take(4).map(|_| Item::Other)?,
            0xcb => self.take(8).map(|_| Item::Other)?,
            0xd0 => signed(i8::from_be_bytes(self.fixed()?).into()),
            0xd1 => signed(i16::from_be_bytes(self.fixed()?).into()),
            0xd2 => signed(i32::from_be_bytes(self.fixed()?).into()),
            0xd3 => signed(i64::from_be_bytes(self.fixed()?)),
            0xd4..=0xd8 => self.take(1 + (1 << (marker - 0xd4))).map(|_| Item::Other)?,
            0xd9..=0xdb => Item::Str(self.sized(1 << (marker - 0xd9))?),
            0xdc | 0xdd => Item::Array(self.length(2 << (marker - 0xdc))?),
            0xde | 0xdf => Item::Map(self.length(2 << (marker - 0xde))?),
            0xe0..=0xff => Item::Negative(marker.cast_signed().into()),
            _ => return Err(DecodeError::Malformed("a byte that msgpack never uses")),
        })
    }

    /// Passes one whole value, however deep, and returns a reader of it alone.
    pub(super) fn value(&mut self) -> Result<Self, DecodeError> {
        let start = self.0;
        self.head()?;
        Ok(Self(&start[..start.len() - self.0.len()]))
    }

    /// Passes one whole value, and returns its head.
    #[inline(always)]
    pub(super) fn head(&mut self) -> Result<Item<'a>, DecodeError> {
        let head = self.item()?;
        if let unread @ 1.. = head.values_inside() {
            self.pass(unread)?;
        }
        Ok(head)
    }

    /// Passes so many whole values.
    fn pass(&mut self, mut unread: usize) -> Result<(), DecodeError> {
        while self.count(unread)? > 0 {
            unread = unread - 1 + self.item()?.values_inside();
        }
        Ok(())
    }

    /// Adds the plain 32-bit numbers that come next to `numbers`, until that has `count`. Token ids
    /// are most of a store's bytes, and this takes half the instructions of [`item`](Self::item).
    pub(super) fn numbers_into(&mut self, numbers: &mut Vec<u32>, count: usize) {
        let mut bytes = self.0;
        for _ in numbers.len()..count {
            let number;
            (number, bytes) = match *bytes {
                [0xcd, a, b, ref rest @ ..] => (u16::from_be_bytes([a, b]).into(), rest),
                [0xce, a, b, c, d, ref rest @ ..] => (u32::from_be_bytes([a, b, c, d]), rest),
                [0xcc, a, ref rest @ ..] | [a @ ..=0x7f, ref rest @ ..] => (a.into(), rest),
                _ => break,
            };
            numbers.push(number);
        }
        self.0 = bytes;
    }

    /// The length of the array that comes next. Nil counts as empty.
    pub(super) fn list(&mut self, otherwise: &'static str) -> Result<usize, DecodeError> {
        match self.item()? {
            Item::Array(items) => Ok(items),
            Item::Nil => Ok(0),
            _ => Err(DecodeError::Malformed(otherwise)),
        }
    }

    /// The values of the array that comes next; none if something else does.
    #[inline]
    pub(super) fn values(mut self) -> impl Iterator<Item = Self> {
        let items = if let Ok(Item::Array(items)) = self.item() { items } else { 0 };
        (0..items).map_while(move |_| self.value().ok())
    }

    /// The string that comes next, if it is one.
    pub(super) fn text(mut self) -> Option<&'a [u8]> {
        self.item().ok()?.text()
    }

    /// Every value takes a byte at least, so a count beyond the bytes left is a lie.
    fn count(&self, values: usize) -> Result<usize, DecodeError> {
        if values <= self.0.len() { Ok(values) } else { Err(DecodeError::Truncated) }
    }

    fn length(&mut self, width: usize) -> Result<usize, DecodeError> {
        let length = self.take(width)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
        self.count(length)
    }

    fn sized(&mut self, width: usize) -> Result<&'a [u8], DecodeError> {
        let length = self.length(width)?;
        self.take(length)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], DecodeError> {
        self.0.split_off(..length).ok_or(DecodeError::Truncated)
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(DecodeError::Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }
}
