//! SIGKILL at random moments, half of them chosen to fall while a snapshot is being written.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use warmlane_rig::{Binary, until};

use crate::bench::{Bench, CACHED_PROMPTS};
use crate::common::{total, warnings};

const KILLS: usize = 50;

pub(crate) async fn check(binary: &Binary) -> Result<()> {
    let mut bench = Bench::start(binary, &[]).await?;
    let flags = ["--state-interval", "1ms"];
    let mut router = bench.router(&flags).await?;
    bench.send(CACHED_PROMPTS * 5 / 4).await?;
    let mut in_mid_write = 0;
    let partial = bench.folder.path().join("warmlane.partial");
    for round in 0..KILLS {
        // However slow the disk, the file must not fall further behind than replay reaches.
        bench.expect_exact(&router).await?;
        for _ in 0..2 {
            let read = |bench: &Bench<'_>| anyhow::Ok(bench.file()?.map(fs::read).transpose()?);
            let before = read(&bench)?;
            bench.send(1).await?;
            until("a snapshot is written", async || Ok(read(&bench)? != before)).await?;
        }

        let burst = bench.rng.usize(1..25);
        bench.send(burst).await?;
        let (began, aimed) = (Instant::now(), round % 2 == 0);
        let wait = Duration::from_micros(if aimed { 200_000 } else { bench.rng.u64(..10_000) });
        while began.elapsed() < wait && !(aimed && partial.exists()) {
            std::thread::yield_now();
        }
        router.process_mut().kill();
        in_mid_write += usize::from(partial.exists());
        bench.send(10).await?;

        router = bench.router(&flags).await?;
        router.process_mut().line_with("index restored").await?;
        let said = warnings(&router)?;
        ensure!(!said.iter().any(|warning| warning.contains("snapshot")), "{said:?}");
    }
    bench.expect_exact(&router).await?;
    let blocks = total(&router, "indexed_blocks").await?;
    println!(
        "after each of {KILLS} kills, {in_mid_write} of them in mid-write, all {blocks} blocks \
         came back exactly"
    );

    let without_state = binary.router(&[bench.engine.url()], &[]).await?;
    without_state.wait_healthy(1).await?;
    bench.expect_cold(&without_state).await?;
    println!("replay alone brought back {}", total(&without_state, "indexed_blocks").await?);
    Ok(())
}
