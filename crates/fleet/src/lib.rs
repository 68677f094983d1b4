//! Which LLM workers exist, their health and their problems.
