//! Finds which worker holds how much of a prompt's prefix in its KV cache.
