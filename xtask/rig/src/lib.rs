//! Drives the `warmlane` binary from outside, as its users do: real processes and real sockets.
//!
//! Each program in `src/bin` is one check or benchmark, and takes the binary's path as its first
//! argument. Process figures come from `/proc`, so they need Linux.
//!
//! ```no_run
//! use warmlane_rig::{Binary, Client, Request};
//!
//! # async fn check() -> anyhow::Result<()> {
//! let (binary, _other_arguments) = Binary::from_args()?;
//! let engine = binary.engine(&["--speedup", "10"]).await?;
//! let router = binary.router(&[engine.url()], &["--policy", "round-robin"]).await?;
//! router.wait_healthy(1).await?;
//!
//! let reply = Client::new(router.public()).send(&Request::chat("Hello", 8)).await?;
//! assert!(reply.is_complete_stream());
//! println!("{:?} to the first token; {:?}", reply.first_token, router.process().usage()?);
//! # Ok(())
//! # }
//! ```

mod client;
mod process;
mod servers;
mod text;
mod timing;
mod usage;
mod verdict;

pub use client::{Client, Reply, Request};
pub use process::Process;
pub use servers::{Binary, Engine, Router};
pub use text::prose;
pub use timing::{PATIENCE, Timings, until};
pub use usage::{MIB, Usage, allow_many_descriptors};
pub use verdict::Verdict;

/// The model that `sim-engine` serves by default.
pub const MODEL: &str = "warmlane/builtin";
