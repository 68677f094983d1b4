//! The bounds on what clients may use of the router.

use std::num::NonZeroUsize;
use std::time::Duration;

/// The bounds on a port's connections and on request bodies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The largest body. A larger one gets 413.
    pub max_body_bytes: usize,
    /// The most body bytes held at once, from their upload to the first event of their reply. A
    /// request that would pass this gets 429. Large replies that are not streams count too, until their
    /// clients have taken them. They may use half, and past that are relayed rather than held.
    pub max_bytes_in_flight: usize,
    /// The most open connections. One more gets 503.
    pub max_connections: usize,
    /// How long a connection may take to bring a request's head, from its start or from the last
    /// reply. This is thus also the longest that a connection may sit idle.
    pub header_timeout: Duration,
    /// How long a client may take to send a body, or may leave a reply unread.
    pub client_timeout: Duration,
    /// The number of serving threads, which sets how many long prompts are read at once. Without it,
    /// that of the runtime which serves the first such prompt counts, so set it along with
    /// [`Cores`](crate::Cores).
    pub threads: Option<NonZeroUsize>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_body_bytes: 32 << 20,
            max_bytes_in_flight: 256 << 20,
            max_connections: 16_384,
            header_timeout: Duration::from_secs(65),
            client_timeout: Duration::from_secs(60),
            threads: None,
        }
    }
}
