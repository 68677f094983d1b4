//! Tests of the public API. The comparison with real token ids is the `parity` example.

mod agent_apis;
mod bookmarks;
mod bounds;
mod cache;
mod context;
mod engines;
mod hub;
mod loading;
mod media;
mod requests;
mod support;
mod templates;
mod text_prefix;
mod tokenize_body;
