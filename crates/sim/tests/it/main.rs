//! The simulator as its users see it.

mod files;
mod replay;
#[cfg(feature = "server")]
mod server;
