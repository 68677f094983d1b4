//! The router's two HTTP ports: the OpenAI and Anthropic APIs for clients, and the admin API for operators.
//!
//! A [`Frontend`] reads a request, finds its model in the fleet, has it tokenized, and gives it to
//! a host. Its routes are ordinary `axum` routers, which [`serve`] runs within stated [`Limits`].
//! A proxy that carries the bytes itself asks a [`Chooser`] instead.
//! Nothing here discovers or probes workers; `warmlane-router` adds that, and gives a whole router.
//!
//! ```
//! use std::sync::Arc;
//!
//! use warmlane_frontend::warmlane_engines::Engines;
//! use warmlane_frontend::warmlane_fleet::Fleet;
//! use warmlane_frontend::warmlane_host::Host;
//! use warmlane_frontend::warmlane_observe::Recorder;
//! use warmlane_frontend::warmlane_scheduler::{
//!     DEFAULT_POLICY, PoolConfig, Scheduler, Settings, policy_named,
//! };
//! use warmlane_frontend::{Frontend, Limits, serve};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let fleet = Arc::new(Fleet::new(|_model, role| {
//!     let policy = policy_named(DEFAULT_POLICY, &Settings::default()).unwrap();
//!     Scheduler::new(PoolConfig::new(role), policy)
//! }));
//! let recorder = Arc::new(Recorder::new());
//! let host = Host::new(Engines::default()).with_observer(recorder.clone());
//! let frontend = Arc::new(Frontend::new(fleet, Arc::new(host), recorder.clone()));
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! let stop_at_once = async {};
//! serve(listener, frontend.public_routes(), Limits::default(), recorder, stop_at_once).await;
//! # Ok(())
//! # }
//! ```

mod access;
mod admin;
mod api_config;
mod body;
mod chooser;
mod error;
mod frontend;
mod hints;
mod identity;
mod intake;
mod limits;
mod public;
mod server;
mod stored;
mod tenant;
mod visit;

pub use access::Access;
pub use api_config::{ApiConfig, ApiConfigError};
pub use chooser::{Choice, Chooser, ReplyWatch, Terms, Verdict};
pub use frontend::{Frontend, HttpHost, Membership, TokenizerState, Tokenizers, TraceContext};
pub use limits::Limits;
pub use server::{Cores, accept, serve};
pub use tenant::{InvalidTenantName, Tenant};
pub use {
    axum, http, warmlane_engines, warmlane_fleet, warmlane_host, warmlane_observe, warmlane_prompt,
    warmlane_scheduler,
};
