//! JSON text, read straight into template values.

use minijinja::Value;
use warmlane_json::{Quoted, Reader, Token};

use super::object;

/// A value takes up to fifty times the memory of its text, so their number is bounded too.
const MAX_VALUES: usize = 500_000;

const TOO_MANY: &str = "holds more than 500,000 values";
const MALFORMED: &str = "is not JSON with valid Unicode and at most 128 levels";

/// Parses `raw` as Python does, or says what is wrong with it without quoting it.
pub(crate) fn parse(raw: &str) -> Result<Value, &'static str> {
    let mut parser = Parser { reader: Reader::new(raw), values: 0 };
    match parser.value() {
        Some(value) if parser.reader.end().is_ok() => Ok(value),
        _ => Err(if parser.values > MAX_VALUES { TOO_MANY } else { MALFORMED }),
    }
}

struct Parser<'a> {
    reader: Reader<'a>,
    values: usize,
}

impl Parser<'_> {
    fn value(&mut self) -> Option<Value> {
        self.count()?;
        Some(match self.reader.token().ok()? {
            Token::Null => Value::from(()),
            Token::Bool(flag) => flag.into(),
            Token::Number(spelling) => number(spelling)?,
            Token::String(text) => string(text)?,
            Token::Array => {
                let mut items = Vec::new();
                while self.reader.next_item().ok()? {
                    items.push(self.value()?);
                }
                items.into()
            }
            Token::Object => {
                let mut members = Vec::new();
                while let Some(key) = self.reader.next_key().ok()? {
                    self.count()?;
                    members.push((string(key)?, self.value()?));
                }
                object(members)
            }
        })
    }

    fn count(&mut self) -> Option<()> {
        self.values += 1;
        (self.values <= MAX_VALUES).then_some(())
    }
}

fn string(text: Quoted<'_>) -> Option<Value> {
    Some(Value::from(&*text.text()?))
}

/// To Python, `-0` and numbers past 64 bits are integers too.
fn number(spelling: &str) -> Option<Value> {
    let integer = spelling.parse::<i64>().map(Value::from);
    let integer = integer.or_else(|_| spelling.parse::<i128>().map(Value::from));
    integer.or_else(|_| spelling.parse::<f64>().map(Value::from)).ok()
}
