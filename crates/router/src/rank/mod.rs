//! Keeps each rank's index filled: from a snapshot, from its engine's events, and with the load that
//! other routers have put on it.

mod feed;
mod follower;
mod pause;
#[cfg(feature = "nats")]
mod peers;
mod replication;
mod restore;
mod saver;

pub(crate) use self::follower::Follower;
pub(crate) use self::replication::{Replication, ReplicationConfig};
