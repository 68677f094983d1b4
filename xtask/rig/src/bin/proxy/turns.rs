//! The routers take turns at each kind of work, with one request at a time.

use std::collections::HashMap;
use std::iter;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use warmlane_rig::{Client, MIB, Verdict};

use crate::Bench;
use crate::contender::Setting;
use crate::family::Family;
use crate::lineup::{NGINX, SMG};
use crate::load::{self, Work};
use crate::mock::Mock;
use crate::prompts::Chat;
use crate::report::{Table, micros};

/// A router goes on working after its last reply, on events and on its log. That counts too.
const AFTERMATH: Duration = Duration::from_millis(15);

/// All rounds of one kind of work on one route.
#[derive(Default)]
struct Samples {
    /// For a request or a chunk, in each turn.
    cpu: Vec<Duration>,
    latency: Vec<Duration>,
}

#[derive(Default)]
struct Figures {
    samples: HashMap<Work, Samples>,
    resident_bytes: u64,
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

pub(crate) async fn run(bench: &mut Bench, rounds: usize) -> Result<()> {
    let worker = Mock::start(bench.author.library(), Setting::USUAL.kv_tokens).await?;
    let mut routers = Vec::new();
    for entry in bench.lineup.entries.clone() {
        if let Some(contender) = bench.start(&entry, Setting::USUAL).await {
            routers.push((contender.counted_tokens().await?, contender, Figures::default()));
        }
    }
    let (mut direct, mut sent_tokens) = (Figures::default(), 0);
    let (mut order, mut random) = (Vec::from_iter(0..routers.len()), fastrand::Rng::with_seed(1));
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for work in Work::ALL.into_iter().flat_map(|work| iter::repeat_n(work, work.turns())) {
            let chats = work.write(&mut bench.author).await?;
            sent_tokens += load::prompt_tokens(&chats);
            if work != Work::Chunk {
                let samples = direct.samples.entry(work).or_default();
                measure(work, &chats, worker.address(), None, samples).await?;
            }
            random.shuffle(&mut order);
            for &index in &order {
                let (_, router, figures) = &mut routers[index];
                let samples = figures.samples.entry(work).or_default();
                let measured = measure(work, &chats, router.public, Some(&router.family), samples);
                measured.await.with_context(|| format!("{} at: {}", router.name, work.name()))?;
                figures.resident_bytes = router.family.resident_bytes()?;
            }
        }
    }

    let mut table = Table(Vec::new());
    for (counted, router, figures) in routers {
        router.check_work(counted, sent_tokens, &mut bench.verdict).await?;
        table.0.push((router.name.clone(), figures));
    }
    report(&table, &direct, &mut bench.bounds);
    Ok(())
}

async fn measure(
    work: Work,
    chats: &[Arc<Chat>],
    address: SocketAddr,
    family: Option<&Family>,
    samples: &mut Samples,
) -> Result<()> {
    let (first, chats) = chats.split_first().context("no chats")?;
    let mut client = Client::new(address);
    load::exchange(&mut client, first).await?;
    tokio::time::sleep(AFTERMATH).await;
    let before = family.map(Family::cpu_times).transpose()?;
    samples.latency.extend(work.send(&mut client, address, chats).await?);
    tokio::time::sleep(AFTERMATH).await;
    if let Some((family, before)) = family.zip(before) {
        samples.cpu.push(family.cpu_times()?.since(&before) / load::units(chats));
    }
    Ok(())
}

fn report(table: &Table<Figures>, direct: &Figures, verdict: &mut Verdict) {
    table.heading("CPU, µs: median turn (quartiles)");
    for work in Work::ALL {
        table.row(work.name(), |router| {
            let [low, median, high] = [0.25, 0.5, 0.75].map(|rank| router.cpu(work, rank));
            let digits = usize::from(work == Work::Chunk);
            format!("{median:.digits$} ({low:.0}-{high:.0})")
        });
    }
    let added = |router: &Figures, work| router.latency(work) - direct.latency(work);
    table.heading("Added to the median latency, µs");
    for work in [Work::Short, Work::Known, Work::Cold] {
        table.row(work.name(), |router| format!("{:.0}", added(router, work)));
    }
    table.row("Resident memory after it all, MiB", |router| format!("{:.0}", router.memory()));
    println!();

    let bounds = [(Work::Short, 2.2, NGINX), (Work::Chunk, 1.2, NGINX), (Work::Known, 0.33, SMG)];
    for (work, most, peer) in bounds {
        let what = format!("CPU for a {}", work.name());
        table.bound(verdict, &what, (most, peer), |router| router.cpu(work, 0.5));
    }
    table.bound(verdict, "latency of a cold chat", (1.5, SMG), |router| added(router, Work::Cold));
    table.bound(verdict, "memory", (0.44, SMG), Figures::memory);
}
