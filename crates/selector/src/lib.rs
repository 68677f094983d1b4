//! Routing policies as pure functions: candidates in, a winner and every candidate's cost terms
//! out.
//!
//! Nothing here has a clock, a lock or a random generator; [`select`] takes its randomness as an
//! argument. A policy of your own needs one method:
//!
//! ```
//! use warmlane_selector::warmlane_core::{BlockSize, Scorecard, Slot};
//! use warmlane_selector::{Candidate, Context, Policy, select};
//!
//! /// Sends each request to where the least of it is left to compute.
//! struct Warmest;
//!
//! impl Policy for Warmest {
//!     fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
//!         let terms = &["overlap_blocks", "cost_uncached"];
//!         let mut card = Scorecard::new("warmest", terms, candidates.len());
//!         for one in candidates {
//!             let cost = f64::from(one.uncached_tokens());
//!             card.push(one.slot, &[context.blocks(one.device_tokens), cost], cost);
//!         }
//!         card
//!     }
//! }
//!
//! let cold = Candidate::new(Slot::new(0), 160);
//! let mut warm = Candidate::new(Slot::new(1), 160);
//! warm.device_tokens = 128;
//!
//! let context = Context::new(BlockSize::DEFAULT);
//! let (card, winner) = select(&Warmest, &context, &[cold, warm], 0.5).unwrap();
//! assert_eq!(card.row(winner).slot(), Slot::new(1));
//! assert_eq!(card.row(winner).term("overlap_blocks"), Some(8.0));
//! ```

mod candidate;
mod filter;
mod pick;
mod policies;
mod policy;
mod timing;

pub use candidate::{Candidate, Context};
pub use filter::Filter;
pub use pick::select;
pub use policies::{DEFAULT_POLICY, POLICY_NAMES, Settings, policy_named};
pub use policy::{Habits, Policy, QueueOrder, UnknownOrder};
pub use timing::Timing;
pub use warmlane_core;
