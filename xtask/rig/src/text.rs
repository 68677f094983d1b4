//! Made-up prompts.

const WORDS: [&str; 16] = [
    "the", "of", "and", "river", "stone", "market", "winter", "garden", "letter", "window",
    "forest", "to", "in", "morning", "paper", "was",
];

/// Exactly `bytes` of English words in an order that `seed` fixes. It needs no escaping in JSON.
pub fn prose(seed: u64, bytes: usize) -> String {
    let (mut random, mut text) = (fastrand::Rng::with_seed(seed), String::new());
    while text.len() < bytes {
        text.extend([WORDS[random.usize(..WORDS.len())], " "]);
    }
    text.truncate(bytes);
    text
}
