//! Finds which worker holds how much of a prompt's prefix in its KV cache.
//!
//! [`RunIndex`] is exact, and follows the events that engines publish. [`ApproximateIndex`] needs
//! no events: it remembers the prompts that each worker was sent. Neither has a lock, a clock or a
//! runtime.
//!
//! ```
//! use warmlane_indexer::warmlane_core::{
//!     BlockSize, CacheEvent, ContentHash, EngineHash, Namespace, Parent, Repeat, Slot, Tier,
//!     hash_blocks,
//! };
//! use warmlane_indexer::{CacheIndex, Overlaps, RunIndex};
//!
//! // The worker in slot 1 announces two blocks of two tokens, under ids of its own.
//! let stored = CacheEvent::Stored {
//!     tier: Tier::Device,
//!     parent: Parent::Root(Namespace::BASE),
//!     blocks: vec![
//!         (EngineHash::from_bits(70), ContentHash::of(&[1, 2])),
//!         (EngineHash::from_bits(71), ContentHash::of(&[3, 4])),
//!     ],
//!     repeat: Repeat::AddsCopy,
//! };
//! let mut index = RunIndex::new();
//! index.apply(Slot::new(1), &[stored]);
//!
//! let prompt = hash_blocks(&[1, 2, 3, 4, 5, 6], BlockSize::new(2).unwrap(), Namespace::BASE);
//! let mut overlaps = Overlaps::default();
//! index.lookup(&prompt, &mut overlaps);
//! assert_eq!(overlaps.device(), [0, 2]);
//! ```

mod approximate;
mod exact;
mod index;
mod overlaps;
mod runs;
mod segment;

pub use approximate::ApproximateIndex;
pub use exact::{Export, Import, RunIndex};
pub use index::{Applied, CacheIndex, Garbage, Step};
pub use overlaps::Overlaps;
pub use segment::{ImportError, Segment};
pub use warmlane_core;
