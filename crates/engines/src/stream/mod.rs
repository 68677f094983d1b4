//! Reads a stream of server-sent events as it is relayed.

mod edits;
mod event;
mod framer;
mod parser;
mod pattern;
mod usage;

pub(crate) use self::edits::CacheFigure;
pub use self::edits::ReplyEdits;
pub(crate) use self::event::{ABORTED, Payload};
pub(crate) use self::framer::{Framer, MAX_EVENT_BYTES, data_of, events};
pub use self::parser::StreamParser;
pub(crate) use self::parser::{Interruption, NOT_CONTINUED};
pub(crate) use self::usage::credit;
