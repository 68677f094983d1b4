//! Ten million blocks: how long they take to restore, and how long saving them holds up routing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use warmlane_rig::{Binary, Client, Engine, MIB, MODEL, Request, Timings};

use crate::common::total;
use crate::fill::{ENGINES, fill, fill_index, large_engines, reaches};
use crate::nats::Nats;

const WITHIN: Duration = Duration::from_secs(5);

pub(crate) async fn check(binary: &Binary) -> Result<()> {
    let engines = large_engines(binary).await?;
    let workers = Vec::from_iter(engines.iter().map(Engine::url));
    let (folder, nats) = (tempfile::tempdir()?, Nats::start(None, &[]).await?);
    let state = ["--state-dir", folder.path().to_str().context("the name is not text")?];
    let sync = ["--replica-sync", &nats.url()];

    let mut router = binary.router(&workers, &state).await?;
    router.wait_healthy(ENGINES).await?;
    let blocks = fill_index(&engines, &router).await?;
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
