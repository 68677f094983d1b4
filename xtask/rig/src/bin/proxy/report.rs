//! The figures, as tables and against the targets.

use std::collections::HashMap;
use std::time::Duration;

use warmlane_rig::{MIB, Timings, Verdict};

use crate::contender::{NGINX, SMG, VLLM_ROUTER, WARMLANE};
use crate::load::Work;

/// All rounds of one kind of work on one route.
#[derive(Default)]
pub(crate) struct Samples {
    /// For a request or a chunk, in each turn.
    pub(crate) cpu: Vec<Duration>,
    pub(crate) latency: Vec<Duration>,
}

/// One column of the table.
#[derive(Default)]
pub(crate) struct Figures {
    pub(crate) name: String,
    pub(crate) samples: HashMap<Work, Samples>,
    pub(crate) resident_bytes: u64,
}

impl Figures {
    fn cpu(&self, work: Work, quantile: f64) -> f64 {
        micros(&self.samples[&work].cpu, quantile)
    }

    fn latency(&self, work: Work) -> f64 {
        micros(&self.samples[&work].latency, 0.5)
    }

    fn memory(&self) -> f64 {
        self.resident_bytes as f64 / MIB as f64
    }
}

fn micros(times: &[Duration], quantile: f64) -> f64 {
    Timings::from_iter(times.iter().copied()).quantile(quantile).as_secs_f64() * 1e6
}

pub(crate) fn print_table(routers: &[Figures], direct: &Figures) {
    let row = |label: &str, cell: &dyn Fn(&Figures) -> String| {
        let cells: Vec<String> = routers.iter().map(|one| format!("{:>19}", cell(one))).collect();
        println!("{label:<34}{}", cells.join(" "));
    };
    println!();
    row("CPU, µs: median turn (quartiles)", &|router| router.name.clone());
    for work in Work::ALL {
        row(work.name(), &|router| {
            let [low, median, high] = [0.25, 0.5, 0.75].map(|rank| router.cpu(work, rank));
            let digits = usize::from(work == Work::Chunk);
            format!("{median:.digits$} ({low:.0}-{high:.0})")
        });
    }
    println!("\nAdded to the median latency, µs");
    for work in [Work::Short, Work::Known, Work::Cold] {
        row(work.name(), &|router| format!("{:.0}", router.latency(work) - direct.latency(work)));
    }
    println!();
    row("Resident memory after it all, MiB", &|router| format!("{:.0}", router.memory()));
    println!();
}

/// A target whose peer did not run is missed.
pub(crate) fn judge(routers: &[Figures], verdict: &mut Verdict) {
    let mut target = |what: &str, most: f64, peers: &[&str], figure: &dyn Fn(&Figures) -> f64| {
        let of = |name: &&str| routers.iter().find(|router| router.name == *name).map(figure);
        let theirs: Option<Vec<f64>> = peers.iter().map(of).collect();
        let best = theirs.and_then(|theirs| theirs.into_iter().reduce(f64::min));
        let peers = peers.join(" or ");
        match of(&WARMLANE).zip(best).map(|(ours, best)| ours / best) {
            Some(ratio) => verdict.expect(
                ratio <= most,
                format!("{what}: {ratio:.2} of {peers}; the target is at most {most:.2}"),
            ),
            None => verdict.expect(false, format!("{what}: NOT MEASURED, as {peers} did not run")),
        }
    };
    let cpu_targets: [(Work, f64, &[&str]); 4] = [
        (Work::Short, 0.25, &[SMG, VLLM_ROUTER]),
        (Work::Known, 1.0 / 3.0, &[SMG]),
        (Work::Cold, 1.5, &[SMG]),
        (Work::Chunk, 1.25, &[NGINX]),
    ];
    for (work, most, peers) in cpu_targets {
        target(work.name(), most, peers, &|router| router.cpu(work, 0.5));
    }
    target("memory", 0.5, &[SMG, VLLM_ROUTER], &Figures::memory);
}
