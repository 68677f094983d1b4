//! A model of an LLM engine, served over real sockets or run on virtual time.

mod engine;
mod profile;
#[cfg(feature = "server")]
mod server;

pub use profile::{Profile, ProfileError};
#[cfg(feature = "server")]
pub use server::{Faults, Received, ServerConfig, SimServer, Stall, Stats};
