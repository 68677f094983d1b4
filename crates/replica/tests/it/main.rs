//! Replicas on a virtual network, the formats, and the state folder.

mod chaos;
mod cluster;
#[cfg(feature = "nats")]
mod config;
mod formats;
mod load;
mod media;
mod state_dir;
