//! The gaps in running streams while ten million blocks are indexed, with and without snapshots.
//!
//! Streams come from an engine at its real pace. Beside them, short requests go to each of the large
//! engines in turn. These take the pool's lock on every thread of the router, and change every index,
//! so that each round saves them all. A further argument gives the seconds for each arm.

#[expect(dead_code, reason = "this program reads no log")]
#[path = "replicas/common.rs"]
mod common;
#[path = "restart/fill.rs"]
mod fill;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::sleep;
use warmlane_rig::{Binary, Client, Engine, Request, Router, Timings, Verdict};

use self::common::{completion, random_tokens};
use self::fill::{ENGINES, fill_index, large_engines, reaches};

const STREAMS: usize = 8;
const SHORT_CLIENTS: usize = 4;
/// Between one client's short requests.
const PAUSE: Duration = Duration::from_millis(20);
/// By how much snapshots may lengthen a gap.
const TARGET: Duration = Duration::from_millis(5);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (binary, arguments) = Binary::from_args()?;
    let length = Duration::from_secs(arguments.first().map_or(Ok(20), |text| text.parse())?);
    let large = large_engines(&binary).await?;
    let paced = binary.engine(&["--block-size", "1"]).await?;
    let workers = Vec::from_iter(large.iter().chain([&paced]).map(Engine::url));
    let folder = tempfile::tempdir()?;
    let path = folder.path().to_str().context("the folder's name is not text")?;
    let start = async |interval| {
        let flags = ["--state-dir", path, "--state-interval", interval];
        let router = binary.router(&workers, &flags).await?;
        router.wait_healthy(ENGINES + 1).await?;
        anyhow::Ok(router)
    };
    let traffic = Traffic { large: &large, paced: &paced, folder: folder.path(), length };

    let mut router = start("3600s").await?;
    let blocks = fill_index(&large, &router).await?;
    println!("filling {blocks} blocks: {}", Holds::of(&router).await?.longest());
    let without = traffic.run("without snapshots", &router).await?;
    router.process_mut().terminate().await?;

    let router = start("1s").await?;
    reaches(&router, blocks).await?;
    println!("restoring them: {}", Holds::of(&router).await?.longest());
    let with = traffic.run("with snapshots", &router).await?;

    ensure!(without.files_written == 0 && with.files_written >= ENGINES, "the arms do not differ");
    let longer = with.longest_gap.saturating_sub(without.longest_gap);
    let mut verdict = Verdict::default();
    verdict.expect(longer <= TARGET, format!("snapshots lengthen the longest gap by {longer:.2?}"));
    verdict.finish()
}

struct Traffic<'a> {
    large: &'a [Engine],
    paced: &'a Engine,
    folder: &'a Path,
    length: Duration,
}

struct Outcome {
    longest_gap: Duration,
    files_written: usize,
}

impl Traffic<'_> {
    async fn run(&self, name: &str, router: &Router) -> Result<Outcome> {
        let holds_before = Holds::of(router).await?;
        let mut versions = self.file_versions()?;
        let old_versions = versions.len();
        let end = Instant::now() + self.length;
        let (mut streams, mut shorts) = (JoinSet::new(), JoinSet::new());
        for _ in 0..STREAMS {
            streams.spawn(stream_gaps(router.public(), self.paced.address(), end));
        }
        for _ in 0..SHORT_CLIENTS {
            let workers = self.large.iter().map(Engine::address).collect();
            shorts.spawn(short_durations(router.public(), workers, end));
        }
        while Instant::now() < end {
            sleep(Duration::from_millis(500)).await;
            versions.extend(self.file_versions()?);
        }
        let (gaps, shorts) = (gather(streams).await?, gather(shorts).await?);
        let files_written = versions.len() - old_versions;
        let load = std::fs::read_to_string("/proc/loadavg")?;
        println!("{name}: {files_written} files written; load average {:.5}", load);
        println!("  gaps in streams: {gaps}");
        println!("  short requests:  {shorts}");
        println!("  {}", Holds::of(router).await?.since(&holds_before).longest());
        Ok(Outcome { longest_gap: gaps.quantile(1.0), files_written })
    }

    /// Each snapshot file, with when it was written.
    fn file_versions(&self) -> Result<HashSet<(std::path::PathBuf, std::time::SystemTime)>> {
        let mut versions = HashSet::new();
        for entry in std::fs::read_dir(self.folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "index") {
                let modified = path.metadata()?.modified()?;
                versions.insert((path, modified));
            }
        }
        Ok(versions)
    }
}

async fn gather(tasks: JoinSet<Result<Vec<Duration>>>) -> Result<Timings> {
    let times = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(times.into_iter().flatten().collect())
}

fn request_to(worker: SocketAddr, output_tokens: u32) -> Request {
    completion(&random_tokens(&mut Rng::new(), 16), output_tokens)
        .with_header("x-warmlane-worker", &worker.to_string())
}

async fn stream_gaps(
    router: SocketAddr,
    worker: SocketAddr,
    end: Instant,
) -> Result<Vec<Duration>> {
    let (mut client, mut gaps) = (Client::new(router), Vec::new());
    while Instant::now() < end {
        let mut last = None;
        let on_chunk = || {
            let now = Instant::now();
            gaps.extend(last.replace(now).map(|last| now - last));
        };
        let reply = client.send_and_watch(&request_to(worker, 200), on_chunk).await?;
        ensure!(reply.is_complete_stream(), "a stream failed: {}", reply.text());
    }
    Ok(gaps)
}

async fn short_durations(
    router: SocketAddr,
    workers: Vec<SocketAddr>,
    end: Instant,
) -> Result<Vec<Duration>> {
    let (mut client, mut durations) = (Client::new(router), Vec::new());
    for &worker in workers.iter().cycle().take_while(|_| Instant::now() < end) {
        let reply = client.send(&request_to(worker, 1)).await?;
        ensure!(reply.is_complete_stream(), "a short request failed: {}", reply.text());
        durations.push(reply.duration);
        sleep(PAUSE).await;
    }
    Ok(durations)
}

/// The buckets of the pool's lock holds: each bound in seconds, with the holds within it.
struct Holds(Vec<(f64, u64)>);

impl Holds {
    async fn of(router: &Router) -> Result<Self> {
        let text = Client::new(router.admin()).send(&Request::get("/metrics")).await?.text();
        let bucket = |line: &str| {
            let line = line.strip_prefix("warmlane_pool_lock_hold_seconds_bucket")?;
            let (bound, count) = line.split_once("le=\"")?.1.split_once("\"} ")?;
            Some((bound.parse().ok()?, count.parse().ok()?))
        };
        Ok(Self(text.lines().filter_map(bucket).collect()))
    }

    fn since(mut self, earlier: &Self) -> Self {
        for ((_, count), (_, before)) in self.0.iter_mut().zip(&earlier.0) {
            *count -= before;
        }
        self
    }

    /// Says in which bucket the longest hold lies, and how many were over a millisecond.
    fn longest(&self) -> String {
        let Some(&(_, all)) = self.0.last() else { return "no lock holds are published".into() };
        let bounds = self.0.iter().filter(|&&(_, count)| count == all).map(|&(bound, _)| bound);
        let longest = 1e3 * bounds.fold(f64::INFINITY, f64::min);
        let short =
            self.0.iter().rfind(|&&(bound, _)| bound <= 1e-3).map_or(0, |&(_, count)| count);
        format!("{all} lock holds, {} over 1 ms, none over {longest} ms", all - short)
    }
}
