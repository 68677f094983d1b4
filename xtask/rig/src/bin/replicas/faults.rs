//! Routers that come and die, and a NATS server that does, under traffic that must not fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use tokio::task::JoinSet;
use warmlane_rig::{Binary, Client, Router, until};

use crate::common::{completion, random_tokens, total, warnings};
use crate::nats::Nats;
use crate::{Site, acquainted};

const STREAMS: u64 = 50;
const JOIN_WITHIN: Duration = Duration::from_secs(2);
const GONE_WITHIN: Duration = Duration::from_secs(5);
/// A busy machine can only lengthen those times, so the best of a few tries counts.
const TRIES: usize = 3;

pub(crate) async fn check(binary: &Binary) -> Result<()> {
    let (site, mut nats) = (Site::start(binary, 8, &[]).await?, Nats::start(None, &[]).await?);
    let url = nats.url();
    let (first, second) = (site.router(Some(&url)).await?, site.router(Some(&url)).await?);
    let traffic = Traffic::start(&[&first, &second]);

    let (mut joined, mut gone) = (Duration::MAX, Duration::MAX);
    for _ in 0..TRIES {
        let mut victim = site.router(Some(&url)).await?;
        let _streams = hold_streams(&victim);
        for survivor in [&first, &second] {
            sees_streams(survivor, true).await?;
        }
        let began = Instant::now();
        let newcomer = site.router(Some(&url)).await?;
        sees_streams(&newcomer, true).await?;
        joined = joined.min(began.elapsed());

        victim.process_mut().kill();
        let began = Instant::now();
        for survivor in [&first, &second, &newcomer] {
            sees_streams(survivor, false).await?;
        }
        gone = gone.min(began.elapsed());
        if joined < JOIN_WITHIN && gone < GONE_WITHIN {
            break;
        }
    }
    println!("a new router knew of {STREAMS} streams {joined:.2?} after it was started");
    println!("a killed router's {STREAMS} streams were off the books after {gone:.2?}");
    ensure!(joined < JOIN_WITHIN && gone < GONE_WITHIN, "that is too long");

    nats.process.kill();
    let streams = hold_streams(&first);
    sees_streams(&first, true).await?;
    let third = site.router(Some(&url)).await?;
    let more_traffic = Traffic::start(&[&third]);
    for router in [&first, &second, &third] {
        acquainted(&[router]).await?;
        ensure!(router.metric("warmlane_replica_connected").await? == 0.0, "the gauge is wrong");
        sees_streams(router, std::ptr::eq(router, &first)).await?;
    }
    let _nats = Nats::start(Some(nats.port), &[]).await?;
    let back = sees_streams(&second, true).await? + sees_streams(&third, true).await?;
    println!("all routers knew the load {back:.2?} after a killed NATS server was back");

    drop(streams);
    let served = traffic.stop().await? + more_traffic.stop().await?;
    for router in [&first, &second, &third] {
        until("no load is left", async || Ok(total(router, "active_requests").await? == 0)).await?;
        let mut said = warnings(router)?;
        said.retain(|warning| warning.contains("NATS") || warning.contains("reconnect"));
        ensure!(said.len() == 1, "one outage should give one warning, not {said:?}");
    }
    println!("none of {served} requests failed meanwhile");
    Ok(())
}

/// Streams that run until this is dropped.
fn hold_streams(router: &Router) -> JoinSet<()> {
    let (address, mut streams) = (router.public(), JoinSet::new());
    for seed in 0..STREAMS {
        let request = completion(&random_tokens(&mut Rng::with_seed(seed), 512), 100_000);
        streams.spawn(async move { drop(Client::new(address).send(&request).await) });
    }
    streams
}

/// Waits until `router` counts all of the streams, or none. [`Traffic`] adds only a few requests.
async fn sees_streams(router: &Router, all: bool) -> Result<Duration> {
    let expected = if all { STREAMS..STREAMS + 10 } else { 0..10 };
    let what = format!("a router counts {expected:?} requests");
    until(&what, async || Ok(expected.contains(&total(router, "active_requests").await?))).await
}

/// One client for each router, which sends short requests back to back.
struct Traffic {
    stopping: Arc<AtomicBool>,
    clients: JoinSet<Result<u64>>,
}

impl Traffic {
    fn start(routers: &[&Router]) -> Self {
        let (stopping, mut clients) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
        for router in routers {
            let (mut client, stopping) = (Client::new(router.public()), stopping.clone());
            clients.spawn(async move {
                let (mut rng, mut served) = (Rng::new(), 0);
                while !stopping.load(Ordering::Relaxed) {
                    let reply = client.send(&completion(&random_tokens(&mut rng, 256), 2)).await?;
                    ensure!(reply.is_complete_stream(), "a request failed: {}", reply.text());
                    served += 1;
                }
                Ok(served)
            });
        }
        Self { stopping, clients }
    }

    /// Gives the number of requests, unless one failed.
    async fn stop(self) -> Result<u64> {
        self.stopping.store(true, Ordering::Relaxed);
        self.clients.join_all().await.into_iter().sum()
    }
}
