//! `ranking WARMLANE [TRACE]`: do `serve` and `sim-engine` rank the policies as `replay` does?

mod trace;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use warmlane_rig::{Binary, Client, Request, Verdict, allow_many_descriptors};

use crate::trace::Arrival;

const POLICIES: [&str; 3] = ["round-robin", "linear", "latency"];
const REQUESTS: usize = 600;
const WORKERS: usize = 4;
const KV_TOKENS: &str = "--kv-tokens=2000000";
/// Both sides run engines three times as fast as the default, so that a policy takes a minute.
const PROFILE: &str = "step_ms = 2\ntoken_us = 9.333\nattention_ns = 0.333\nkv_read_ns = 15\n";
/// For engines of that speed, this is 1.3 times the trace's load.
const SPEEDUP: f64 = 3.9;
/// A ranking says something only if replay's mean TTFTs are at least this factor apart.
const CLEAR_LEAD: f64 = 1.2;
const HIT_RATE_TOLERANCE: f64 = 0.03;

struct Outcome {
    mean_ttft_ms: f64,
    hit_rate: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (binary, arguments) = Binary::from_args()?;
    allow_many_descriptors(4 * REQUESTS as u64)?;
    let rows = match &arguments[..] {
        [] => trace::made_up(REQUESTS),
        [path] => trace::read(path, REQUESTS)?,
        _ => bail!("give at most the path of a trace"),
    };
    let (arrivals, folder) = (trace::arrivals(&rows)?, TempDir::new()?);
    let [trace, profile] = ["trace.jsonl", "profile.toml"].map(|name| folder.path().join(name));
    fs::write(&trace, rows.iter().map(|row| format!("{row}\n")).collect::<String>())?;
    fs::write(&profile, PROFILE)?;
    let fleet = [KV_TOKENS, &format!("--profile={}", profile.display())];

    println!("{} requests on {WORKERS} simulated workers", arrivals.len());
    println!("policy       mean TTFT: replay    serve   hit rate: replay   serve");
    let mut outcomes = Vec::new();
    for policy in POLICIES {
        let replayed = replay(&binary, policy, &fleet, &trace)?;
        let served = serve(&binary, policy, &fleet, &arrivals).await?;
        let [expected, found] = [&replayed, &served].map(|outcome| 100.0 * outcome.hit_rate);
        println!(
            "{policy:<12} {:>14.0} ms {:>5.0} ms {expected:>17.1}% {found:>6.1}%",
            replayed.mean_ttft_ms, served.mean_ttft_ms
        );
        outcomes.push((policy, replayed, served));
    }

    let mut verdict = Verdict::default();
    outcomes.sort_by(|(_, a, _), (_, b, _)| a.mean_ttft_ms.total_cmp(&b.mean_ttft_ms));
    for ((faster, replayed, served), (slower, next_replayed, next_served)) in
        outcomes.iter().zip(&outcomes[1..])
    {
        let expected = next_replayed.mean_ttft_ms / replayed.mean_ttft_ms;
        let found = next_served.mean_ttft_ms / served.mean_ttft_ms;
        let what = format!("{slower} takes {expected:.2} times as long as {faster} in replay");
        verdict.expect(expected >= CLEAR_LEAD, format!("{what}, which must be a clear lead"));
        verdict.expect(found > 1.0, format!("and {found:.2} times through serve"));
    }
    for (policy, replayed, served) in &outcomes {
        verdict.expect(
            (replayed.hit_rate - served.hit_rate).abs() <= HIT_RATE_TOLERANCE,
            format!("{policy}'s hit rates are within {:.0} points", 100.0 * HIT_RATE_TOLERANCE),
        );
    }
    verdict.finish()
}

fn replay(binary: &Binary, policy: &str, fleet: &[&str], trace: &Path) -> Result<Outcome> {
    let mut command = binary.command("replay");
    command.arg(trace).args(["--json", "--policy", policy]).args(fleet);
    let output =
        command.args([format!("--workers={WORKERS}"), format!("--speedup={SPEEDUP}")]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result = serde_json::from_slice::<Value>(&output.stdout)?["results"][0].take();
    Ok(Outcome {
        mean_ttft_ms: result["ttft_ms"]["mean"].as_f64().context("no mean TTFT")?,
        hit_rate: result["hit_rate"].as_f64().context("no hit rate")?,
    })
}

/// Sends every request at its time to a new router with new engines.
async fn serve(
    binary: &Binary,
    policy: &str,
    fleet: &[&str],
    arrivals: &[Arrival],
) -> Result<Outcome> {
    let mut engines = Vec::new();
    for _ in 0..WORKERS {
        engines.push(binary.engine(fleet).await?);
    }
    let urls: Vec<&str> = engines.iter().map(|engine| engine.url()).collect();
    let router = binary.router(&urls, &["--policy", policy]).await?;
    router.wait_healthy(WORKERS).await?;

    let start = Instant::now();
    let requests = arrivals.iter().map(|Arrival { at, request }| {
        send_at(start + at.div_f64(SPEEDUP), Client::new(router.public()), request.clone())
    });
    let (mut waited, mut prompt_tokens, mut cached_tokens) = (Duration::ZERO, 0.0, 0.0);
    for answered in JoinSet::from_iter(requests).join_all().await {
        let (ttft, usage) = answered?;
        waited += ttft;
        prompt_tokens += usage["prompt_tokens"].as_f64().context("a reply has no usage")?;
        cached_tokens += usage["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap_or(0.0);
    }
    Ok(Outcome {
        mean_ttft_ms: 1e3 * waited.as_secs_f64() / arrivals.len() as f64,
        hit_rate: cached_tokens / prompt_tokens,
    })
}

/// The time to the first token, and the reply's usage.
async fn send_at(due: Instant, mut client: Client, request: Request) -> Result<(Duration, Value)> {
    sleep_until(due).await;
    let reply = client.send(&request).await?;
    ensure!(reply.is_complete_stream(), "status {}: {:.500}", reply.status, reply.text());
    // Parsing every event would take CPU time from the engines.
    let text = reply.text();
    let mut from_last = text.rsplit("data: ").filter_map(|data| serde_json::from_str(data).ok());
    let mut last: Value = from_last.next().context("a reply has no events")?;
    Ok((reply.first_token.unwrap_or(reply.duration), last["usage"].take()))
}
