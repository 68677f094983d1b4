//! What sync costs the router that sends, a router that listens, and the NATS server.
//!
//! Two routers get the same traffic, and two more none. One of each pair syncs, so the differences
//! in their CPU time are the cost of sync.

use anyhow::{Result, ensure};
use fastrand::Rng;
use tokio::task::JoinSet;
use warmlane_rig::{Binary, Client, Process};

use crate::common::{completion, random_tokens};
use crate::nats::Nats;
use crate::{Site, acquainted};

const CLIENTS: usize = 16;
const REQUESTS_EACH: usize = 400;
const PROMPT_TOKENS: usize = 4096;

pub(crate) async fn measure(binary: &Binary) -> Result<()> {
    let (site, nats) = (Site::start(binary, 8, &[]).await?, Nats::start(None, &[]).await?);
    let url = nats.url();
    let (sender, listener) = (site.router(Some(&url)).await?, site.router(Some(&url)).await?);
    let (alone, idle) = (site.router(None).await?, site.router(None).await?);
    acquainted(&[&sender, &listener]).await?;

    let processes =
        [sender.process(), alone.process(), listener.process(), idle.process(), &nats.process];
    let before = cpu_micros(processes)?;
    let mut clients = JoinSet::new();
    for seed in 0..CLIENTS {
        let request =
            completion(&random_tokens(&mut Rng::with_seed(seed as u64), PROMPT_TOKENS), 2);
        let mut pair = [sender.public(), alone.public()].map(Client::new);
        clients.spawn(async move {
            for turn in 0..2 * REQUESTS_EACH {
                let reply = pair[(turn + seed) % 2].send(&request).await?;
                ensure!(reply.is_complete_stream(), "a request failed: {}", reply.text());
            }
            Ok(())
        });
    }
    clients.join_all().await.into_iter().collect::<Result<()>>()?;

    let (after, requests) = (cpu_micros(processes)?, (CLIENTS * REQUESTS_EACH) as f64);
    let messages =
        sender.metric(r#"warmlane_replica_messages_total{fate="sent"}"#).await? / requests;
    let [sending, plain, listening, idling, server] =
        std::array::from_fn(|at| (after[at] - before[at]) / requests);
    println!("CPU for a request of {PROMPT_TOKENS} tokens, which took {messages:.2} messages:");
    println!("  {plain:4.0} µs to serve it without sync");
    for (what, micros) in [
        ("more with sync", sending - plain),
        ("on each other router", listening - idling),
        ("on the NATS server, for one listener", server),
    ] {
        println!("  {micros:4.0} µs {what} ({:.0} µs a message)", micros / messages);
    }
    Ok(())
}

fn cpu_micros(processes: [&Process; 5]) -> Result<Vec<f64>> {
    processes.iter().map(|process| Ok(process.usage()?.cpu.as_secs_f64() * 1e6)).collect()
}
