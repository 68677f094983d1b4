//! A long run at high concurrency, while engines crash and clients hang up.
//!
//! Arguments: `BINARY [REQUESTS [CLIENTS]]`.

mod clients;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::task::JoinSet;
use tokio::time::sleep;
use warmlane_rig::{
    Binary, Client, Engine, MIB, Request, Router, Timings, Usage, Verdict, allow_many_descriptors,
    until,
};

use crate::clients::{Ending, Quota};

const ENGINES: usize = 4;
const CRASHES: usize = 20;
/// Slow steps that take any batch, so that every client's stream is open most of the time.
const PROFILE: &str = "step_ms = 250\ntoken_us = 1";
/// Caches small enough to be full early in the run, so that later growth is a leak.
const KV_TOKENS: &str = "400000";
const TOKENIZER_CACHE: &str = "4MiB";
/// How much more the last quarter of the run may take than the second.
const GROWTH: f64 = 1.1;
const BACK_IN_USE: Duration = Duration::from_secs(3);

struct Crash {
    worker: String,
    killing: Range<Instant>,
    /// From the new process's listening to the first request that the router gave it.
    back_in_use: Duration,
}

struct Sample {
    quarter: usize,
    usage: Usage,
    active_requests: f64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let (binary, sizes) = Binary::from_args()?;
    let size = |place: usize, default| sizes.get(place).map_or(Ok(default), |text| text.parse());
    let (quota, clients) = (Arc::new(Quota::new(size(0, 100_000)?)), size(1, 2000)?);
    allow_many_descriptors(4 * clients as u64 + 1024)?;

    let profile = tempfile::NamedTempFile::new()?;
    std::fs::write(&profile, PROFILE)?;
    let flags =
        ["--profile", profile.path().to_str().context("no path")?, "--kv-tokens", KV_TOKENS];
    let mut engines = Vec::new();
    for _ in 0..ENGINES {
        engines.push(binary.engine(&flags).await?);
    }
    let urls = Vec::from_iter(engines.iter().map(Engine::url));
    let router = binary.router(&urls, &["--tokenizer-cache", TOKENIZER_CACHE]).await?;
    router.wait_healthy(ENGINES).await?;
    let (idle, began) = (router.process().usage()?, Instant::now());

    let mut crowd = JoinSet::new();
    for seed in 0..clients as u64 {
        let (address, quota) = (router.public(), quota.clone());
        crowd.spawn(async move { clients::converse(address, seed, &quota).await });
    }
    let (crashes, samples) =
        tokio::try_join!(crash_in_turn(&router, &mut engines, &quota), watch(&router, &quota))?;
    let endings = Vec::from_iter(crowd.join_all().await.into_iter().flatten());

    let cpu = (router.process().usage()?.cpu - idle.cpu).div_f64(endings.len() as f64);
    let most_active = samples.iter().map(|sample| sample.active_requests).fold(0.0, f64::max);
    println!("      {} requests in {:.0?}, from {clients} clients", endings.len(), began.elapsed());
    println!(
        "      up to {most_active} on workers at once; {cpu:.0?} of the router's CPU for each"
    );
    let mut verdict = Verdict::default();
    verdict.expect(most_active >= 0.9 * clients as f64, "nearly all were served at once");
    judge_endings(&endings, &crashes, &mut verdict);
    judge_recovery(&router, &crashes, &mut verdict).await?;
    judge_levels(&samples, &mut verdict);
    judge_leaks(&router, &engines, idle, &mut verdict).await?;
    verdict.finish()
}

/// Kills one engine at a time, at even steps through the first nine tenths of the run.
async fn crash_in_turn(
    router: &Router,
    engines: &mut [Engine],
    quota: &Quota,
) -> Result<Vec<Crash>> {
    let mut crashes = Vec::new();
    for number in 1..=CRASHES {
        let due = quota.total * 9 / 10 * number / CRASHES;
        until("the run goes on", async || Ok(quota.taken() >= due)).await?;
        if quota.taken() > quota.total * 19 / 20 {
            break;
        }
        let (engine, before) = (&mut engines[number % ENGINES], Instant::now());
        engine.kill();
        let (killing, worker) = (before..Instant::now(), engine.address().to_string());
        // Every other one comes back before any probe can have missed it.
        sleep(Duration::from_secs(number as u64 % 2)).await;
        engine.restart().await?;
        let in_use = async || Ok(running(engine).await? > 0.0 || quota.taken() == quota.total);
        let back_in_use = until("a restarted engine is in use", in_use).await?;
        router.wait_healthy(ENGINES).await?;
        crashes.push(Crash { worker, killing, back_in_use });
    }
    Ok(crashes)
}

/// The requests that an engine itself says it has.
async fn running(engine: &Engine) -> Result<f64> {
    let metrics = Client::new(engine.address()).send(&Request::get("/metrics")).await?.text();
    let gauges = metrics.lines().filter(|line| line.starts_with("vllm:num_requests_"));
    let values = gauges.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
    values.reduce(|sum, value| sum + value).context("the engine has no gauge of its requests")
}

async fn watch(router: &Router, quota: &Quota) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    while quota.taken() < quota.total {
        samples.push(Sample {
            quarter: 4 * quota.taken() / quota.total,
            usage: router.process().usage()?,
            active_requests: router.metric("warmlane_worker_active_requests").await?,
        });
        sleep(Duration::from_millis(250)).await;
    }
    Ok(samples)
}

fn judge_endings(endings: &[Ending], crashes: &[Crash], verdict: &mut Verdict) {
    let (mut completed, mut hung_up, mut broke, mut unexplained) = (Vec::new(), 0, 0, 0);
    let mut failures = BTreeMap::<&str, usize>::new();
    for ending in endings {
        match ending {
            Ending::Completed(first_token) => completed.push(*first_token),
            Ending::HungUp => hung_up += 1,
            Ending::Broke { worker, began, ended } => {
                let explains = |Crash { worker: killed, killing, .. }: &Crash| {
                    killed == worker && *began <= killing.end && killing.start <= *ended
                };
                broke += 1;
                unexplained += usize::from(!crashes.iter().any(explains));
            }
            Ending::Failed(why) => *failures.entry(why).or_default() += 1,
        }
    }
    let first_tokens: Timings = completed.iter().flatten().copied().collect();
    println!("      {} completed, {hung_up} hung up; first token: {first_tokens}", completed.len());
    verdict.expect(
        broke > 0 && unexplained == 0,
        format!("{broke} streams ended with an error event, {unexplained} not on a killed engine"),
    );
    let failed: usize = failures.values().sum();
    verdict.expect(failed == 0, format!("{failed} requests failed in any other way"));
    failures.iter().take(10).for_each(|(why, count)| println!("      {count} x {why}"));
}

async fn judge_recovery(router: &Router, crashes: &[Crash], verdict: &mut Verdict) -> Result<()> {
    let retries = router.metric("warmlane_retries_total").await?;
    verdict.expect(retries > 0.0, format!("{retries} attempts moved to another worker"));
    let back: Timings = crashes.iter().map(|crash| crash.back_in_use).collect();
    verdict.expect(
        !crashes.is_empty() && back.quantile(1.0) <= BACK_IN_USE,
        format!("{} restarted engines were back in use after {back}", crashes.len()),
    );
    verdict.expect(!router.process().log()?.contains("panicked"), "nothing panicked");
    Ok(())
}

fn judge_levels(samples: &[Sample], verdict: &mut Verdict) {
    let mut levels_off = |what: &str, of: fn(&Usage) -> u64| {
        let most = [0, 1, 2, 3].map(|quarter| {
            let samples = samples.iter().filter(|sample| sample.quarter == quarter);
            samples.map(|sample| of(&sample.usage)).max().unwrap_or_default()
        });
        let holds = most[3] as f64 <= GROWTH * most[1] as f64;
        verdict.expect(holds, format!("{what} level off; the most in each quarter: {most:?}"));
    };
    levels_off("resident MiB", |usage| usage.rss / MIB);
    levels_off("descriptors", |usage| usage.descriptors as u64);
}

async fn judge_leaks(
    router: &Router,
    engines: &[Engine],
    idle: Usage,
    verdict: &mut Verdict,
) -> Result<()> {
    let mut settled = |what: &str, waited: Result<Duration>| match waited {
        Ok(waited) => verdict.expect(true, format!("{what} after {waited:.1?}")),
        Err(error) => verdict.expect(false, format!("{what}: {error:#}")),
    };
    let gauges =
        ["worker_active_requests", "worker_active_blocks", "worker_prefill_tokens", "queue_depth"];
    for gauge in gauges.into_iter().chain(["body_bytes"]).map(|name| format!("warmlane_{name}")) {
        let is_zero = async || Ok(router.metric(&gauge).await? == 0.0);
        settled(&format!("{gauge} is 0"), until("it is", is_zero).await);
    }
    let all_idle = async || {
        for engine in engines {
            if running(engine).await? > 0.0 {
                return Ok(false);
            }
        }
        Ok(true)
    };
    settled("the engines are idle", until("they are", all_idle).await);
    // A probe's connection to each engine may be open at any moment.
    let most = idle.descriptors + 2 * ENGINES;
    let closed = async || Ok(router.process().usage()?.descriptors <= most);
    settled(&format!("at most {most} descriptors are left"), until("so few are", closed).await);
    Ok(())
}
