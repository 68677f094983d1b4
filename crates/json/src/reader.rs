//! The grammar.

use crate::{Error, Quoted};

/// The most arrays and objects that may be open at once.
pub const MAX_DEPTH: usize = 128;

/// A plain value, or the start of one that holds others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// `null`.
    Null,
    /// `true` or `false`.
    Bool(bool),
    /// A number as it is written. `f64` can parse every one.
    Number(&'a str),
    /// A string.
    String(Quoted<'a>),
    /// An array, whose items follow. Call [`Reader::next_item`] before each.
    Array,
    /// An object, whose members follow. Call [`Reader::next_key`] before each value.
    Object,
}

/// A place in a JSON text. Each method checks what it passes, and fails at the first fault.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    /// Whether an array or an object has just begun, so that no comma is due.
    is_first: bool,
}

impl<'a> Reader<'a> {
    /// A reader at the start of `text`.
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, depth: 0, is_first: false }
    }

    /// Reads a value, or only the opening of an array or an object.
    ///
    /// # Errors
    /// If no value comes next, or it would nest too deeply.
    pub fn token(&mut self) -> Result<Token<'a>, Error> {
        match self.peek() {
            Some(b'"') => self.string().map(Token::String),
            Some(b'[') => self.open(Token::Array),
            Some(b'{') => self.open(Token::Object),
            Some(b'n') => self.word("null").map(|()| Token::Null),
            Some(b't') => self.word("true").map(|()| Token::Bool(true)),
            Some(b'f') => self.word("false").map(|()| Token::Bool(false)),
            _ => self.number().map(Token::Number),
        }
    }

    /// Within an array, says whether another item follows. If none does, the array is over.
    ///
    /// # Errors
    /// If neither a comma nor the array's end comes after an item.
    pub fn next_item(&mut self) -> Result<bool, Error> {
        self.goes_on(b']', "expected `,` or `]`")
    }

    /// Within an object, reads the next key. If there is none, the object is over.
    ///
    /// # Errors
    /// If neither a key with its colon nor the object's end comes next.
    pub fn next_key(&mut self) -> Result<Option<Quoted<'a>>, Error> {
        if !self.goes_on(b'}', "expected `,` or `}`")? {
            return Ok(None);
        }
        if self.peek() != Some(b'"') {
            return Err(self.error("expected a key in quotes"));
        }
        let key = self.string()?;
        if self.peek() != Some(b':') {
            return Err(self.error("expected `:`"));
        }
        self.at += 1;
        Ok(Some(key))
    }

    /// Passes over a whole value, and gives its text.
    ///
    /// # Errors
    /// If any part of it is malformed, or it nests too deeply.
    pub fn skip_value(&mut self) -> Result<&'a str, Error> {
        self.peek();
        let start = self.at;
        match self.token()? {
            Token::Array => {
                while self.next_item()? {
                    self.skip_value()?;
                }
            }
            Token::Object => {
                while self.next_key()?.is_some() {
                    self.skip_value()?;
                }
            }
            _ => {}
        }
        Ok(&self.text[start..self.at])
    }

    /// Checks that the text is over.
    ///
    /// # Errors
    /// If anything but whitespace is left.
    pub fn end(&mut self) -> Result<(), Error> {
        self.peek().map_or(Ok(()), |_| Err(self.error("trailing characters")))
    }

    /// Passes over whitespace, and gives the byte after it.
    #[inline]
    fn peek(&mut self) -> Option<u8> {
        loop {
            match self.text.as_bytes().get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                &byte => return Some(byte),
            }
        }
    }

    fn open(&mut self, token: Token<'a>) -> Result<Token<'a>, Error> {
        if self.depth == MAX_DEPTH {
            return Err(self.error(Error::TOO_DEEP));
        }
        (self.at, self.depth, self.is_first) = (self.at + 1, self.depth + 1, true);
        Ok(token)
    }

    fn goes_on(&mut self, closer: u8, problem: &'static str) -> Result<bool, Error> {
        let is_first = std::mem::take(&mut self.is_first);
        match self.peek() {
            Some(byte) if byte == closer => {
                (self.at, self.depth) = (self.at + 1, self.depth.saturating_sub(1));
                return Ok(false);
            }
            _ if is_first => {}
            Some(b',') => self.at += 1,
            _ => return Err(self.error(problem)),
        }
        Ok(true)
    }

    fn string(&mut self) -> Result<Quoted<'a>, Error> {
        let wrong = |(problem, within)| Error::new(problem, self.text, self.at + within);
        let string = Quoted::at_start_of(&self.text[self.at..]).map_err(wrong)?;
        self.at += string.raw().len();
        Ok(string)
    }

    fn word(&mut self, word: &str) -> Result<(), Error> {
        if self.take(word) { Ok(()) } else { Err(self.error("expected a value")) }
    }

    fn number(&mut self) -> Result<&'a str, Error> {
        let start = self.at;
        let is_negative = self.take("-");
        if !(self.take("0") || self.take_digits()) {
            self.word(if is_negative || !self.rest().starts_with(b"N") {
                "Infinity"
            } else {
                "NaN"
            })?;
            return Ok(&self.text[start..self.at]);
        }
        let mut is_whole = !self.take(".") || self.take_digits();
        if is_whole && (self.take("e") || self.take("E")) {
            _ = self.take("+") || self.take("-");
            is_whole = self.take_digits();
        }
        if is_whole { Ok(&self.text[start..self.at]) } else { Err(self.error("invalid number")) }
    }

    #[inline]
    fn take(&mut self, expected: &str) -> bool {
        let is_next = self.rest().starts_with(expected.as_bytes());
        self.at += if is_next { expected.len() } else { 0 };
        is_next
    }

    fn take_digits(&mut self) -> bool {
        let digits = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += digits;
        digits > 0
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn error(&self, problem: &'static str) -> Error {
        Error::new(problem, self.text, self.at)
    }
}
