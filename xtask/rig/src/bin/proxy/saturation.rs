//! As many short requests as a router can take, on one core and on two.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::task::JoinSet;
use warmlane_rig::Client;

use crate::Bench;
use crate::contender::Setting;
use crate::load::{self, SHORT_BYTES};
use crate::prompts::Chat;
use crate::report::Table;

const CONNECTIONS: usize = 64;
const REQUESTS_EACH: usize = 400;

struct Figures {
    requests_a_second: f64,
    cpu_per_request: Duration,
}

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)));
    ensure!(cores.len() >= 2, "CANNOT RUN: saturation needs two cores");
    let mut chats = Vec::new();
    for _ in 0..CONNECTIONS * (1 + REQUESTS_EACH) {
        chats.push(Arc::new(bench.author.chat(&[], SHORT_BYTES, None).await?));
    }
    let (warm_up, chats) = chats.split_at(CONNECTIONS);

    for count in [1, 2] {
        // The client and the workers get a core that the router does not, if there is one.
        let (theirs, others) = cores.split_at(count);
        let ours = if others.is_empty() { theirs } else { others };
        let mut table = Table(Vec::new());
        for entry in bench.lineup.entries.clone() {
            // A process starts on the cores of the thread that starts it.
            sched_setaffinity(None, &set_of(theirs))?;
            let setting = Setting { cores: count, ..Setting::USUAL };
            let Some(router) = bench.start(&entry, setting).await else { continue };
            sched_setaffinity(None, &set_of(ours))?;
            flood(warm_up, router.public).await?;
            let counted = router.counted_tokens().await?;
            let (before, began) = (router.family.cpu_times()?, Instant::now());
            flood(chats, router.public).await?;
            let requests_a_second = chats.len() as f64 / began.elapsed().as_secs_f64();
            let cpu_per_request = router.family.cpu_times()?.since(&before) / load::units(chats);
            router.check_work(counted, load::prompt_tokens(chats), &mut bench.verdict).await?;
            table.0.push((entry.name, Figures { requests_a_second, cpu_per_request }));
        }
        table.heading(&format!("Saturated, on {count} of {} cores", cores.len()));
        table.row("requests a second", |router| format!("{:.0}", router.requests_a_second));
        table.row("CPU for each, µs", |router| router.cpu_per_request.as_micros().to_string());
        println!();
    }
    Ok(sched_setaffinity(None, &allowed)?)
}

fn set_of(cores: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    set
}

async fn flood(chats: &[Arc<Chat>], address: SocketAddr) -> Result<()> {
    let shares = chats.chunks(chats.len() / CONNECTIONS).map(<[_]>::to_vec);
    let senders = shares.map(|chats| async move {
        let mut client = Client::new(address);
        for chat in &chats {
            load::exchange(&mut client, chat).await?;
        }
        anyhow::Ok(())
    });
    JoinSet::from_iter(senders).join_all().await.into_iter().collect()
}
