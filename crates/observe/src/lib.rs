//! Routing decisions as log rows, a store of recent ones, a log reader and metrics.
