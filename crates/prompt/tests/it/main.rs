//! Tests of the public API. The comparison with real token ids is the `parity` example.

mod bounds;
mod cache;
mod engines;
mod hub;
mod loading;
mod requests;
mod support;
mod templates;
mod text_prefix;
