//! What every worker's supervisor works with.

use std::sync::Arc;

use warmlane_engines::Engines;
use warmlane_fleet::Fleet;

use crate::rank::Replication;
use crate::tokenizers::ModelTokenizers;

pub(crate) struct Services {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) engines: Engines,
    pub(crate) tokenizers: Arc<ModelTokenizers>,
    pub(crate) replication: Arc<Replication>,
}
