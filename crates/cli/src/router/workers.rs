//! Which workers are followed: those of the settings, and those that the admin API has added.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use warmlane_fleet::{AddError, WorkerSpec};
use warmlane_frontend::Membership;

use super::supervisor::Supervised;
use super::{Shared, Task, dns};

/// The most `dns+` names; the fleet bounds the workers themselves.
const MAX_NAMES: usize = 256;

pub(super) struct Workers {
    shared: Arc<Shared>,
    entries: Mutex<BTreeMap<String, Entry>>,
}

struct Entry {
    spec: WorkerSpec,
    from_settings: bool,
    /// Dropping it removes its workers.
    _following: Box<dyn Send>,
}

impl Workers {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, entries: Mutex::default() }
    }

    /// Makes the configured workers be `specs`. One that has not changed keeps its index and load.
    pub(super) fn configure(&self, specs: Vec<WorkerSpec>) -> Result<(), AddError> {
        let specs: BTreeMap<String, WorkerSpec> =
            specs.into_iter().map(|s| (s.name(), s)).collect();
        let mut entries = self.entries.lock();
        entries.retain(|name, entry| match specs.get(name) {
            Some(spec) => *spec == entry.spec,
            None => !entry.from_settings,
        });
        for (name, spec) in specs {
            match entries.get_mut(&name) {
                Some(entry) => entry.from_settings = true,
                None => self.follow(&mut entries, spec, true)?,
            }
        }
        Ok(())
    }

    fn follow(
        &self,
        entries: &mut BTreeMap<String, Entry>,
        spec: WorkerSpec,
        from_settings: bool,
    ) -> Result<(), AddError> {
        let name = spec.name();
        if entries.contains_key(&name) {
            return Err(AddError::NameTaken(name));
        }
        let following: Box<dyn Send> = if !spec.every_address {
            Box::new(Supervised::start(&self.shared, spec.clone())?)
        } else if entries.values().filter(|entry| entry.spec.every_address).count() < MAX_NAMES {
            Box::new(Task::spawn(dns::follow(self.shared.clone(), spec.clone())))
        } else {
            return Err(AddError::Full);
        };
        entries.insert(name, Entry { spec, from_settings, _following: following });
        Ok(())
    }
}

impl Membership for Workers {
    fn add(&self, spec: WorkerSpec) -> Result<(), AddError> {
        self.follow(&mut self.entries.lock(), spec, false)
    }

    fn remove(&self, name: &str) -> bool {
        self.entries.lock().remove(name).is_some()
    }
}
