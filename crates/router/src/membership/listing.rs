//! What all the sources have said, and the workers that follow from it. Nothing here starts or stops
//! anything, so a change can be tried on a copy and thrown away if any part of it is wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use warmlane_fleet::{Fleet, WorkerSpec};

use super::update::{MAX_DNS_NAMES, Update, UpdateError};

/// Who lists a worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum SourceId {
    /// The builder, or the binary's flags and file.
    Settings,
    /// The admin API. Its workers are stopgaps, so any other source may take their names over.
    Admin,
    Named(Arc<str>),
}

#[derive(Clone, Default)]
pub(super) struct Listing {
    entries: BTreeMap<String, Entry>,
    /// For the host of each `dns+` name, the addresses of its last look-up that worked. They are kept
    /// as long as the host's resolver runs, since that reports only changes.
    addresses: BTreeMap<String, BTreeSet<IpAddr>>,
}

#[derive(Clone)]
struct Entry {
    source: SourceId,
    spec: Arc<WorkerSpec>,
    ready: bool,
}

/// A worker that should be running.
pub(super) struct Wanted {
    pub(super) spec: Arc<WorkerSpec>,
    pub(super) ready: bool,
}

impl Listing {
    pub(super) fn apply(&mut self, source: &SourceId, update: Update) -> Result<(), UpdateError> {
        match update {
            Update::Reset(specs) => self.reset(source, specs),
            Update::Add(spec) => self.add(source, spec).map(drop),
            Update::Remove(name) => {
                if self.source_of(&name) == Some(source) {
                    self.entries.remove(&name);
                }
                Ok(())
            }
            Update::NotReady(name) => self.own(source, name).map(|entry| entry.ready = false),
            Update::Ready(name) => self.own(source, name).map(|entry| entry.ready = true),
        }
    }

    /// Records what `host` resolves to, for each `dns+` name that has it.
    pub(super) fn resolve(&mut self, host: &str, addresses: &BTreeSet<IpAddr>) {
        self.addresses.insert(host.to_owned(), addresses.clone());
    }

    /// Drops the addresses of the hosts that no `dns+` name has any more.
    pub(super) fn forget_unlisted_hosts(&mut self) {
        let mut addresses = std::mem::take(&mut self.addresses);
        let listed = self.dns_hosts();
        addresses.retain(|host, _| listed.contains(host.as_str()));
        self.addresses = addresses;
    }

    pub(super) fn source_of(&self, name: &str) -> Option<&SourceId> {
        self.entries.get(name).map(|entry| &entry.source)
    }

    /// The hosts of the `dns+` names.
    pub(super) fn dns_hosts(&self) -> BTreeSet<&str> {
        self.entries.values().filter_map(|entry| dns_host(&entry.spec)).collect()
    }

    /// Every worker, by name. An address that is listed outright and by DNS too is one worker, with
    /// the settings that were given outright.
    pub(super) fn workers(&self) -> Result<BTreeMap<String, Wanted>, UpdateError> {
        let (by_dns, outright): (Vec<_>, Vec<_>) =
            self.entries.iter().partition(|(_, entry)| entry.spec.every_address);
        let mut workers = BTreeMap::new();
        for (_, entry) in &by_dns {
            for &address in self.addresses.get(entry.spec.address.host()).into_iter().flatten() {
                let spec = Arc::new(entry.spec.resolved_to(address));
                workers.insert(spec.name(), Wanted { spec, ready: entry.ready });
            }
        }
        for (name, entry) in outright {
            workers.insert(name.clone(), Wanted { spec: entry.spec.clone(), ready: entry.ready });
        }
        if workers.len() > Fleet::MAX_WORKERS || by_dns.len() > MAX_DNS_NAMES {
            return Err(UpdateError::TooMany);
        }
        Ok(workers)
    }

    fn reset(&mut self, source: &SourceId, specs: Vec<WorkerSpec>) -> Result<(), UpdateError> {
        let mut names = BTreeSet::new();
        for spec in specs {
            if !names.insert(spec.name()) {
                return Err(UpdateError::NameTaken(spec.name()));
            }
            self.add(source, spec)?.ready = true;
        }
        self.entries.retain(|name, entry| entry.source != *source || names.contains(name));
        Ok(())
    }

    fn add(&mut self, source: &SourceId, spec: WorkerSpec) -> Result<&mut Entry, UpdateError> {
        let name = spec.name();
        let before = self.entries.get(&name);
        if before.is_some_and(|entry| entry.source != *source && entry.source != SourceId::Admin) {
            return Err(UpdateError::NameTaken(name));
        }
        let ready = before.is_none_or(|entry| entry.ready);
        let entry = Entry { source: source.clone(), spec: Arc::new(spec), ready };
        self.entries.remove(&name);
        Ok(self.entries.entry(name).or_insert(entry))
    }

    fn own(&mut self, source: &SourceId, name: String) -> Result<&mut Entry, UpdateError> {
        let entry = self.entries.get_mut(&name).filter(|entry| entry.source == *source);
        entry.ok_or(UpdateError::UnknownWorker(name))
    }
}

fn dns_host(spec: &WorkerSpec) -> Option<&str> {
    spec.every_address.then(|| spec.address.host())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reset(listing: &mut Listing, specs: &[&str]) {
        let specs = specs.iter().map(|spec| spec.parse().unwrap()).collect();
        listing.apply(&SourceId::Settings, Update::Reset(specs)).unwrap();
        listing.forget_unlisted_hosts();
    }

    fn capacities(listing: &Listing) -> Vec<String> {
        let workers = listing.workers().unwrap().into_iter();
        workers.map(|(name, one)| format!("{name}={}", one.spec.kv_tokens.unwrap_or(0))).collect()
    }

    #[test]
    fn a_names_addresses_outlast_a_change_of_its_settings_but_not_of_its_host() {
        let mut listing = Listing::default();
        reset(&mut listing, &["dns+http://pods:1"]);
        listing.resolve("pods", &[[127, 0, 0, 2].into(), [127, 0, 0, 3].into()].into());
        assert_eq!(capacities(&listing), ["127.0.0.2:1=0", "127.0.0.3:1=0"]);

        reset(&mut listing, &["dns+http://pods:1,kv-tokens=5", "127.0.0.3:1,kv-tokens=7"]);
        assert_eq!(capacities(&listing), ["127.0.0.2:1=5", "127.0.0.3:1=7"]);

        reset(&mut listing, &["dns+http://others:1"]);
        listing.resolve("pods", &[[127, 0, 0, 2].into()].into());
        assert_eq!(capacities(&listing), [""; 0]);

        reset(&mut listing, &[]);
        assert!(listing.addresses.is_empty());
    }
}
