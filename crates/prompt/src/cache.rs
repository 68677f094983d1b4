//! Remembers how far each conversation has been tokenized and hashed.
//!
//! A prompt is cut into pieces at the special tokens between its messages. An entry belongs to one
//! piece after one history. It holds the hashes of the blocks that the piece completes, and the
//! token ids left over for the next block: all that is needed to go on from there.

use std::hash::BuildHasher;
use std::mem;

use foldhash::HashMap;
use parking_lot::Mutex;
use warmlane_core::{BlockHash, BlockSize, Namespace, extend_hashes};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::draft::BYTES_PER_TOKEN;
use crate::encoder::Encoder;
use crate::{Effort, PromptError};

/// Shorter pieces are joined to the next: encoding them costs no more than remembering them.
const MIN_PIECE_BYTES: usize = 128;

/// Under a freak block size every entry would copy the whole prompt.
const MAX_LEFTOVER_IDS: usize = 8192;

/// The most text that is encoded ahead at once. It bounds the ids that wait to be hashed.
const MAX_AHEAD_BYTES: usize = 1 << 20;

/// What an entry takes beside its hashes and ids: a half-empty table's slots, and two allocations.
const ENTRY_BYTES: usize = 2 * size_of::<(u128, Entry)>() + 48;

/// Block hashes in the making.
pub(crate) struct Chain {
    size: BlockSize,
    root: BlockHash,
    /// No more text is added once the chain is known to be longer than this.
    max_tokens: usize,
    is_cut: bool,
    pub(crate) hashes: Vec<BlockHash>,
    /// The ids after the last full block.
    pub(crate) leftover: Vec<u32>,
}

impl Chain {
    pub(crate) fn new(size: BlockSize, namespace: Namespace, max_tokens: usize) -> Self {
        let root = namespace.root();
        Self { size, root, max_tokens, is_cut: false, hashes: Vec::new(), leftover: Vec::new() }
    }

    /// Whether the chain, with any text that was left out of it, is longer than it may be.
    pub(crate) fn is_too_long(&self) -> bool {
        self.is_cut || self.tokens() > self.max_tokens
    }

    /// Adds the ids of `text` to `leftover`, unless they are far too many.
    pub(crate) fn encode(&mut self, encoder: &Encoder, text: &str) -> Result<(), PromptError> {
        let room = self.max_tokens.saturating_sub(self.tokens());
        self.is_cut = self.is_too_long() || encoder.is_far_past(text, room)?;
        if self.is_cut { Ok(()) } else { encoder.encode_into(text, &mut self.leftover) }
    }

    /// The ids of the first of `pieces`, if other threads can help with them. It stops at about the
    /// room that the chain has left.
    fn encode_ahead(
        &self,
        encoder: &Encoder,
        pieces: &[&str],
        threads: usize,
    ) -> Vec<Result<Vec<u32>, PromptError>> {
        let room = self.max_tokens.saturating_sub(self.tokens());
        let mut bytes_left = room.saturating_mul(BYTES_PER_TOKEN).min(MAX_AHEAD_BYTES);
        let fits = |piece: &&&str| {
            bytes_left.checked_sub(piece.len()).map(|left| bytes_left = left).is_some()
        };
        match pieces.iter().take_while(fits).count() {
            count @ 2.. if threads > 1 => encoder.encode_each(&pieces[..count], threads),
            _ => Vec::new(),
        }
    }

    /// The hash that the next block descends from.
    fn parent(&self) -> BlockHash {
        self.hashes.last().copied().unwrap_or(self.root)
    }

    /// Hashes every block that `leftover` has come to fill.
    pub(crate) fn hash_full_blocks(&mut self) {
        let parent = self.parent();
        extend_hashes(&mut self.hashes, parent, &self.leftover, self.size);
        let spare = self.leftover.len() % self.size.get() as usize;
        self.leftover.drain(..self.leftover.len() - spare);
    }

    pub(crate) fn tokens(&self) -> usize {
        self.hashes.len() * self.size.get() as usize + self.leftover.len()
    }
}

struct Entry {
    hashes: Box<[BlockHash]>,
    leftover: Box<[u32]>,
}

impl Entry {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + size_of_val(&*self.hashes) + size_of_val(&*self.leftover)
    }

    fn extend(&self, chain: &mut Chain) {
        chain.hashes.extend_from_slice(&self.hashes);
        chain.leftover.clear();
        chain.leftover.extend_from_slice(&self.leftover);
    }
}

/// Entries in two generations of half the budget each. When the young one is full the old one is
/// dropped, and an entry that is used moves to the young one: nearly LRU, with no list to keep.
#[derive(Default)]
struct Generations {
    young: HashMap<u128, Entry>,
    young_bytes: usize,
    old: HashMap<u128, Entry>,
}

pub(crate) struct Cache {
    generations: Mutex<Generations>,
    generation_bytes: usize,
    /// Random, so that no client can aim a prompt at another's entry.
    seed: u64,
}

impl Cache {
    pub(crate) fn new(bytes: usize) -> Self {
        let seed = std::hash::RandomState::new().hash_one(0);
        Self { generations: Mutex::default(), generation_bytes: bytes / 2, seed }
    }

    /// Adds the tokens of `text` to `chain`, until that is too long.
    pub(crate) fn extend(
        &self,
        chain: &mut Chain,
        encoder: &Encoder,
        text: &str,
        effort: Effort,
    ) -> Result<(), PromptError> {
        let is_cached = self.generation_bytes > 0 && chain.leftover.len() <= MAX_LEFTOVER_IDS;
        let mut key = if is_cached { self.first_key(chain, encoder) } else { 0 };
        let pieces = Vec::from_iter(encoder.pieces(text, MIN_PIECE_BYTES));
        let (mut bytes_left, mut encoded_ahead) = (text.len(), Vec::new().into_iter());
        for (at, piece) in pieces.iter().enumerate() {
            if chain.is_too_long() {
                break;
            }
            bytes_left -= piece.len();
            let worth_keeping = is_cached && piece.len() >= MIN_PIECE_BYTES;
            if worth_keeping {
                key = self.key_after(key, piece);
            }
            if encoded_ahead.len() == 0 {
                if worth_keeping && self.recall(key, chain) {
                    continue;
                }
                // A key stands for all that came before, so what follows a new piece is new too.
                effort.allow(piece.len() + bytes_left)?;
                encoded_ahead =
                    chain.encode_ahead(encoder, &pieces[at..], effort.threads).into_iter();
            }
            let known = chain.hashes.len();
            match encoded_ahead.next() {
                Some(ids) => chain.leftover.extend(ids?),
                None => chain.encode(encoder, piece)?,
            }
            chain.hash_full_blocks();
            if worth_keeping && !chain.is_cut && chain.leftover.len() <= MAX_LEFTOVER_IDS {
                let hashes = chain.hashes[known..].into();
                self.keep(key, Entry { hashes, leftover: chain.leftover.as_slice().into() });
            }
        }
        Ok(())
    }

    /// Stands for all that decides the hashes of the text that is added to `chain` next.
    fn first_key(&self, chain: &Chain, encoder: &Encoder) -> u128 {
        let mut state = Vec::from(chain.parent().to_bits().to_le_bytes());
        let numbers = [chain.size.get(), encoder.splitting() as u32];
        state.extend(numbers.iter().chain(&chain.leftover).flat_map(|number| number.to_le_bytes()));
        xxh3_128_with_seed(&state, self.seed)
    }

    fn key_after(&self, history: u128, piece: &str) -> u128 {
        let piece = xxh3_128_with_seed(piece.as_bytes(), self.seed);
        xxh3_128_with_seed([history.to_le_bytes(), piece.to_le_bytes()].as_flattened(), self.seed)
    }

    fn recall(&self, key: u128, chain: &mut Chain) -> bool {
        let mut generations = self.generations.lock();
        if let Some(entry) = generations.young.get(&key) {
            entry.extend(chain);
            return true;
        }
        let Some(entry) = generations.old.remove(&key) else { return false };
        drop(generations);
        entry.extend(chain);
        self.keep(key, entry);
        true
    }

    fn keep(&self, key: u128, entry: Entry) {
        let bytes = entry.bytes();
        if bytes > self.generation_bytes {
            return;
        }
        let mut generations = self.generations.lock();
        let evicted = (generations.young_bytes + bytes > self.generation_bytes).then(|| {
            generations.young_bytes = 0;
            let young = mem::take(&mut generations.young);
            mem::replace(&mut generations.old, young)
        });
        generations.young_bytes += bytes;
        generations.young.insert(key, entry);
        drop(generations);
        // Thousands of entries are freed here, where no other request waits for it.
        drop(evicted);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::builtin;

    fn see(cache: &Cache, messages: impl IntoIterator<Item = usize>) {
        let message = |n| format!("<|im_start|>{}", format!("message {n} ").repeat(20));
        let text: String = messages.into_iter().map(message).collect();
        let mut chain = Chain::new(BlockSize::DEFAULT, Namespace::BASE, usize::MAX);
        cache.extend(&mut chain, &builtin::encoders().usual, &text, Effort::DEFAULT).unwrap();
    }

    fn keys(cache: &Cache) -> Vec<u128> {
        let Generations { young, old, .. } = &*cache.generations.lock();
        young.keys().chain(old.keys()).copied().collect()
    }

    #[test]
    fn each_message_is_stored_once_whatever_follows_it() {
        let cache = Cache::new(1 << 20);
        see(&cache, [1, 2, 3]);
        let bytes = cache.generations.lock().young_bytes;
        see(&cache, [1, 2]);
        assert_eq!(
            cache.generations.lock().young_bytes,
            bytes,
            "a known history was encoded again"
        );
        see(&cache, [1, 2, 4]);
        assert_eq!(keys(&cache).len(), 4);
    }

    #[test]
    fn a_conversation_is_encoded_no_further_than_the_message_that_passes_the_bound() {
        let text = format!("<|im_start|>{}", " the".repeat(99)).repeat(1000);
        let mut chain = Chain::new(BlockSize::DEFAULT, Namespace::BASE, 250);
        Cache::new(0)
            .extend(&mut chain, &builtin::encoders().usual, &text, Effort::DEFAULT)
            .unwrap();
        assert_eq!((chain.tokens(), chain.is_too_long()), (300, true));
    }

    #[test]
    fn it_keeps_to_its_budget_and_keeps_what_is_in_use() {
        let cache = Cache::new(10_000);
        see(&cache, [0]);
        let popular = keys(&cache)[0];
        for n in 1..300 {
            see(&cache, [n]);
            assert!(keys(&cache).contains(&popular));
            see(&cache, [0]);
            let Generations { young, old, .. } = &*cache.generations.lock();
            assert!(young.values().chain(old.values()).map(Entry::bytes).sum::<usize>() <= 10_000);
        }
    }
}
