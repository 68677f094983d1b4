//! How an exchange with a server can fail.

use std::io;
use std::time::Duration;

use warmlane_fleet::{Cause, Fault};

/// Why an exchange with a server failed. The message never names the server's address.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransportError {
    /// No connection could be made.
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    /// The router itself lacks the descriptors or ports for another connection.
    #[error("the router cannot open another connection: {0}")]
    Exhausted(io::Error),
    /// The connection ended before the reply did.
    #[error("the connection broke: {0}")]
    Broken(String),
    /// Nothing came for this long.
    #[error("nothing came for {0:?}")]
    TimedOut(Duration),
    /// The router gave the request up, because the server showed no sign of work.
    #[error("the worker stopped answering, and showed no sign of work")]
    #[doc(alias = "Aborted")]
    Severed,
    /// A reply had more than this many bytes.
    #[error("the reply is larger than {0} bytes")]
    TooLarge(usize),
    /// The server closed the connection before any of the request was written.
    #[error("the connection closed before the request was sent")]
    NotSent,
}

impl TransportError {
    /// What the failure means for retries and for the worker's health.
    pub fn cause(&self) -> Cause {
        match self {
            Self::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Cause::Refused
            }
            Self::Connect(_) | Self::NotSent => Cause::Unreachable,
            Self::Exhausted(_) => Cause::Shortage,
            Self::Broken(_) | Self::TooLarge(_) => Cause::Broken,
            Self::TimedOut(_) | Self::Severed => Cause::TimedOut,
        }
    }

    /// Whether the server took the connection and then ended it.
    pub(crate) fn is_cut_off(&self) -> bool {
        match self {
            Self::Connect(error) => error.kind() == io::ErrorKind::ConnectionReset,
            other => matches!(other, Self::Broken(_)),
        }
    }
}

impl From<TransportError> for Fault {
    fn from(error: TransportError) -> Self {
        Self::new(error.cause(), error.to_string())
    }
}
