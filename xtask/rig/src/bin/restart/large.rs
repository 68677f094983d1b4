//! Ten million blocks: how long they take to restore, and how long saving them holds up routing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::json;
use tokio::task::JoinSet;
use warmlane_rig::{Binary, Client, Engine, MIB, MODEL, Request, Router, Timings, until};

use crate::common::{completion, random_tokens, total};
use crate::nats::Nats;

const ENGINES: usize = 8;
const BLOCKS: u64 = 10_000_000;
/// With blocks of one token, which fill an index soonest.
const PROMPT_TOKENS: usize = 2048;
const WITHIN: Duration = Duration::from_secs(5);

pub(crate) async fn check(binary: &Binary) -> Result<()> {
    let mut engines = Vec::new();
    for _ in 0..ENGINES {
        let flags = "--speedup inf --block-size 1 --kv-tokens 1400000 --replay-batches 64";
        engines.push(binary.engine(&Vec::from_iter(flags.split(' '))).await?);
    }
    let workers = Vec::from_iter(engines.iter().map(Engine::url));
    let (folder, nats) = (tempfile::tempdir()?, Nats::start(None, &[]).await?);
    let state = ["--state-dir", folder.path().to_str().context("the name is not text")?];
    let sync = ["--replica-sync", &nats.url()];

    let mut router = binary.router(&workers, &state).await?;
    router.wait_healthy(ENGINES).await?;
    let mut blocks = 0;
    while blocks < BLOCKS {
        // In small steps, so that the router is never further behind than replay reaches.
        fill(&engines, 20).await?;
        blocks += (ENGINES * 20 * (PROMPT_TOKENS - 2)) as u64;
        reaches(&router, blocks).await?;
    }
    router.process_mut().terminate().await?;
    let sizes = std::fs::read_dir(folder.path())?.map(|entry| Ok(entry?.metadata()?.len()));
    let bytes = sizes.sum::<Result<u64>>()?;

    let began = Instant::now();
    let flags = [&state[..], &sync, &["--state-interval", "1s"]].concat();
    let router = binary.router(&workers, &flags).await?;
    reaches(&router, blocks).await?;
    router.wait_healthy(ENGINES).await?;
    let (time, usage) = (began.elapsed(), router.process().usage()?);
    println!(
        "{} blocks, {} MiB of files, were restored in {time:.2?} ({:.2?} of CPU; {} MiB at the peak)",
        total(&router, "indexed_blocks").await?,
        bytes / MIB,
        usage.cpu,
        usage.peak_rss / MIB,
    );
    // On a busy machine, the CPU time is what the restore would take by itself.
    ensure!(time.min(usage.cpu) < WITHIN, "that is too long");

    let began = Instant::now();
    reaches(&binary.router(&workers, &sync).await?, blocks).await?;
    println!("from a peer, they were restored in {:.2?}", began.elapsed());

    fill(&engines, 1).await?;
    let probe = Request::post("/admin/route", &json!({"model": MODEL, "prompt": [1, 2, 3]}));
    let (mut client, mut times, began) = (Client::new(router.admin()), Vec::new(), Instant::now());
    while began.elapsed() < Duration::from_secs(4) {
        times.push(client.send(&probe).await?.duration);
    }
    println!("decisions while they were saved: {}", Timings::from_iter(times));
    Ok(())
}

/// Sends each engine `prompts` new ones.
async fn fill(engines: &[Engine], prompts: usize) -> Result<()> {
    let mut filling = JoinSet::new();
    for engine in engines {
        let mut client = Client::new(engine.address());
        filling.spawn(async move {
            for _ in 0..prompts {
                let request = completion(&random_tokens(&mut Rng::new(), PROMPT_TOKENS), 1);
                ensure!(client.send(&request).await?.is_complete_stream(), "a request failed");
            }
            Ok(())
        });
    }
    filling.join_all().await.into_iter().collect()
}

async fn reaches(router: &Router, blocks: u64) -> Result<Duration> {
    let what = format!("{blocks} blocks are indexed");
    until(&what, async || Ok(total(router, "indexed_blocks").await? >= blocks)).await
}
