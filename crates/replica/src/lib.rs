//! Lets several routers act as one, and lets one restart with its index.
//!
//! A [`Replica`] tells the others of this router's bookings, and books theirs here. It has no
//! socket and no clock; a [`Link`] drives it over NATS. A [`Snapshot`] is one rank's index, which a
//! [`StateDir`] keeps on disk and a link fetches from a peer.
//!
//! ```
//! use std::sync::Arc;
//! use std::time::Duration;
//!
//! use warmlane_replica::Replica;
//! use warmlane_replica::warmlane_core::{
//!     BlockSize, EngineKind, Layout, Namespace, PoolRole, RequestId, Target, View,
//! };
//! use warmlane_replica::warmlane_scheduler::{
//!     Ask, Member, PoolConfig, Scheduler, Settings, policy_named,
//! };
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let policy = policy_named("linear", &Settings::default()).unwrap();
//! let scheduler = Scheduler::new(PoolConfig::new(PoolRole::Aggregated), policy);
//! let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
//! let seat = scheduler.join(Member::new(Target::new("a", 0), layout));
//! seat.set_available(true);
//!
//! let (here, there) = (Replica::new(), Replica::new());
//! let pool = here.share(Arc::new(scheduler));
//! let prompt = View::of_tokens(layout, &[7; 40], Namespace::BASE);
//! let _placed = pool.schedule(&Ask::new(RequestId::new("1"), prompt.into())).await?;
//!
//! // One greeting and its answer tell a newcomer of all the load.
//! for (from, to) in [(&there, &here), (&here, &there)] {
//!     while let Some(message) = from.transmit(65_536, Duration::ZERO) {
//!         to.receive(&message, Duration::ZERO)?;
//!     }
//! }
//! assert_eq!(there.status().bookings, 1);
//! # Ok(())
//! # }
//! ```
//!
//! # Features
//!
//! `nats`, on by default, brings the link and its NATS client. Without it, a replica can still be
//! driven over another transport, and snapshots still be kept on disk.

mod format;
#[cfg(feature = "nats")]
mod nats;
mod snapshot;
mod state_dir;
mod sync;

pub use format::FormatError;
#[cfg(feature = "nats")]
pub use nats::{ConfigError, FetchError, Link, NatsConfig};
pub use snapshot::Snapshot;
pub use state_dir::{StateDir, StateError};
pub use sync::{Attachment, LocalRank, Replica, Status};
pub use {warmlane_core, warmlane_scheduler};
