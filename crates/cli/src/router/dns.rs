//! Keeps one worker for each address of a name, such as a Kubernetes headless service.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use warmlane_fleet::WorkerSpec;

use super::Shared;
use super::supervisor::Supervised;

const INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn follow(shared: Arc<Shared>, spec: WorkerSpec) {
    let (host, port) = (spec.address.host(), spec.address.port());
    let mut members = Members::default();
    loop {
        let found = tokio::net::lookup_host((host, port)).await;
        members.update(host, found.map(|all| all.map(|address| address.ip()).collect()), |ip| {
            let started = Supervised::start(&shared, spec.resolved_to(ip));
            started.map_err(|error| error.to_string())
        });
        tokio::time::sleep(INTERVAL).await;
    }
}

struct Members<W> {
    workers: BTreeMap<IpAddr, W>,
    last_complaint: Option<String>,
}

impl<W> Default for Members<W> {
    fn default() -> Self {
        Self { workers: BTreeMap::new(), last_complaint: None }
    }
}

impl<W> Members<W> {
    /// A failed look-up removes nobody: the resolver may be down while the workers are up.
    fn update(
        &mut self,
        name: &str,
        found: io::Result<BTreeSet<IpAddr>>,
        start: impl Fn(IpAddr) -> Result<W, String>,
    ) {
        let mut complaint = found.as_ref().err().map(ToString::to_string);
        if let Ok(mut addresses) = found {
            // A machine with an address of each family is still one worker.
            if addresses.iter().any(IpAddr::is_ipv4) {
                addresses.retain(IpAddr::is_ipv4);
            }
            self.workers.retain(|ip, _| addresses.remove(ip));
            for ip in addresses {
                match start(ip) {
                    Ok(worker) => drop(self.workers.insert(ip, worker)),
                    Err(why) => complaint = Some(why),
                }
            }
        }
        if let Some(why) = complaint.as_ref().filter(|_| complaint != self.last_complaint) {
            tracing::warn!(
                name,
                why,
                "cannot follow a name's addresses; its workers stay as they are"
            );
        }
        self.last_complaint = complaint;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn workers_follow_the_addresses_and_outlast_a_failed_look_up() {
        let started = Cell::new(0);
        let mut members = Members::default();
        let mut after = |found: io::Result<&[&str]>| {
            let found = found.map(|all| all.iter().map(|ip| ip.parse().unwrap()).collect());
            members.update("pods", found, |_| Ok(started.replace(started.get() + 1)));
            Vec::from_iter(members.workers.iter().map(|(ip, serial)| format!("{ip}#{serial}")))
        };
        assert_eq!(after(Ok(&["127.0.0.2", "127.0.0.3", "::1"])), ["127.0.0.2#0", "127.0.0.3#1"]);
        assert_eq!(after(Ok(&["127.0.0.3", "127.0.0.4"])), ["127.0.0.3#1", "127.0.0.4#2"]);
        assert_eq!(after(Err(io::Error::other("no answer"))), ["127.0.0.3#1", "127.0.0.4#2"]);
        assert_eq!(after(Ok(&["::1"])), ["::1#3"]);
    }
}
