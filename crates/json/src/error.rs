//! What is wrong with a text, and where.

use std::fmt;

/// Why a text is not JSON. Its message gives the place, and quotes nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    problem: &'static str,
    line: usize,
    column: usize,
}

impl Error {
    pub(crate) const TOO_DEEP: &str = "too many levels";

    #[cold]
    pub(crate) fn new(problem: &'static str, text: &str, at: usize) -> Self {
        let before = &text[..text.floor_char_boundary(at)];
        let in_line = before.rsplit('\n').next().unwrap_or(before);
        Self {
            problem: if at >= text.len() { "the text ends early" } else { problem },
            line: 1 + before.matches('\n').count(),
            column: 1 + in_line.chars().count(),
        }
    }

    /// Whether the text nests deeper than [`MAX_DEPTH`](crate::MAX_DEPTH). It may be valid otherwise.
    pub fn is_too_deep(&self) -> bool {
        self.problem == Self::TOO_DEEP
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at line {} column {}", self.problem, self.line, self.column)
    }
}

impl std::error::Error for Error {}
