//! The indexes through their public API.

mod approximate;
mod events;
mod memory;
mod oracle;
mod random;
mod slices;
mod snapshots;
mod support;
