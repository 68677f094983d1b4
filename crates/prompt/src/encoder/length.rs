//! Finds out that a text has too many tokens, without encoding all of it.
//!
//! The text is counted in windows. A cut between two may change the tokens beside it, so the counts
//! serve only as a lower bound, and the ids are thrown away.

use std::iter;

use super::Encoder;
use crate::PromptError;

const WINDOW_BYTES: usize = 16 << 10;
/// The tokens that a cut may add, as when it falls within a special token.
const TOKENS_PER_CUT: usize = 16;
/// A text with no more bytes than this for each token allowed is not counted first. Most texts that
/// fit are within that, and so are encoded only once.
const UNCOUNTED_BYTES_PER_TOKEN: usize = 5;
/// What is kept of a text's end has this many spare tokens, which its cut may have changed.
const SPARE_TOKENS: usize = 256;

impl Encoder {
    /// Whether `text` is so long that it was counted, and has more than `tokens` tokens.
    pub(crate) fn is_far_past(&self, text: &str, tokens: usize) -> Result<bool, PromptError> {
        Ok(is_worth_counting(text, tokens) && self.bytes_past(windows(text), tokens)?.is_some())
    }

    /// Appends the ids of `text`, but may leave out some that are neither among its first `tokens`
    /// nor among its last. If it does, it appends more than `tokens`.
    pub(crate) fn encode_ends_into(
        &self,
        text: &str,
        tokens: usize,
        ids: &mut Vec<u32>,
    ) -> Result<(), PromptError> {
        let tokens = tokens.saturating_add(SPARE_TOKENS);
        if is_worth_counting(text, tokens)
            && let Some(start) = self.bytes_past(windows(text), tokens)?
            && let rest = Vec::from_iter(windows(&text[start..]))
            && let Some(end) = self.bytes_past(rest.into_iter().rev(), tokens)?
            && start + end < text.len()
        {
            self.encode_into(&text[..start], ids)?;
            return self.encode_into(&text[text.len() - end..], ids);
        }
        self.encode_into(text, ids)
    }

    /// The size of the fewest leading `windows` that have more than `tokens` tokens, if all do.
    fn bytes_past<'a>(
        &self,
        windows: impl Iterator<Item = &'a str>,
        tokens: usize,
    ) -> Result<Option<usize>, PromptError> {
        let (mut bytes, mut counted, mut ids) = (0, 0, Vec::new());
        for window in windows {
            ids.clear();
            self.encode_into(window, &mut ids)?;
            bytes += window.len();
            counted += ids.len().saturating_sub(TOKENS_PER_CUT);
            if counted > tokens {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }
}

fn is_worth_counting(text: &str, tokens: usize) -> bool {
    text.len() > tokens.saturating_mul(UNCOUNTED_BYTES_PER_TOKEN).max(WINDOW_BYTES)
}

/// Cuts `text` before a space where there is one, since words are encoded apart.
fn windows(mut text: &str) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let full = text.floor_char_boundary(WINDOW_BYTES);
        let space = text[..full].rfind(' ').filter(|&space| space >= WINDOW_BYTES / 2);
        let (window, rest) = text.split_at(space.unwrap_or(full));
        text = rest;
        (!window.is_empty()).then_some(window)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::builtin;

    #[test]
    fn counting_stops_within_a_window_of_the_bound_and_never_overstates() {
        let encoder = &builtin::encoders().usual;
        for unit in ["the ", "x", "語", "<|im_start|>", " ", "12345 \n"] {
            let text = unit.repeat(5 * WINDOW_BYTES / unit.len());
            let mut ids = Vec::new();
            encoder.encode_into(&text, &mut ids).unwrap();
            assert_eq!(encoder.bytes_past(windows(&text), ids.len()), Ok(None), "{unit:?}");
            let read = encoder.bytes_past(windows(&text), ids.len() / 4).unwrap().unwrap();
            assert!(read <= 2 * WINDOW_BYTES, "{read} bytes of {unit:?}");
        }
    }
}
