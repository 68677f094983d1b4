//! A small byte-level BPE and a ChatML template that need no files.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use serde_json::{Map, Value, json};

use crate::config::{Config, DEFAULT_TEMPLATE};
use crate::encoder::{Encoders, byte_char};

/// The model name that [`locate`](crate::locate) resolves to
/// [`Tokenizer::builtin`](crate::Tokenizer::builtin), and that simulated engines serve.
pub const BUILTIN_MODEL: &str = "warmlane/builtin";

/// Parts of words that become one token each, and then words that do, with the space before them.
const FRAGMENTS: &str = include_str!("fragments.txt");
const WORDS: &str = include_str!("words.txt");

const SPECIAL_TOKENS: [(&str, &str); 3] =
    [("pad_token", "<|endoftext|>"), ("bos_token", "<|im_start|>"), ("eos_token", "<|im_end|>")];

pub(crate) fn config() -> Config {
    Config {
        templates: [(DEFAULT_TEMPLATE.into(), include_str!("template.jinja").into())].into(),
        special_tokens: SPECIAL_TOKENS.map(|(name, text)| (name.into(), text.into())).into(),
        ..Config::default()
    }
}

pub(crate) fn encoders() -> Arc<Encoders> {
    static ENCODERS: LazyLock<Arc<Encoders>> = LazyLock::new(|| {
        Arc::new(Encoders::load(&tokenizer_json(), &config()).expect("the built-in one is valid"))
    });
    Arc::clone(&ENCODERS)
}

fn tokenizer_json() -> String {
    let mut vocabulary = Vocabulary::of_bytes();
    FRAGMENTS.split_whitespace().for_each(|fragment| vocabulary.learn(fragment));
    WORDS.split_whitespace().for_each(|word| vocabulary.learn(&format!(" {word}")));
    // Any other word falls into pairs of letters, at worst.
    for second in 'a'..='z' {
        vocabulary.learn(&format!(" {}", second.to_ascii_uppercase()));
        for first in ('a'..='z').chain([' ']) {
            vocabulary.learn(&format!("{first}{second}"));
        }
    }

    let Vocabulary { tokens, merges, .. } = vocabulary;
    let merges: Vec<_> = merges.iter().map(|&(a, b)| [&tokens[a], &tokens[b]]).collect();
    let vocab: Map<_, _> =
        tokens.iter().cloned().zip((0..).map(|id: u32| Value::from(id))).collect();
    json!({
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false },
        "model": { "type": "BPE", "vocab": vocab, "merges": merges },
    })
    .to_string()
}

/// A token's id is its place in `tokens`. Each merge makes the next token after the 256 bytes.
struct Vocabulary {
    tokens: Vec<String>,
    merges: Vec<(usize, usize)>,
    merged: HashMap<(usize, usize), usize>,
}

impl Vocabulary {
    fn of_bytes() -> Self {
        let tokens = (0..=u8::MAX).map(|byte| byte_char(byte).to_string()).collect();
        Self { tokens, merges: Vec::new(), merged: HashMap::default() }
    }

    /// Encodes `word` with the merges so far, adding more wherever they leave it in several parts.
    fn learn(&mut self, word: &str) {
        let mut parts: Vec<usize> = word.bytes().map(usize::from).collect();
        while let [first, second, ..] = parts[..] {
            let known = parts.windows(2).enumerate().filter_map(|(place, pair)| {
                self.merged.get(&(pair[0], pair[1])).map(|&id| (id, place))
            });
            let (id, place) = known.min().unwrap_or_else(|| (self.merge(first, second), 0));
            parts[place] = id;
            parts.remove(place + 1);
        }
    }

    fn merge(&mut self, first: usize, second: usize) -> usize {
        let id = self.tokens.len();
        self.tokens.push(format!("{}{}", self.tokens[first], self.tokens[second]));
        self.merges.push((first, second));
        self.merged.insert((first, second), id);
        id
    }
}
