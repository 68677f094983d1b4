//! Each way that a snapshot can be of no use gives a warning and a cold start, unless a peer helps.

use std::fs;

use anyhow::{Context, Result, ensure};
use warmlane_rig::{Binary, Router, until};

use crate::bench::{Bench, CACHED_PROMPTS, REPLAY_BATCHES};
use crate::common::{total, warnings};
use crate::nats::Nats;

const NEWER: &[u8] = include_bytes!("snapshot-from-the-future.bin");

pub(crate) async fn check(binary: &Binary) -> Result<()> {
    let nats = Nats::start(None, &[]).await?;
    let sync = ["--replica-sync", &nats.url()];
    let mut bench = Bench::start(binary, &sync).await?;

    let mut router = bench.router(&["--state-interval", "1h"]).await?;
    bench.send(CACHED_PROMPTS).await?;
    bench.expect_exact(&router).await?;
    router.process_mut().terminate().await?;
    let file = bench.file()?.context("no snapshot was written on shutdown")?;
    let good = fs::read(&file)?;

    let (first, second) = (bench.router(&[]).await?, bench.router(&[]).await?);
    warns(&second, "another router keeps its state in").await?;
    bench.expect_exact(&second).await?;
    drop((first, second));

    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    for (bytes, fault) in
        [(&good[..good.len() / 2], "truncated"), (&flipped, "corrupt"), (NEWER, "newer Warmlane")]
    {
        fs::write(&file, bytes)?;
        let mut router = bench.router(&[]).await?;
        warns(&router, fault).await?;
        bench.expect_cold(&router).await?;
        router.process_mut().terminate().await?;
    }
    ensure!(fs::read(file.with_extension("index.format-60000"))? == NEWER, "a newer file is lost");

    let beneath_a_file = file.join("state").display().to_string();
    let router = binary.router(&[bench.engine.url()], &["--state-dir", &beneath_a_file]).await?;
    router.wait_healthy(1).await?;
    warns(&router, "cannot write").await?;

    fs::write(&file, &good)?;
    bench.send(2 * REPLAY_BATCHES).await?;
    let router = bench.router(&[]).await?;
    warns(&router, "replay").await?;
    bench.expect_cold(&router).await?;
    drop(router);

    for stale_file in [true, false] {
        if !stale_file {
            fs::remove_file(&file)?;
        }
        let mut router = bench.router(&sync).await?;
        router.process_mut().line_with("index restored from a peer").await?;
        bench.expect_exact(&router).await?;
    }

    fs::write(&file, &good)?;
    bench.engine.restart().await?;
    let router = bench.router(&[]).await?;
    warns(&router, "the engine restarted").await?;
    ensure!(total(&router, "indexed_blocks").await? == 0, "another process's index was restored");
    drop(router);

    for (flags, change) in [
        (["--model", "other"], "model"),
        (["--engine", "sglang"], "engine"),
        (["--block-size", "32"], "block size"),
    ] {
        bench.engine = binary.engine(&flags).await?;
        let router = bench.router(&["--tokenizer", warmlane_rig::MODEL]).await?;
        warns(&router, &format!("the {change} has changed")).await?;
        ensure!(total(&router, "indexed_blocks").await? == 0, "another {change}'s was restored");
    }
    println!("each unusable snapshot gave its warning and a cold start, or a peer's index");
    Ok(())
}

async fn warns(router: &Router, text: &str) -> Result<()> {
    let said = async || Ok(warnings(router)?.iter().any(|warning| warning.contains(text)));
    let waited = until(&format!("a warning says {text:?}"), said).await;
    waited.map(drop).with_context(|| router.process().log().unwrap_or_default())
}
