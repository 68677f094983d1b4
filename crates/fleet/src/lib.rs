//! Which workers exist, how healthy they are, and what keeps cache routing from working on them.
//!
//! The fleet does no I/O. Whoever talks to the engines tells it what they found ([`Facts`]), how
//! probes and requests went ([`Fault`], [`Evidence`]) and what the event streams said ([`Rank`]).
//! It keeps each model's schedulers in step with that, and turns it into [`Problem`]s.
//!
//! ```
//! use warmlane_fleet::warmlane_core::EngineKind;
//! use warmlane_fleet::warmlane_scheduler::{PoolConfig, Scheduler, Settings, policy_named};
//! use warmlane_fleet::{Facts, Fleet, ModelCard, State};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let fleet = Fleet::new(|_model, role| {
//!     let policy = policy_named("linear", &Settings::default()).unwrap();
//!     Scheduler::new(PoolConfig::new(role), policy)
//! });
//! let worker = fleet.add("localhost:8000,name=a".parse()?)?;
//! assert_eq!(worker.state(), State::Starting);
//!
//! fleet.enrol(&worker, Facts::new(EngineKind::Generic, vec![ModelCard::new("small")]));
//! fleet.probed(&worker, Ok(()));
//! assert_eq!(worker.state(), State::Healthy);
//! assert!(fleet.route(Some("small"))?.pools().can_serve());
//! # Ok(())
//! # }
//! ```

mod address;
mod catalog;
mod diagnosis;
mod ejection;
mod facts;
mod fault;
mod fleet;
mod health;
mod monitor;
mod outlier;
mod pools;
mod problem;
mod rank;
mod report;
mod spec;
mod window;
mod worker;

pub use address::Address;
pub use catalog::{Route, RouteError};
pub use facts::{EventSocket, Facts, ModelCard, RankFacts};
pub use fault::{Cause, Fault};
pub use fleet::{AddError, Fleet};
pub use health::{Signal, State};
pub use monitor::{Attempt, Evidence, Monitor, Usage};
pub use pools::Pools;
pub use problem::{Code, Problem};
pub use rank::{EventCounts, Rank, StreamNews};
pub use report::Report;
pub use spec::{SpecError, WorkerSpec};
pub use worker::Worker;
pub use {warmlane_core, warmlane_scheduler};
