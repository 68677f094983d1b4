//! Exact books of what each LLM worker is busy with.
