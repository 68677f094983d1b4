//! HTTP to vLLM, SGLang and llama.cpp: discovery, health, dialects and streams.
