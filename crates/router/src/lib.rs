//! The whole router as a library: it discovers and probes workers, follows their cache events, loads
//! their tokenizers, restores its index, and serves the same two ports as the `warmlane` binary.
//!
//! A [`Builder`] takes workers, a [`Policy`], [`Observer`]s and a state folder, and starts a
//! [`Router`]. While it runs, each [`WorkerSource`] changes its workers by [`Update`]s.
//!
//! ```
//! use warmlane_router::{Router, State, Update};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let router = Router::builder().workers(["127.0.0.1:1,name=a".parse()?]).start()?;
//!
//! let pods = router.source("pods");
//! pods.apply([Update::Add("127.0.0.1:2,name=b".parse()?), Update::NotReady("b".into())])?;
//! assert_eq!(router.workers()[1].state, State::NotReady);
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! let stop_at_once = async {};
//! router.serve(listener, stop_at_once).await;
//! # Ok(())
//! # }
//! ```
//!
//! The router logs through `tracing`, and installs no subscriber and no signal handler. The default
//! feature `nats` lets several routers share their load and indexes.

mod builder;
mod examination;
mod membership;
mod rank;
mod router;
mod services;
mod supervisor;
mod task;
mod tokenizers;

pub use builder::Builder;
pub use examination::Finding;
pub use membership::{Update, UpdateError, WorkerSource};
pub use router::Router;
pub use tokenizers::TokenizerConfig;
pub use warmlane_core::{PoolRole, Scorecard};
pub use warmlane_engines::{EnginesConfig, ReplyAccess};
pub use warmlane_fleet::{Report, State, WorkerSpec};
pub use warmlane_frontend::{
    Access, ApiConfig, ApiConfigError, Choice, Chooser, Cores, InvalidTenantName, Limits,
    ReplyWatch, Tenant, Terms, TraceContext, Verdict, axum,
};
pub use warmlane_host::SkipRule;
pub use warmlane_observe::{Observation, Observer, Subject};
#[cfg(feature = "nats")]
pub use warmlane_replica::NatsConfig;
pub use warmlane_scheduler::{Candidate, Context, Policy, PoolConfig};
pub use {warmlane_core, warmlane_fleet, warmlane_observe, warmlane_scheduler};
