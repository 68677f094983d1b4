//! Follows the KV-cache events of vLLM and SGLang.
