//! Queues LLM requests, and selects and books a worker in one step.
