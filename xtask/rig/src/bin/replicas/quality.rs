//! Three routers beside one, and beside three that do not sync.
//!
//! Each arm has eight engines of its own, and all three get the same requests at the same moments,
//! so that whatever else the machine does slows them alike.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use warmlane_rig::{Binary, Client, Request, Router, Timings};

use crate::common::{completion, random_tokens};
use crate::nats::Nats;
use crate::{Site, acquainted};

/// Slow engines keep the time to first token far above the machine's noise.
const ENGINE: [&str; 4] = ["--speedup", "0.25", "--kv-tokens", "200000"];
const CHATS_PER_SECOND: f64 = 7.0;
const ROUND: Duration = Duration::from_secs(45);
/// A round that misses the bound is pooled with another before the check fails.
const MOST_ROUNDS: u64 = 2;
const TOLERANCE: f64 = 0.1;

struct Arm<'a> {
    name: &'static str,
    routers: Vec<Router>,
    outcomes: Vec<Outcome>,
    _site: Site<'a>,
}

struct Outcome {
    first_token: Duration,
    prompt_tokens: u64,
    cached_tokens: u64,
}

impl<'a> Arm<'a> {
    async fn start(
        binary: &'a Binary,
        name: &'static str,
        count: usize,
        nats: Option<&str>,
    ) -> Result<Self> {
        let (site, mut routers) = (Site::start(binary, 8, &ENGINE).await?, Vec::new());
        for _ in 0..count {
            routers.push(site.router(nats).await?);
        }
        Ok(Self { name, routers, outcomes: Vec::new(), _site: site })
    }

    fn mean_ttft(&self) -> f64 {
        let sum: Duration = self.outcomes.iter().map(|one| one.first_token).sum();
        sum.as_secs_f64() / self.outcomes.len() as f64
    }

    fn hit_rate(&self) -> f64 {
        let sum =
            |tokens: fn(&Outcome) -> u64| self.outcomes.iter().map(tokens).sum::<u64>() as f64;
        sum(|one| one.cached_tokens) / sum(|one| one.prompt_tokens)
    }
}

pub(crate) async fn check(binary: &Binary) -> Result<()> {
    let nats = Nats::start(None, &[]).await?;
    let mut arms = [
        Arm::start(binary, "one router", 1, None).await?,
        Arm::start(binary, "three, with sync", 3, Some(&nats.url())).await?,
        Arm::start(binary, "three, without", 3, None).await?,
    ];
    acquainted(&Vec::from_iter(&arms[1].routers)).await?;

    let close = |[one, synced, _]: &[Arm<'_>; 3]| {
        synced.mean_ttft() <= (1.0 + TOLERANCE) * one.mean_ttft()
            && synced.hit_rate() >= (1.0 - TOLERANCE) * one.hit_rate()
    };
    for seed in 0..MOST_ROUNDS {
        play(&mut arms, seed).await?;
        for arm in &arms {
            println!(
                "{:<17} {} requests, hit rate {:.1}%, mean TTFT {:.0} ms ({:.2} of one router's), {}",
                arm.name,
                arm.outcomes.len(),
                100.0 * arm.hit_rate(),
                1e3 * arm.mean_ttft(),
                arm.mean_ttft() / arms[0].mean_ttft(),
                Timings::from_iter(arm.outcomes.iter().map(|one| one.first_token)),
            );
        }
        if close(&arms) {
            break;
        }
    }
    ensure!(close(&arms), "three routers with sync are more than 10% behind one");
    Ok(())
}

/// Chats of four turns on one of four system prompts, in order of time.
fn workload(rng: &mut Rng) -> Vec<(Duration, Request)> {
    let systems = [(); 4].map(|()| random_tokens(rng, 1024));
    let (mut requests, mut start) = (Vec::new(), Duration::ZERO);
    while start < ROUND {
        start += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / CHATS_PER_SECOND);
        let (mut prompt, mut at) = (systems[rng.usize(..4)].clone(), start);
        for added in [rng.usize(1000..4000), rng.usize(300..1000), 500, rng.usize(300..1000)] {
            prompt.extend(random_tokens(rng, added));
            requests.extend((at < ROUND).then(|| (at, completion(&prompt, 8))));
            at += Duration::from_millis(rng.u64(1500..4000));
        }
    }
    requests.sort_by_key(|(at, _)| *at);
    requests
}

/// Sends each request to a random router of each arm, as a load balancer would.
async fn play(arms: &mut [Arm<'_>; 3], seed: u64) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let (requests, mut running) = (workload(&mut rng), JoinSet::new());
    let start = Instant::now();
    for (at, request) in requests {
        sleep_until(start + at).await;
        let (mut order, draw) = ([0, 1, 2], rng.usize(..3));
        rng.shuffle(&mut order);
        for arm in order {
            let (routers, request) = (&arms[arm].routers, request.clone());
            let address = routers[draw % routers.len()].public();
            running.spawn(async move { (arm, send(address, &request).await) });
        }
    }
    for (arm, outcome) in running.join_all().await {
        arms[arm].outcomes.push(outcome?);
    }
    Ok(())
}

async fn send(address: SocketAddr, request: &Request) -> Result<Outcome> {
    let reply = Client::new(address).send(request).await?;
    ensure!(reply.is_complete_stream(), "a request failed: {}", reply.text());
    let usage = reply.events().last().context("no events")?["usage"].take();
    Ok(Outcome {
        first_token: reply.first_token.context("no first token")?,
        prompt_tokens: usage["prompt_tokens"].as_u64().context("no usage")?,
        cached_tokens: usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0),
    })
}
