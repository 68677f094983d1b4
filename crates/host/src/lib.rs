//! The life of a routed LLM request: dispatch, retry, prefill then decode, release.
