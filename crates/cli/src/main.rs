//! A KV-cache-aware router for LLM inference.

fn main() {}
