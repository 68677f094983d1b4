//! A model of an LLM engine, served over real sockets or run on virtual time.
