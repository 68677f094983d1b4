//! Which workers exist, how healthy they are, and what keeps cache routing from working on them.
//!
//! The fleet does no I/O. Whoever talks to the engines tells it what they found ([`Facts`]), how
//! probes and requests went ([`Signal`], [`Evidence`]) and what the event streams said ([`Rank`]).
//! It keeps each model's schedulers in step with that, and turns it into [`Problem`]s.
//!
//! ```
//! use warmlane_core::EngineKind;
//! use warmlane_fleet::{Facts, Fleet, ModelCard, Signal, State};
//! use warmlane_scheduler::{PoolConfig, Scheduler};
//! use warmlane_selector::{Settings, policy_named};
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
//! fleet.signal(&worker, Signal::ProbePassed);
//! assert_eq!(worker.state(), State::Healthy);
//! assert!(fleet.route(Some("small"))?.pools().can_serve());
//! # Ok(())
//! # }
//! ```

mod address;
mod catalog;
mod diagnosis;
mod facts;
mod fleet;
mod health;
mod monitor;
mod pools;
mod problem;
mod rank;
mod spec;
mod tally;
mod worker;

pub use address::Address;
pub use catalog::{Route, RouteError};
pub use facts::{EventSocket, Facts, ModelCard, RankFacts};
pub use fleet::{AddError, Fleet};
pub use health::{Signal, State};
pub use monitor::{Evidence, Monitor, Usage};
pub use pools::Pools;
pub use problem::{Code, Problem};
pub use rank::{EventCounts, Rank, StreamNews};
pub use spec::{SpecError, WorkerSpec};
pub use worker::{Report, Worker};
