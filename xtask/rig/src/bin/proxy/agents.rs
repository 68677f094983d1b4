//! Many long conversations at once, as coding agents have them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use warmlane_rig::{Client, MIB};

use crate::Bench;
use crate::contender::Setting;
use crate::lineup::SMG;
use crate::load::{self, MESSAGE_BYTES};
use crate::mock::Mock;
use crate::prompts::{Author, Chat};
use crate::report::{Table, micros};

const CONVERSATIONS: usize = 150;
/// With so many, a conversation opens at about 100,000 tokens.
const EXCHANGES: usize = 103;
const LATER_TURNS: usize = 6;
const CHUNKS: usize = 4;
/// The conversations open at random within this time.
const OPENING: Duration = Duration::from_secs(6);
/// Each conversation then takes a turn at a random moment of each such span.
const TURN_SPAN: Duration = Duration::from_secs(2);
/// Together the workers have room for all conversations, however they are spread.
const SETTING: Setting<'_> = Setting { kv_tokens: 16_000_000, ..Setting::USUAL };

/// For each conversation, its turns and when each is due.
type Script = Vec<Vec<(Duration, Arc<Chat>)>>;

struct Phase {
    cpu_per_request: Duration,
    latency: Vec<Duration>,
}

struct Figures {
    /// The first turns, which no router has seen any of, and then the later ones.
    phases: Vec<Phase>,
    resident_bytes: u64,
}

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    let scripts = write(&mut bench.author).await?;
    let turns = || scripts.iter().flatten().flatten();
    let sent_tokens = turns().map(|(_, chat)| chat.prompt_tokens()).sum();
    let mut direct = Vec::new();
    // The first pass is slow for reasons of its own, as this process takes its memory.
    for _ in 0..2 {
        let worker = Mock::start(bench.author.library(), SETTING.kv_tokens).await?;
        direct.clear();
        for script in &scripts {
            direct.push(play(script, worker.address()).await?);
        }
    }

    let mut table = Table(Vec::new());
    for entry in bench.lineup.entries.clone() {
        eprintln!("agents: {}", entry.name);
        let Some(router) = bench.start(&entry, SETTING).await else { continue };
        let (counted, mut phases) = (router.counted_tokens().await?, Vec::new());
        for script in &scripts {
            let before = router.family.cpu_times()?;
            let latency = play(script, router.public).await?;
            let cpu = router.family.cpu_times()?.since(&before);
            phases.push(Phase { cpu_per_request: cpu / latency.len().try_into()?, latency });
        }
        let resident_bytes = router.family.resident_bytes()?;
        router.check_work(counted, sent_tokens, &mut bench.verdict).await?;
        table.0.push((entry.name, Figures { phases, resident_bytes }));
    }

    let cpu = |router: &Figures, phase: usize| micros(&[router.phases[phase].cpu_per_request], 1.0);
    let added = |router: &Figures, phase: usize, quantile| {
        micros(&router.phases[phase].latency, quantile) - micros(&direct[phase], quantile)
    };
    let mean_tokens = sent_tokens / turns().count() as u64;
    table.heading(&format!("{CONVERSATIONS} chats of {mean_tokens} tokens, µs"));
    for (phase, name) in ["first turn", "later turns"].into_iter().enumerate() {
        table.row(&format!("{name}: CPU"), |router| format!("{:.0}", cpu(router, phase)));
        table.row(&format!("{name}: added p50 / p99"), |router| {
            format!("{:.0} / {:.0}", added(router, phase, 0.5), added(router, phase, 0.99))
        });
    }
    table.row("Resident memory, MiB", |router| (router.resident_bytes / MIB).to_string());
    println!();
    let verdict = &mut bench.bounds;
    table.bound(verdict, "CPU for a later turn", (0.33, SMG), |router| cpu(router, 1));
    // Noise can make an added time negative, and a ratio of two such would be upside down.
    let p99 = |router: &Figures| micros(&router.phases[1].latency, 0.99);
    table.bound(verdict, "p99 of its latency, with the worker's", (1.0, SMG), p99);
    Ok(())
}

/// The scripts of the first turns and of the later ones.
async fn write(author: &mut Author) -> Result<[Script; 2]> {
    let (mut first, mut later) = (Script::new(), Script::new());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..CONVERSATIONS {
        let (mut messages, mut turns) = (author.history(EXCHANGES, MESSAGE_BYTES), Vec::new());
        for turn in 0..=LATER_TURNS {
            messages.push(author.message("user", MESSAGE_BYTES));
            let due = match turn {
                0 => OPENING.mul_f64(random.f64()),
                _ => TURN_SPAN.mul_f64((turn - 1) as f64 + random.f64()),
            };
            turns.push((due, Arc::new(author.chat_of(&messages, Some(CHUNKS)).await?)));
            messages.push(author.message("assistant", MESSAGE_BYTES));
        }
        later.push(turns.split_off(1));
        first.push(turns);
    }
    Ok([first, later])
}

/// Gives each turn's time to its first token.
async fn play(script: &Script, address: SocketAddr) -> Result<Vec<Duration>> {
    let began = Instant::now();
    let talk = async move |turns: Vec<(Duration, Arc<Chat>)>| {
        let (mut client, mut times) = (Client::new(address), Vec::new());
        for (due, chat) in turns {
            sleep_until(began + due).await;
            times.push(load::exchange(&mut client, &chat).await?);
        }
        anyhow::Ok(times)
    };
    let talks = script.iter().cloned().map(|turns| async move { talk(turns).await });
    let times: Result<Vec<_>> = JoinSet::from_iter(talks).join_all().await.into_iter().collect();
    Ok(times?.concat())
}
