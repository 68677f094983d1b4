//! Text to token ids, and where a text may be cut without changing them.

mod file;
mod gaps;
mod length;
mod together;

use std::iter;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokenizers::pipeline::{
    EncodeOptions, PipelinePatternMatcher, PipelineToken, PipelineTokenizer,
};

use self::file::Upgraded;
use self::gaps::Gaps;
use crate::config::Config;
use crate::files::TOKENIZER;
use crate::{LoadError, PromptError};

pub(crate) use self::gaps::byte_char;

/// The most text between two added tokens: about two million tokens.
const MAX_PIECE_BYTES: usize = 8 << 20;
/// A word is merged whole, with some 45 bytes of state for each of its own.
const MAX_WORD_BYTES: usize = 512 << 10;

/// Whether `window`, which may begin and end within a character, could be merged as one word. A run
/// of whitespace is one too.
fn is_one_word(window: &[u8]) -> bool {
    !window.iter().any(u8::is_ascii_whitespace)
        || window.utf8_chunks().all(|chunk| chunk.valid().trim().is_empty())
}

/// What decides how a text is split into words.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Splitting {
    /// The `tokenizer_class` where it has rules of its own, as in `transformers` 5.
    ByClass,
    /// `tokenizer.json` alone.
    ByFile,
}

/// A model's tokenizer as `transformers` sets it up, and as SGLang then changes it. The two share
/// their vocabulary unless they split words differently.
pub(crate) struct Encoders {
    pub(crate) usual: Encoder,
    pub(crate) sglang: Encoder,
}

impl Encoders {
    /// Builds the tokenizers that the text of a `tokenizer.json` describes.
    pub(crate) fn load(json: &str, config: &Config) -> Result<Self, LoadError> {
        let upgrade = |splitting| file::upgrade(json, config, splitting).map_err(unusable);
        let by_class = upgrade(Splitting::ByClass)?;
        let sglang_restores_splitting = by_class.changed_splitting;
        let usual = Encoder::build(by_class, Splitting::ByClass)?;
        let mut sglang = if sglang_restores_splitting {
            Encoder::build(upgrade(Splitting::ByFile)?, Splitting::ByFile)?
        } else {
            usual.clone()
        };
        let mut bos = Vec::new();
        if config.sglang_adds_bos
            && let Some(text) = config.special_tokens.get("bos_token")
            && sglang.encode_into(text, &mut bos).is_ok()
        {
            sglang.opening = bos;
            sglang.closing.clear();
        }
        Ok(Self { usual, sglang })
    }
}

fn unusable(problem: tokenizers::Error) -> LoadError {
    LoadError::content(TOKENIZER, problem)
}

#[derive(Clone)]
pub(crate) struct Encoder {
    pipeline: Arc<PipelineTokenizer>,
    splitting: Splitting,
    gaps: Option<Gaps>,
    opening: Vec<u32>,
    closing: Vec<u32>,
    /// False if some added token counts only as a whole word, and so depends on its neighbours.
    can_cut: bool,
}

impl Encoder {
    fn build(
        Upgraded { json, gaps, .. }: Upgraded,
        splitting: Splitting,
    ) -> Result<Self, LoadError> {
        let pipeline = catch_unwind(|| tokenizers::from_json(&json))
            .unwrap_or_else(|_| Err("its parts contradict each other".into()))
            .map_err(unusable)?;
        let marks = &pipeline.get_post_processor().single;
        let ids = |marks: &[(PipelineToken, u8)]| marks.iter().map(|mark| mark.0.id()).collect();
        let (opening, closing) = (ids(&marks.prefix), ids(&marks.suffix));
        let added = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let can_cut = added.values().all(|token| token.normalized || !token.single_word);
        Ok(Self { pipeline: Arc::new(pipeline), splitting, gaps, opening, closing, can_cut })
    }

    /// Tells a model's two encoders apart, if they give different ids.
    pub(crate) fn splitting(&self) -> Splitting {
        self.splitting
    }

    /// The ids that go before a text when special tokens are asked for.
    pub(crate) fn opening(&self) -> &[u32] {
        &self.opening
    }

    /// The ids that go after it.
    pub(crate) fn closing(&self) -> &[u32] {
        &self.closing
    }

    /// Appends the ids of `text` alone.
    pub(crate) fn encode_into(&self, text: &str, ids: &mut Vec<u32>) -> Result<(), PromptError> {
        let mut windows = text.as_bytes().chunks_exact(MAX_WORD_BYTES);
        if text.len() > MAX_PIECE_BYTES || windows.any(is_one_word) {
            return Err(PromptError::TooLong);
        }
        let encode = AssertUnwindSafe(|| {
            let mut tokens = Vec::with_capacity(text.len() / 3);
            self.pipeline.encode_into(text, &EncodeOptions::no_specials(), &mut tokens)?;
            match &self.gaps {
                Some(gaps) => gaps.mend(&self.pipeline, text, tokens, ids)?,
                None => ids.extend_from_slice(PipelineToken::cast_slice(&tokens)),
            }
            tokenizers::Result::Ok(())
        });
        catch_unwind(encode).ok().and_then(Result::ok).ok_or(PromptError::Encode)
    }

    /// Cuts `text` into pieces whose ids, joined, are those of the whole. All but the last have at
    /// least `min_bytes`, and texts that start alike are cut alike.
    ///
    /// The tokenizer first splits at its added tokens, and then normalizes and encodes what lies
    /// between them separately. So a cut is safe just before an added token, with the whitespace
    /// that it strips. It is not safe after one: the start of a text may gain a space.
    pub(crate) fn pieces<'a>(
        &'a self,
        text: &'a str,
        min_bytes: usize,
    ) -> impl Iterator<Item = &'a str> {
        let added = self.pipeline.get_added_vocabulary();
        let mut searched = if self.can_cut { 0 } else { text.len() };
        let mut cuts = iter::from_fn(move || {
            let ((start, end), _) = added.extract_next(text.as_bytes(), searched, false, false)?;
            searched = end;
            Some(start)
        })
        .fuse();
        let mut start = 0;
        iter::from_fn(move || {
            let end = cuts.find(|&cut| cut >= start + min_bytes.max(1)).unwrap_or(text.len());
            let piece = &text[start..end];
            start = end;
            (!piece.is_empty()).then_some(piece)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_letters_or_of_whitespace_is_not_merged_past_the_bound() {
        let encoder = &crate::builtin::encoders().usual;
        for unit in ["x", " ", " \n", "\u{3000} "] {
            let text = unit.repeat(2 * MAX_WORD_BYTES / unit.len());
            assert_eq!(encoder.encode_into(&text, &mut Vec::new()), Err(PromptError::TooLong));
        }
    }
}
