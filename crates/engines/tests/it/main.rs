//! Against bytes captured from vLLM 0.33.0 and llama.cpp b9222.

mod agent_apis;
mod connections;
mod discovery;
mod endpoint;
mod fetch;
mod json;
mod stream;
mod support;
