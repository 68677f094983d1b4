//! What a process takes of the machine.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};

/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;

/// A reading of one process, without its children.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// User and system time of all its threads, past and present, in steps of a clock tick.
    pub cpu: Duration,
    /// Resident bytes.
    pub rss: u64,
    /// The most resident bytes that it ever had, as the kernel recorded it.
    pub peak_rss: u64,
    /// Open files and sockets.
    pub descriptors: usize,
}

impl Usage {
    /// Reads the process `pid`.
    pub fn of(pid: u32) -> Result<Self> {
        Self::read(pid).with_context(|| format!("cannot read /proc/{pid}; has the process ended?"))
    }

    fn read(pid: u32) -> Result<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        // The name, in parentheses, may hold spaces. utime and stime are the 12th and 13th after it.
        let (_, fields) = stat.rsplit_once(')').context("no name")?;
        let times = fields.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
        let ticks = times.sum::<Result<f64, _>>()?;

        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let bytes = |key: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(key)).context("no size")?;
            anyhow::Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? << 10)
        };
        Ok(Self {
            cpu: Duration::from_secs_f64(ticks / rustix::param::clock_ticks_per_second() as f64),
            rss: bytes("VmRSS:")?,
            peak_rss: bytes("VmHWM:")?,
            descriptors: fs::read_dir(format!("/proc/{pid}/fd"))?.count(),
        })
    }
}

/// Lets this process, and those that it starts from now on, open at least `needed` files.
pub fn allow_many_descriptors(needed: u64) -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    ensure!(
        limit.maximum.is_none_or(|most| most >= needed),
        "CANNOT RUN: this needs {needed} open files; raise `ulimit -Hn`"
    );
    limit.current = limit.current.map(|current| current.max(needed));
    Ok(setrlimit(Resource::Nofile, limit)?)
}
