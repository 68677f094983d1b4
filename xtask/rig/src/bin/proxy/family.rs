//! Some processes with all their descendants, since a router may be more than one process.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use warmlane_rig::{Process, Usage};

/// Dropping it kills them all.
pub(crate) struct Family(pub(crate) Vec<Process>);

/// Each thread's time on a CPU, in nanoseconds. [`Usage::cpu`] moves in steps of 10 ms, which is
/// too coarse for a turn.
pub(crate) struct CpuTimes(HashMap<u32, u64>);

impl Family {
    pub(crate) fn cpu_times(&self) -> Result<CpuTimes> {
        let mut times = HashMap::new();
        for thread in self.members().iter().flat_map(|id| ids_in(&format!("/proc/{id}/task"))) {
            // A thread may end at any moment.
            if let Ok(line) = fs::read_to_string(format!("/proc/{thread}/task/{thread}/schedstat"))
            {
                times.insert(thread, line.split(' ').next().context("no time")?.parse()?);
            }
        }
        Ok(CpuTimes(times))
    }

    pub(crate) fn resident_bytes(&self) -> Result<u64> {
        self.members().into_iter().map(|id| Ok(Usage::of(id)?.rss)).sum()
    }

    pub(crate) fn logs(&self) -> String {
        self.0.iter().filter_map(|process| process.log().ok()).collect()
    }

    fn members(&self) -> Vec<u32> {
        let parent_of = |id| {
            let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
            Some((id, stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok()?))
        };
        let mut others: Vec<_> = ids_in("/proc").into_iter().filter_map(parent_of).collect();
        let mut members = Vec::from_iter(self.0.iter().map(Process::id));
        while let Some(child) = others.iter().position(|(_, parent)| members.contains(parent)) {
            members.push(others.swap_remove(child).0);
        }
        members
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        let ids = self.members().into_iter().filter_map(|id| Pid::from_raw(id.try_into().ok()?));
        ids.for_each(|id| _ = kill_process(id, Signal::KILL));
    }
}

impl CpuTimes {
    pub(crate) fn since(&self, earlier: &Self) -> Duration {
        let spent = |(id, now): (&u32, &u64)| now.saturating_sub(*earlier.0.get(id).unwrap_or(&0));
        Duration::from_nanos(self.0.iter().map(spent).sum())
    }
}

fn ids_in(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
