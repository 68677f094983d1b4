//! What a router shares with its replicas, and keeps for its next start.

use std::sync::Arc;

use warmlane_fleet::Fleet;
use warmlane_observe::Gauges;
use warmlane_replica::{Link, Replica};

use super::Task;
use super::saver::Saver;
use crate::config::Settings;

/// By default, nothing is shared and nothing is kept.
#[derive(Default)]
pub(crate) struct Replication {
    pub(super) link: Option<Arc<Link>>,
    pub(super) saver: Option<Arc<Saver>>,
    _tasks: Vec<Task>,
}

impl Replication {
    pub(super) fn start(settings: &Settings) -> anyhow::Result<Self> {
        let link = settings.nats()?.map(|config| Arc::new(Link::new(Replica::new(), config)));
        let saver = settings.replicas.state_dir.as_ref().map(|path| Arc::new(Saver::new(path)));
        let syncing =
            link.clone().map(|link| Task::spawn(async move { match link.run().await {} }));
        let interval = settings.replicas.state_interval;
        let saving = saver.clone().map(|saver| Task::spawn(saver.run(interval)));
        Ok(Self { link, saver, _tasks: syncing.into_iter().chain(saving).collect() })
    }

    /// `fleet`, with its bookings told to the replicas.
    pub(super) fn share(&self, fleet: Fleet) -> Fleet {
        match self.link.as_ref().map(|link| link.replica().clone()) {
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

    pub(super) fn add_gauges(&self, gauges: &mut Gauges) {
        if let Some(saver) = &self.saver {
            let help = "1 unless the last attempt to write to the state folder failed.";
            gauges.add("warmlane_state_writable", help, &[], saver.is_working().into());
        }
        let Some(link) = &self.link else { return };
        let status = link.replica().status();
        for (name, help, value) in [
            (
                "warmlane_replica_connected",
                "1 while NATS is connected.",
                link.is_connected().into(),
            ),
            ("warmlane_replica_peers", "Other routers that are alive.", status.peers),
            ("warmlane_replica_bookings", "Their running requests.", status.bookings),
            (
                "warmlane_replica_unmatched_bookings",
                "Those that do not count, as no worker here has the name of theirs.",
                status.unmatched_bookings,
            ),
        ] {
            gauges.add(name, help, &[], value as f64);
        }
        for (fate, count) in [
            ("sent", status.sent),
            ("received", status.received),
            ("missed", status.missed),
            ("unreadable", status.unreadable),
        ] {
            let help = "Messages about load between this router and its replicas.";
            gauges.add("warmlane_replica_messages_total", help, &[("fate", fate)], count as f64);
        }
    }
}
