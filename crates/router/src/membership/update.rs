//! What a source can say about its workers.

use warmlane_fleet::{Fleet, WorkerSpec};

/// The most `dns+` names, each of which has a task that looks it up.
pub(super) const MAX_DNS_NAMES: usize = 256;

/// One change to a source's workers, which are known by their [names](WorkerSpec::name).
///
/// A worker that stays listed keeps its load and its index. One whose settings change goes on serving
/// while they take effect, and loses its index only if they describe another cache.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update {
    /// These are now all of the source's workers, and each is ready.
    Reset(Vec<WorkerSpec>),
    /// The source has this worker. If it has one of that name already, these are its new settings.
    Add(WorkerSpec),
    /// The source no longer has the worker of this name, if it ever had. Running requests go on.
    Remove(String),
    /// The worker of this name is to get no requests for now. It is still probed, and keeps its index.
    NotReady(String),
    /// The worker of this name may get requests again.
    Ready(String),
}

/// Why updates were refused. None of them has been applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UpdateError {
    /// A list holds this name twice, or another source has it.
    #[error("there is already a worker named {0:?}")]
    NameTaken(String),
    /// The source has no worker of this name to call ready or not.
    #[error("the source has no worker named {0:?}")]
    UnknownWorker(String),
    /// The fleet would pass its bounds.
    #[error("a fleet has at most {} workers and {MAX_DNS_NAMES} DNS names", Fleet::MAX_WORKERS)]
    TooMany,
    /// A `dns+` name has no addresses to [examine](crate::Builder::examine). A running router only
    /// logs this, and keeps trying.
    #[error("cannot resolve {host}: {why}")]
    #[non_exhaustive]
    Unresolved {
        /// The name.
        host: String,
        /// What the resolver said.
        why: String,
    },
    /// The router has been dropped.
    #[error("the router has stopped")]
    Stopped,
}
