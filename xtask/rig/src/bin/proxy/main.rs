//! `proxy WARMLANE [--rounds=N] [NAME=PROGRAM]...`: what each router costs, on the same mock workers.
//!
//! The names `nginx`, `smg` and `vllm-router` give those peers' programs. Any other name adds
//! another build of Warmlane to the table.

mod contender;
mod family;
mod load;
mod mock;
mod prompts;
mod report;

use std::iter;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use warmlane_rig::{Binary, Client, Request, Verdict};

use crate::contender::{Contender, NGINX, SMG, VLLM_ROUTER, WARMLANE};
use crate::family::Family;
use crate::load::{SHORT_BYTES, Work};
use crate::prompts::{Author, Chat};
use crate::report::{Figures, Samples};

const WORKERS: usize = 4;
const ROUNDS: usize = 5;

// One thread for the client and the workers leaves a core to the router.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (binary, arguments) = Binary::from_args()?;
    let (mut rounds, mut commands) = (ROUNDS, vec![(WARMLANE, binary.command("serve"))]);
    for argument in &arguments {
        match argument.split_once('=').context("the arguments are --rounds=N and NAME=PROGRAM")? {
            ("--rounds", count) => rounds = count.parse().context("--rounds takes a number")?,
            (name, program) => {
                let mut command = Command::new(program);
                if ![NGINX, SMG, VLLM_ROUTER].contains(&name) {
                    command.arg("serve").env("HF_HUB_OFFLINE", "1");
                }
                commands.push((name, command));
            }
        }
    }
    ensure!(rounds > 0, "--rounds must be above 0");

    let mut workers = Vec::new();
    for _ in 0..WORKERS {
        workers.push(mock::start().await?);
    }
    let (mut author, mut verdict) = (Author::new(&binary).await?, Verdict::default());
    let (probe, mut contenders) = (author.chat(&[], SHORT_BYTES, None).await?, Vec::new());
    for (name, command) in commands {
        match Contender::start(name, command, &workers, &probe).await {
            Ok(contender) => contenders.push(contender),
            Err(error) if name == WARMLANE => return Err(error),
            Err(error) => verdict.expect(false, format!("CANNOT RUN {name}: {error:#}")),
        }
    }
    contenders[0].family.0.line_with("tokenizer loaded").await?;

    let named = |one: &Contender| Figures { name: one.name.clone(), ..Figures::default() };
    let (mut routers, mut direct) =
        (Vec::from_iter(contenders.iter().map(named)), Figures::default());
    let (counted_before, mut sent_tokens) = (counted_tokens(&contenders[0]).await?, 0);
    let mut order = Vec::from_iter(0..contenders.len());
    let mut random = fastrand::Rng::with_seed(1);
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for work in Work::ALL.into_iter().flat_map(|work| iter::repeat_n(work, work.turns())) {
            let chats = work.write(&mut author).await?;
            sent_tokens += chats.iter().map(|chat| chat.prompt_tokens).sum::<u64>();
            if work != Work::Chunk {
                let samples = direct.samples.entry(work).or_default();
                measure(work, &chats, workers[0], None, samples).await?;
            }
            random.shuffle(&mut order);
            for &index in &order {
                let Contender { name, public, family, .. } = &contenders[index];
                let samples = routers[index].samples.entry(work).or_default();
                let measured = measure(work, &chats, *public, Some(family), samples).await;
                measured.with_context(|| format!("{name} failed at: {}", work.name()))?;
                routers[index].resident_bytes = family.resident_bytes()?;
            }
        }
    }

    report::print_table(&routers, &direct);
    let counted = counted_tokens(&contenders[0]).await? - counted_before;
    verdict.expect(
        counted == sent_tokens,
        format!("Warmlane counted {counted} prompt tokens, and {sent_tokens} were sent"),
    );
    check_diagnosis(&contenders[0], &mut verdict).await?;
    report::judge(&routers, &mut verdict);
    verdict.finish()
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
    let before = family.map(Family::cpu_times).transpose()?;
    samples.latency.extend(work.send(&mut client, address, chats).await?);
    if let Some((family, before)) = family.zip(before) {
        let units: usize = chats.iter().map(|chat| chat.chunks.unwrap_or(1)).sum();
        samples.cpu.push(family.cpu_times()?.since(&before) / units.try_into()?);
    }
    Ok(())
}

async fn counted_tokens(warmlane: &Contender) -> Result<u64> {
    let metrics = Client::new(warmlane.admin).send(&Request::get("/metrics")).await?.text();
    let count = metrics.lines().find_map(|line| line.strip_prefix("warmlane_prompt_tokens_total "));
    Ok(count.context("Warmlane does not count prompt tokens")?.parse()?)
}

/// A router that distrusts its tokenizer or a worker may take a cheaper path.
async fn check_diagnosis(warmlane: &Contender, verdict: &mut Verdict) -> Result<()> {
    let reply = Client::new(warmlane.admin).send(&Request::get("/admin/workers")).await?.json()?;
    let workers = reply["workers"].as_array().context("no workers")?;
    let problems = workers.iter().flat_map(|worker| worker["problems"].as_array()).flatten();
    let others: Vec<_> = problems.filter(|problem| problem["code"] != "events_off").collect();
    let indexed: u64 = workers.iter().filter_map(|worker| worker["indexed_blocks"].as_u64()).sum();
    verdict.expect(
        others.is_empty() && indexed > 0,
        format!(
            "its approximate index holds {indexed} blocks; problems but events_off: {others:?}"
        ),
    );
    Ok(())
}
