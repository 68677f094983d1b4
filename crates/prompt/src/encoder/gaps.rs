//! Byte-level vocabularies that lack some bytes, as SmolLM2's does.
//!
//! The engines' tokenizer drops such a byte from its word before merging, but `tokenizers` 1.0
//! refuses the file. So the bytes are given ids past the vocabulary, and taken out again here.

use std::borrow::Cow;

use foldhash::HashMap;
use serde::Deserialize;
use tokenizers::Result;
use tokenizers::pipeline::{
    Model, PipelineToken, PipelineTokenizer, PreTokenizer, PreTokenizerScratch, Segment,
    SpecialSegmentIterator, normalize_all,
};

/// The printable character that stands for `byte` in a byte-level vocabulary.
pub(crate) fn byte_char(byte: u8) -> char {
    let place_among_unprintable = match byte {
        0..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 0x21,
        0xad => 0x43,
        _ => return char::from(byte),
    };
    char::from_u32(0x100 + u32::from(place_among_unprintable)).unwrap_or_default()
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Token<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Clone)]
pub(super) struct Gaps {
    bytes: Vec<u8>,
    /// The id of the first of them. Added tokens past the vocabulary are pushed up behind them.
    first_id: u32,
    /// What a missing byte becomes, if the model names such a token.
    unknown: Option<u32>,
}

impl Gaps {
    pub(super) fn find(vocab: &str, unknown: Option<&str>) -> Result<Option<Self>> {
        let vocab: HashMap<Token<'_>, u32> = serde_json::from_str(vocab)?;
        let id = |token: &str| vocab.get(&Token(token.to_owned().into())).copied();
        let in_utf8 = (0..=0xbf).chain(0xc2..=0xf4);
        let bytes: Vec<u8> =
            in_utf8.filter(|&byte| id(&byte_char(byte).to_string()).is_none()).collect();
        if bytes.is_empty() {
            return Ok(None);
        }
        let first_id = u32::try_from(vocab.len())?;
        if vocab.values().max().is_none_or(|&last| last >= first_id) {
            return Err("its vocabulary lacks both some bytes and some ids".into());
        }
        Ok(Some(Self { bytes, first_id, unknown: unknown.and_then(id) }))
    }

    /// JSON members to append to the vocabulary.
    pub(super) fn vocab_entries(&self) -> String {
        let entry =
            |(&byte, id)| format!(",{}:{id}", serde_json::Value::from(byte_char(byte).to_string()));
        self.bytes.iter().zip(self.first_id..).map(entry).collect()
    }

    /// Appends the model's real ids for the `tokens` that `pipeline` made of `text`.
    pub(super) fn mend(
        &self,
        pipeline: &PipelineTokenizer,
        text: &str,
        mut tokens: Vec<PipelineToken>,
        ids: &mut Vec<u32>,
    ) -> Result<()> {
        if tokens.iter().fold(0, |most, token| token.id().max(most)) < self.first_id {
            ids.extend_from_slice(PipelineToken::cast_slice(&tokens));
            return Ok(());
        }
        let count = self.bytes.len() as u32;
        let stand_ins = self.first_id..self.first_id + count;
        if self.unknown.is_none() && tokens.iter().any(|token| stand_ins.contains(&token.id())) {
            tokens = self.encode_without(pipeline, text)?;
        }
        ids.extend(tokens.iter().filter_map(|token| match token.id() {
            id if id < stand_ins.start => Some(id),
            id if id < stand_ins.end => self.unknown,
            id => Some(id - count),
        }));
        Ok(())
    }

    /// The pipeline's own steps, but with missing ASCII taken out of each word before it is merged,
    /// so that its neighbours can join.
    fn encode_without(
        &self,
        pipeline: &PipelineTokenizer,
        text: &str,
    ) -> Result<Vec<PipelineToken>> {
        let (added, model) = (pipeline.get_added_vocabulary(), pipeline.get_model());
        let (mut splitting, mut merging) = (PreTokenizerScratch::default(), model.init_scratch());
        let (mut tokens, mut spans) = (Vec::new(), Vec::new());
        let missing = |c: char| c.is_ascii() && self.bytes.contains(&(c as u8));
        for segment in SpecialSegmentIterator::new(text, added, false, false) {
            let normal = match segment {
                Segment::Text { text, input_offset } => {
                    normalize_all(pipeline.get_normalizers(), text, input_offset)?
                }
                Segment::SpecialToken(id) => {
                    tokens.push(id.into());
                    continue;
                }
            };
            for segment in SpecialSegmentIterator::new(&normal, added, true, false) {
                match segment {
                    Segment::SpecialToken(id) => tokens.push(id.into()),
                    Segment::Text { text, .. } => {
                        spans.clear();
                        pipeline.get_pre_tokenizer().pre_tokenize(
                            text,
                            &mut splitting,
                            &mut spans,
                        )?;
                        let words =
                            spans.iter().map(|span| text[span.range()].replace(missing, ""));
                        for word in words.filter(|word| !word.is_empty()) {
                            model.tokenize_pipeline(&word, &mut merging, &mut tokens)?;
                        }
                    }
                }
            }
        }
        Ok(tokens)
    }
}
