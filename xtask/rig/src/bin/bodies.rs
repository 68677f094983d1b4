//! Very large bodies leave the router's memory under a bound that its settings give.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::json;
use tokio::task::JoinSet;
use warmlane_rig::{Binary, Client, Engine, MIB, MODEL, Request, Router, Verdict, prose, until};

/// The defaults of `--max-body-size` and `--max-bytes-in-flight`.
const MAX_BODY: u64 = 32 * MIB;
const IN_FLIGHT: u64 = 256 * MIB;
/// A small cache leaves less room in which a leak could hide.
const TOKENIZER_CACHE: u64 = 8 * MIB;
/// What tokenizing a body may take beside the body itself, as a multiple of its size.
const WORKING_COPIES: u64 = 8;

/// The engine's context, which every large prompt here is far past.
const CONTEXT: u64 = 131_072;

const HUGE: usize = 64_000_000;
const LARGE: usize = 20_000_000;
const CROWD: usize = 100;
/// So many messages are each as short as real ones.
const MANY: usize = 20_000;
const CHAT: &str = "/v1/chat/completions";

#[tokio::main]
async fn main() -> Result<()> {
    let (binary, _) = Binary::from_args()?;
    let engine = binary.engine(&["--max-model-len", &CONTEXT.to_string()]).await?;
    let mut verdict = Verdict::default();

    let trial = Trial::start(&binary, &engine, MAX_BODY).await?;
    let huge = chat_of(CHAT, &prose(1, HUGE), 1);
    let status = Client::new(trial.router.public()).send(&huge).await?.status;
    verdict.expect(status == 413, format!("a 64 MB body gets {status}"));
    trial.finish(16 * MIB, &mut verdict).await?;

    let trial = Trial::start(&binary, &engine, 64 * MIB).await?;
    trial.flood("a 64 MB body, with --max-body-size 64MiB", &huge, 1, &mut verdict).await?;
    trial.finish((1 + WORKING_COPIES) * 64 * MIB + TOKENIZER_CACHE, &mut verdict).await?;

    // The router tokenizes this many bodies of one size at once.
    let turns = (std::thread::available_parallelism()?.get() / 2).clamp(1, 8) as u64;
    let bound = IN_FLIGHT + turns * WORKING_COPIES * MAX_BODY + TOKENIZER_CACHE;
    for (count, unbroken) in [(1, false), (3, false), (MANY, false), (1, true), (40, true)] {
        // One long word is the hardest text for a tokenizer, which has to merge it whole.
        let (space, shape) = if unbroken { ("x", "one word") } else { (" ", "prose") };
        let text = prose(2, LARGE / count).replace(' ', space);
        let title = format!("{CROWD} bodies of 20 MB at once, each {count} x {shape}");
        let trial = Trial::start(&binary, &engine, MAX_BODY).await?;
        let tokens = trial.flood(&title, &chat_of(CHAT, &text, count), CROWD, &mut verdict).await?;
        verdict.expect(tokens == CONTEXT, format!("one is booked as {tokens} of {CONTEXT} tokens"));
        trial.finish(bound, &mut verdict).await?;
    }
    verdict.finish()
}

/// A chat of `count` messages, each `text`.
fn chat_of(path: &str, text: &str, count: usize) -> Request {
    let messages = vec![json!({"role": "user", "content": text}); count];
    Request::post(path, &json!({"model": MODEL, "max_tokens": 1, "messages": messages}))
}

/// A new router, whose peak memory is therefore that of one trial.
struct Trial {
    router: Router,
    idle_rss: u64,
}

impl Trial {
    async fn start(binary: &Binary, engine: &Engine, max_body: u64) -> Result<Self> {
        // No upload may time out only because the machine is busy.
        let cache = format!("--tokenizer-cache={TOKENIZER_CACHE}");
        let flags = ["--max-body-size", &max_body.to_string(), "--client-timeout", "10m", &cache];
        let router = binary.router(&[engine.url()], &flags).await?;
        router.wait_healthy(1).await?;
        Ok(Self { idle_rss: router.process().usage()?.rss, router })
    }

    /// Sends `count` copies at once. Each is either refused or routed, and no model has the context
    /// for a routed one, so the engine answers 400. Gives the router's count of its tokens.
    async fn flood(
        &self,
        title: &str,
        request: &Request,
        count: usize,
        verdict: &mut Verdict,
    ) -> Result<u64> {
        let mut uploads = JoinSet::new();
        for _ in 0..count {
            let (mut client, request) = (Client::new(self.router.public()), request.clone());
            uploads.spawn(async move { client.send(&request).await });
        }
        let (mut statuses, mut routed) = (BTreeMap::<u16, usize>::new(), None);
        for reply in uploads.join_all().await {
            let reply = reply?;
            *statuses.entry(reply.status).or_default() += 1;
            routed = routed.or((reply.status == 400).then_some(reply));
        }
        let expected = statuses.keys().all(|status| [400, 429].contains(status));
        verdict.expect(expected && routed.is_some(), format!("{title}: statuses {statuses:?}"));

        let routed = routed.context("none reached the engine")?;
        let id = routed.header("x-request-id").context("a reply has no request id")?;
        let record = self.router.ask(&Request::get(&format!("/admin/decisions/{id}"))).await?;
        record["decisions"][0]["prompt_tokens"].as_u64().context("it has no decision")
    }

    async fn finish(self, bound: u64, verdict: &mut Verdict) -> Result<()> {
        let all_freed = async || Ok(self.router.metric("warmlane_body_bytes").await? == 0.0);
        until("every body is freed", all_freed).await?;
        self.router.wait_healthy(1).await?;
        let small = Client::new(self.router.public()).send(&Request::chat("Hello", 2)).await?;
        let usage = self.router.process().usage()?;
        let [idle, peak, now, most] =
            [self.idle_rss, usage.peak_rss, usage.rss, self.idle_rss + bound].map(|b| b / MIB);
        verdict.expect(
            usage.peak_rss <= self.idle_rss + bound && small.is_complete_stream(),
            format!("it serves on; MiB: {idle} idle, {peak} at the peak (bound {most}), {now} now"),
        );
        Ok(())
    }
}
