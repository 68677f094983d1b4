//! A router under a policy of your own: `custom_policy WORKER_URL LISTEN_ADDRESS`.

use warmlane_router::{Candidate, Context, Policy, Router, Scorecard};

/// Sends each request to where the least of it is left to compute.
struct Warmest;

impl Policy for Warmest {
    fn score(&self, context: &Context, candidates: &[Candidate]) -> Scorecard {
        let terms = &["overlap_blocks", "cost_uncached"];
        let mut card = Scorecard::new("warmest", terms, candidates.len());
        for one in candidates {
            let cost = f64::from(one.uncached_tokens());
            card.push(one.slot, &[context.blocks(one.device_tokens), cost], cost);
        }
        card
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [worker, address] = &arguments[..] else {
        return Err("usage: custom_policy WORKER_URL LISTEN_ADDRESS".into());
    };
    let router =
        Router::builder().workers([worker.parse()?]).policy(|| Box::new(Warmest)).start()?;
    router.ready().await;

    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    router.serve(listener, std::future::pending()).await;
    Ok(())
}
