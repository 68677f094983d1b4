//! What a router shares with its replicas, and keeps for its next start.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use warmlane_fleet::Fleet;
use warmlane_observe::Gauges;
use warmlane_replica::Replica;

#[cfg(feature = "nats")]
use super::peers::Peers;
use super::saver::Saver;
use crate::task::Task;

/// By default, nothing is shared and nothing is kept.
#[derive(Clone)]
pub(crate) struct ReplicationConfig {
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) state_interval: Duration,
    #[cfg(feature = "nats")]
    pub(crate) nats: Option<warmlane_replica::NatsConfig>,
}

impl Default for ReplicationConfig {
    fn default() -> Self {
        Self {
            state_dir: None,
            state_interval: Duration::from_secs(30),
            #[cfg(feature = "nats")]
            nats: None,
        }
    }
}

pub(crate) struct Replication {
    pub(super) saver: Option<Arc<Saver>>,
    _saving: Option<Task>,
    #[cfg(feature = "nats")]
    pub(super) peers: Option<Peers>,
}

impl Replication {
    pub(crate) fn start(config: ReplicationConfig) -> Self {
        let saver = config.state_dir.map(|path| Arc::new(Saver::new(&path)));
        Self {
            _saving: saver.clone().map(|saver| Task::spawn(saver.run(config.state_interval))),
            saver,
            #[cfg(feature = "nats")]
            peers: config.nats.map(Peers::connect),
        }
    }

    /// This router as the others know it, if there are others.
    pub(super) fn replica(&self) -> Option<&Replica> {
        #[cfg(feature = "nats")]
        if let Some(peers) = &self.peers {
            return Some(peers.link.replica());
        }
        None
    }

    /// `fleet`, with its bookings told to the other routers.
    pub(crate) fn share_load(&self, fleet: Fleet) -> Fleet {
        match self.replica().cloned() {
            Some(replica) => fleet.with_pool_wrapper(move |pool| replica.share(pool)),
            None => fleet,
        }
    }

    /// Writes the snapshots that are out of date.
    pub(crate) async fn save(&self) {
        if let Some(saver) = &self.saver {
            saver.save().await;
        }
    }

    pub(crate) fn add_gauges(&self, gauges: &mut Gauges) {
        if let Some(saver) = &self.saver {
            let help = "1 unless the last attempt to write to the state folder failed.";
            gauges.add("warmlane_state_writable", help, &[], saver.is_working().into());
        }
        #[cfg(feature = "nats")]
        if let Some(peers) = &self.peers {
            peers.add_gauges(gauges);
        }
    }
}
