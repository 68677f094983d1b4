//! The decoder against recorded and made-up bytes, and the follower against loopback sockets.

mod bad_peers;
mod corrupt;
mod dialects;
mod engine;
mod fixtures;
mod following;
mod groups;
mod prediction;
mod recorder;
