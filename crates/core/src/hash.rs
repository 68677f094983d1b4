//! The router's own block hashes.
//!
//! Engines hash blocks in ways that differ by release and by setting, so the router treats their
//! hashes as opaque and computes its own from token ids. These values are stored in snapshots and
//! sent between replicas: changing how they are computed changes those formats.

use std::fmt;
use std::num::NonZeroU32;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// How many tokens an engine keeps in one block of its KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockSize(NonZeroU32);

impl BlockSize {
    /// 16 tokens: vLLM's default, and the size used for engines that state none.
    pub const DEFAULT: Self = Self(NonZeroU32::new(16).unwrap());

    /// A size of `tokens`, unless that is zero.
    pub const fn new(tokens: u32) -> Option<Self> {
        match NonZeroU32::new(tokens) {
            Some(tokens) => Some(Self(tokens)),
            None => None,
        }
    }

    /// The size in tokens.
    pub const fn get(self) -> u32 {
        self.0.get()
    }
}

impl fmt::Display for BlockSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The part of a cache that a request may share: equal tokens match only under the same LoRA
/// adapter and the same cache salt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Namespace(u64);

impl Namespace {
    /// The base model, unsalted.
    pub const BASE: Self = Self(0);

    /// The namespace of an adapter and a salt. An empty name counts as none.
    pub fn new(lora: Option<&str>, salt: Option<&str>) -> Self {
        let hash = |name: Option<&str>, seed: u64| match name {
            None | Some("") => 0,
            Some(name) => xxh3_64_with_seed(name.as_bytes(), seed),
        };
        Self(hash(lora, 1) ^ hash(salt, 2))
    }

    /// The parent of every first block in this namespace.
    pub const fn root(self) -> BlockHash {
        BlockHash(self.0)
    }
}

/// The hash of one block's own tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContentHash(u64);

impl ContentHash {
    /// Hashes a block.
    #[inline]
    pub fn of(tokens: &[u32]) -> Self {
        if cfg!(target_endian = "little") {
            Self(xxh3_64(bytemuck::cast_slice(tokens)))
        } else {
            Self(xxh3_64(&tokens.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<u8>>()))
        }
    }

    /// Marks a block that depends on more than its tokens, such as an image, so that it matches no
    /// plain text.
    #[must_use]
    pub fn keyed(self, key: &[u8]) -> Self {
        Self(xxh3_64_with_seed(key, self.0))
    }

    /// Wraps a hash computed elsewhere, such as a trace's id for a block.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The hash as a number.
    pub const fn to_bits(self) -> u64 {
        self.0
    }
}

/// The hash of a block with everything before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockHash(u64);

impl BlockHash {
    /// The hash of the block that follows this one and holds `content`.
    #[inline]
    #[must_use]
    pub const fn child(self, content: ContentHash) -> Self {
        // Cheap on purpose: the index chains under its lock, and the content is already well mixed.
        let mixed = (self.0.rotate_left(23) ^ content.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self((mixed ^ (mixed >> 32)).wrapping_add(0x2545_f491_4f6c_dd1d))
    }

    /// Wraps a hash that [`to_bits`](Self::to_bits) gave.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The hash as a number.
    pub const fn to_bits(self) -> u64 {
        self.0
    }
}

/// The chained hash of each full block of `tokens`.
pub fn hash_blocks(tokens: &[u32], size: BlockSize, namespace: Namespace) -> Vec<BlockHash> {
    let mut hashes = Vec::new();
    extend_hashes(&mut hashes, namespace.root(), tokens, size);
    hashes
}

/// Appends the chained hash of each full block of `tokens`, which follow the block `parent`.
pub fn extend_hashes(
    hashes: &mut Vec<BlockHash>,
    mut parent: BlockHash,
    tokens: &[u32],
    size: BlockSize,
) {
    hashes.extend(tokens.chunks_exact(size.get() as usize).map(|block| {
        parent = parent.child(ContentHash::of(block));
        parent
    }));
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const TWO: BlockSize = BlockSize::new(2).unwrap();

    #[test]
    fn order_repetition_and_namespace_all_change_a_hash() {
        let last = |tokens: &[u32], namespace| *hash_blocks(tokens, TWO, namespace).last().unwrap();
        let hashes = [
            last(&[1, 2], Namespace::BASE),
            last(&[1, 2, 1, 2], Namespace::BASE),
            last(&[1, 2, 3, 4], Namespace::BASE),
            last(&[3, 4, 1, 2], Namespace::BASE),
            last(&[1, 2], Namespace::new(Some("x"), None)),
            last(&[1, 2], Namespace::new(None, Some("x"))),
            last(&[1, 2], Namespace::new(Some("x"), Some("x"))),
        ];
        assert_eq!(hashes.iter().collect::<HashSet<_>>().len(), hashes.len());
        assert_eq!(Namespace::new(Some(""), Some("")), Namespace::BASE);
    }

    #[test]
    fn hashing_in_two_parts_equals_hashing_at_once() {
        let tokens: Vec<u32> = (0..11).collect();
        let mut hashes = hash_blocks(&tokens[..4], TWO, Namespace::BASE);
        let parent = hashes[1];
        extend_hashes(&mut hashes, parent, &tokens[4..], TWO);
        assert_eq!(hashes, hash_blocks(&tokens, TWO, Namespace::BASE));
    }
}
