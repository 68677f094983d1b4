//! The words that Warmlane's crates share: who can serve a request, what a prompt and a cache
//! event are, and what a decision looks like.
//!
//! A block's hash covers everything before it, so two prompts share a hash exactly as far as they
//! share a prefix:
//!
//! ```
//! use warmlane_core::{BlockSize, Namespace, hash_blocks};
//!
//! let size = BlockSize::new(2).unwrap();
//! let first = hash_blocks(&[1, 2, 3, 4, 5], size, Namespace::BASE);
//! let second = hash_blocks(&[1, 2, 9, 4], size, Namespace::BASE);
//!
//! assert_eq!(first.len(), 2); // the partial block has no hash
//! assert_eq!(first[0], second[0]);
//! assert_ne!(first[1], second[1]);
//! ```

mod decision;
mod event;
mod hash;
mod ids;
mod prompt;

pub use decision::{Decision, Roster, Row, Scorecard};
pub use event::{CacheEvent, EngineHash, Parent, Repeat, Tier};
pub use hash::{BlockHash, BlockSize, ContentHash, Namespace, extend_hashes, hash_blocks};
pub use ids::{EngineKind, PoolRole, RequestId, Slot, Target, UnknownName};
pub use prompt::{Fidelity, Layout, Prompt, View};
