//! The router as another program embeds it, over simulated engines.

mod embedding;
mod membership;
mod restart;
mod support;
