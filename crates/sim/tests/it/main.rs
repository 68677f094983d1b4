//! The simulator as its users see it.

#[cfg(feature = "server")]
mod server;
