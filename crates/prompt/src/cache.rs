//! Remembers how far each conversation has been tokenized and hashed.
//!
//! A prompt is cut into pieces at the special tokens between its messages. An entry holds what one
//! piece adds to one chain. [Bookmarks](crate::bookmark) share the entries' budget.

use std::hash::BuildHasher;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::bookmark::Bookmark;
use crate::chain::{Chain, Stretch};
use crate::encoder::Encoder;
use crate::{Effort, PromptError};

/// Shorter pieces are joined to the next: encoding them costs no more than remembering them.
pub(crate) const MIN_PIECE_BYTES: usize = 128;

/// Under a freak block size every entry would copy the whole prompt.
const MAX_LEFTOVER_IDS: usize = 8192;

/// What an entry takes beside its hashes and ids: a half-empty table's slots, and two allocations.
const ENTRY_BYTES: usize = 2 * size_of::<(u128, Entry)>() + 48;

enum Entry {
    Piece(Stretch),
    Bookmark(Arc<Bookmark>),
}

impl Entry {
    fn bytes(&self) -> usize {
        match self {
            Self::Piece(stretch) => ENTRY_BYTES + stretch.bytes(),
            Self::Bookmark(bookmark) => ENTRY_BYTES + bookmark.bytes(),
        }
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
    pub(crate) seed: u64,
}

impl Cache {
    pub(crate) fn new(bytes: usize) -> Self {
        let seed = std::hash::RandomState::new().hash_one(0);
        Self { generations: Mutex::default(), generation_bytes: bytes / 2, seed }
    }

    /// A new cache with this one's budget.
    pub(crate) fn emptied(&self) -> Self {
        Self::new(2 * self.generation_bytes)
    }

    pub(crate) fn is_on(&self) -> bool {
        self.generation_bytes > 0
    }

    /// Adds the tokens of `text` to `chain`, until that is too long. Gives the bytes that were new.
    pub(crate) fn extend(
        &self,
        chain: &mut Chain,
        encoder: &Encoder,
        text: &str,
        effort: Effort,
    ) -> Result<usize, PromptError> {
        let pieces = Vec::from_iter(encoder.pieces(text, MIN_PIECE_BYTES));
        let (mut known_bytes, mut new_bytes) = (0, 0);
        let mut encoded_ahead = Vec::new().into_iter();
        for (at, piece) in pieces.iter().enumerate() {
            if chain.is_too_long() {
                break;
            }
            let worth_keeping = piece.len() >= MIN_PIECE_BYTES && self.can_hold(chain);
            let key = worth_keeping.then(|| self.key(chain, encoder, piece));
            if encoded_ahead.len() == 0 {
                if key.is_some_and(|key| self.recall(key, chain)) {
                    known_bytes += piece.len();
                    continue;
                }
                // A key stands for all that came before, so what follows a new piece is new too.
                effort.allow_encoding(text.len() - known_bytes)?;
                encoded_ahead =
                    chain.encode_ahead(encoder, &pieces[at..], effort.threads).into_iter();
            }
            let blocks = chain.hashes.len();
            match encoded_ahead.next() {
                Some(ids) => chain.leftover.extend(ids?),
                None => chain.encode(encoder, piece)?,
            }
            chain.hash_full_blocks();
            new_bytes += piece.len();
            if let Some(key) = key.filter(|_| !chain.is_cut && self.can_hold(chain)) {
                self.keep(key, Entry::Piece(chain.since(blocks)));
            }
        }
        Ok(new_bytes)
    }

    /// Stands for all that decides what `text` adds to `chain`.
    pub(crate) fn key(&self, chain: &Chain, encoder: &Encoder, text: &str) -> u128 {
        let mut state = Vec::with_capacity(32 + size_of_val(&*chain.leftover));
        state.extend(xxh3_128_with_seed(text.as_bytes(), self.seed).to_le_bytes());
        state.push(encoder.splitting() as u8);
        chain.describe(&mut state);
        xxh3_128_with_seed(&state, self.seed)
    }

    pub(crate) fn bookmark(&self, key: u128) -> Option<Arc<Bookmark>> {
        self.read(key, |entry| match entry {
            Entry::Bookmark(bookmark) => Some(bookmark.clone()),
            Entry::Piece(_) => None,
        })
    }

    pub(crate) fn keep_bookmark(&self, key: u128, bookmark: Bookmark) {
        self.keep(key, Entry::Bookmark(Arc::new(bookmark)));
    }

    pub(crate) fn forget(&self, key: u128) {
        let mut generations = self.generations.lock();
        generations.old.remove(&key);
        if let Some(entry) = generations.young.remove(&key) {
            generations.young_bytes -= entry.bytes();
        }
    }

    fn can_hold(&self, chain: &Chain) -> bool {
        self.is_on() && chain.leftover.len() <= MAX_LEFTOVER_IDS
    }

    /// Adds the piece under `key` to `chain`, and says whether there is one.
    fn recall(&self, key: u128, chain: &mut Chain) -> bool {
        let append = |entry: &Entry| match entry {
            Entry::Piece(stretch) => {
                chain.append(stretch);
                Some(())
            }
            Entry::Bookmark(_) => None,
        };
        self.read(key, append).is_some()
    }

    /// Reads the entry under `key`, which counts as a use.
    fn read<T>(&self, key: u128, read: impl FnOnce(&Entry) -> Option<T>) -> Option<T> {
        let mut generations = self.generations.lock();
        if let Some(entry) = generations.young.get(&key) {
            return read(entry);
        }
        let entry = generations.old.remove(&key)?;
        drop(generations);
        let found = read(&entry);
        self.keep(key, entry);
        found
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
        let replaced = generations.young.insert(key, entry);
        generations.young_bytes += bytes;
        generations.young_bytes -= replaced.as_ref().map_or(0, Entry::bytes);
        drop(generations);
        // Thousands of entries are freed here, where no other request waits for it.
        drop(evicted);
    }
}

#[cfg(test)]
mod tests {
    use warmlane_core::{BlockSize, Namespace};

    use super::*;
    use crate::builtin;

    fn see(cache: &Cache, messages: impl IntoIterator<Item = usize>) {
        let message = |n| format!("<|im_start|>{}", format!("message {n} ").repeat(20));
        let text: String = messages.into_iter().map(message).collect();
        let mut chain = Chain::new(BlockSize::DEFAULT, Namespace::BASE, usize::MAX);
        cache.extend(&mut chain, &builtin::encoders().usual, &text, Effort::default()).unwrap();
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
            .extend(&mut chain, &builtin::encoders().usual, &text, Effort::default())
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
