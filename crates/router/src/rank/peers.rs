//! The other routers, met over NATS.

use std::sync::Arc;

use warmlane_observe::Gauges;
use warmlane_replica::{Link, NatsConfig, Replica};

use crate::task::Task;

pub(super) struct Peers {
    pub(super) link: Arc<Link>,
    _task: Task,
}

impl Peers {
    pub(super) fn connect(config: NatsConfig) -> Self {
        let link = Arc::new(Link::new(Replica::new(), config));
        let running = link.clone();
        Self { link, _task: Task::spawn(async move { match running.run().await {} }) }
    }

    pub(super) fn add_gauges(&self, gauges: &mut Gauges) {
        let status = self.link.replica().status();
        for (name, help, value) in [
            (
                "warmlane_replica_connected",
                "1 while NATS is connected.",
                self.link.is_connected().into(),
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
