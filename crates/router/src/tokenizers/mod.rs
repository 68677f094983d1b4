//! Loads each model's tokenizer, and checks it against each worker's own.

mod config;
mod consensus;
mod load;
mod models;
mod vetting;

pub use self::config::TokenizerConfig;
pub(crate) use self::models::ModelTokenizers;
pub(crate) use self::vetting::Vetting;
