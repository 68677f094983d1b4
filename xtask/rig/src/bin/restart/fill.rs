//! Engines whose caches come to hold ten million blocks between them.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use tokio::task::JoinSet;
use warmlane_rig::{Binary, Client, Engine, Router, until};

use crate::common::{completion, random_tokens, total};

pub(crate) const ENGINES: usize = 8;
const BLOCKS: u64 = 10_000_000;
/// With blocks of one token, which fill an index soonest.
const PROMPT_TOKENS: usize = 2048;

pub(crate) async fn large_engines(binary: &Binary) -> Result<Vec<Engine>> {
    let mut engines = Vec::new();
    for _ in 0..ENGINES {
        let flags = "--speedup inf --block-size 1 --kv-tokens 1400000 --replay-batches 64";
        engines.push(binary.engine(&Vec::from_iter(flags.split(' '))).await?);
    }
    Ok(engines)
}

/// Fills `engines` until `router` has indexed ten million blocks or a little more. Gives how many.
pub(crate) async fn fill_index(engines: &[Engine], router: &Router) -> Result<u64> {
    let mut blocks = 0;
    while blocks < BLOCKS {
        // In small steps, so that the router is never further behind than replay reaches.
        fill(engines, 20).await?;
        blocks += (ENGINES * 20 * (PROMPT_TOKENS - 2)) as u64;
        reaches(router, blocks).await?;
    }
    Ok(blocks)
}

/// Sends each engine `prompts` new ones.
pub(crate) async fn fill(engines: &[Engine], prompts: usize) -> Result<()> {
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

pub(crate) async fn reaches(router: &Router, blocks: u64) -> Result<Duration> {
    let what = format!("{blocks} blocks are indexed");
    until(&what, async || Ok(total(router, "indexed_blocks").await? >= blocks)).await
}
