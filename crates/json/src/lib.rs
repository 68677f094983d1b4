//! Reads JSON one token at a time, as Python does: `NaN`, `Infinity` and `-Infinity` are numbers.
//!
//! A prompt is mostly long strings, which this passes over 16 bytes at a time. It copies nothing, and
//! keeps the spelling of numbers.
//!
//! ```
//! use warmlane_json::{Reader, Token};
//!
//! let mut reader = Reader::new(r#"{"bias": [1.50, -Infinity]}"#);
//! assert_eq!(reader.token()?, Token::Object);
//! assert_eq!(reader.next_key()?.unwrap().text().unwrap(), "bias");
//! assert_eq!(reader.skip_value()?, "[1.50, -Infinity]");
//! assert_eq!(reader.next_key()?, None);
//! reader.end()?;
//! # Ok::<(), warmlane_json::Error>(())
//! ```

mod error;
mod quoted;
mod reader;

pub use error::Error;
pub use quoted::Quoted;
pub use reader::{MAX_DEPTH, Reader, Token};
