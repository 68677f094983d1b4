//! Finds which worker holds how much of a prompt's prefix in its KV cache.

mod approximate;
mod exact;
mod index;
mod overlaps;
mod segment;

pub use approximate::ApproximateIndex;
pub use exact::RunIndex;
pub use index::{Applied, CacheIndex};
pub use overlaps::Overlaps;
pub use segment::{ImportError, Segment};
