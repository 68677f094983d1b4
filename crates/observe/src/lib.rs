//! What the router did and why: log rows, a store of recent decisions, and metrics.
//!
//! The routing host reports to an [`Observer`]. [`Recorder`] is the one that the router uses; it
//! writes each decision to the log, keeps it for the admin API, and counts it. [`logs`] reads
//! the log back.
//!
//! ```
//! use std::sync::Arc;
//!
//! use warmlane_core::{Decision, PoolRole, RequestId, Scorecard, Slot, Target};
//! use warmlane_observe::{Decided, Observation, Observer, Recorder};
//!
//! let mut scorecard = Scorecard::new("example", &["overlap_blocks"], 1);
//! scorecard.push(Slot::new(0), &[3.0], 1.5);
//! let roster = Arc::from([Some(Target::new("a", 0))]);
//! let id = RequestId::new("r1");
//! let decision = Decision::new(id, PoolRole::Aggregated, 64, scorecard, 0, roster).unwrap();
//!
//! let recorder = Recorder::new();
//! recorder.observe(Observation::Decided(Decided::new(Arc::new(decision))));
//!
//! let story = recorder.store().find("r1");
//! assert_eq!(story.decisions[0].decision.winner().worker(), "a");
//! ```

mod json;
pub mod logs;
mod metrics;
mod observer;
mod recorder;
mod rows;
mod store;

pub use json::DecisionJson;
pub use metrics::{Gauges, Metrics};
pub use observer::{CachedTokens, Decided, Ended, Observation, Observer, Outcome};
pub use recorder::Recorder;
pub use rows::{log_decision, log_ending};
pub use store::{DecisionStore, Story};
