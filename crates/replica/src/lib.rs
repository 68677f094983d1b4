//! Shares load between routers, and keeps snapshots of the index.
