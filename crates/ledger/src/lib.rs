//! What each worker is busy with: running requests, the KV blocks that they occupy, and the prefill
//! that is still to be done.
//!
//! Callers report totals, never increments, so the books cannot depend on how an engine cut its
//! stream. All sums are integers, and return exactly to zero.
//!
//! ```
//! use warmlane_ledger::warmlane_core::{BlockSize, EngineKind, Layout, Namespace, Slot, View};
//! use warmlane_ledger::{Entry, Ledger};
//!
//! let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
//! let prompt = View::of_tokens(layout, &[7; 16], Namespace::BASE);
//! let worker = Slot::new(0);
//!
//! let mut ledger = Ledger::new();
//! let booking = ledger.book(Entry::new(worker, &prompt).prefill_tokens(16));
//! assert_eq!(ledger.load(worker).blocks, 1.0);
//!
//! ledger.release_prefill(booking);
//! ledger.output(booking, 0, 48);
//! assert_eq!(ledger.load(worker).blocks, 4.0);
//!
//! ledger.free(booking);
//! assert_eq!(ledger.load(worker), Default::default());
//! ```

mod ledger;
mod private;
mod trie;

pub use ledger::{BookingId, Entry, Ledger, Load};
pub use private::MAX_CHOICES;
pub use warmlane_core;
