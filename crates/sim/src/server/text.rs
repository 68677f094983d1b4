//! What the simulated model says.

use std::ops::Range;

/// The model says these words over and over, a word a token. Choice `n` begins at word `n`.
const WORDS: [&str; 24] = [
    "This",
    "reply",
    "comes",
    "from",
    "a",
    "simulated",
    "engine,",
    "which",
    "keeps",
    "real",
    "prefix",
    "caches",
    "and",
    "takes",
    "plausible",
    "time,",
    "but",
    "has",
    "no",
    "model",
    "to",
    "answer",
    "your",
    "question.",
];

/// The token id of the first word.
const FIRST_ID: u32 = 100;

fn words(choice: usize, tokens: Range<u32>) -> impl Iterator<Item = usize> {
    tokens.map(move |token| (choice + token as usize) % WORDS.len())
}

pub(super) fn token_ids(choice: usize, tokens: Range<u32>) -> impl Iterator<Item = u32> {
    words(choice, tokens).map(|word| FIRST_ID + word as u32)
}

pub(super) fn text(choice: usize, tokens: Range<u32>) -> String {
    let spaces = tokens.clone().map(|token| if token == 0 { "" } else { " " });
    spaces.zip(words(choice, tokens)).flat_map(|(space, word)| [space, WORDS[word]]).collect()
}

/// The text of output tokens. The model has no other words, so other ids wrap around to them.
pub(super) fn detokenize(ids: &[u32]) -> String {
    let word = |id: &u32| WORDS[id.wrapping_sub(FIRST_ID) as usize % WORDS.len()];
    ids.iter().map(word).collect::<Vec<_>>().join(" ")
}
