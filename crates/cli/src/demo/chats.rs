//! The demo's clients: conversations that grow by a pasted document each turn.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use fastrand::Rng;
use futures_util::future::try_join_all;
use http::{HeaderMap, HeaderName};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use warmlane_core::Target;
use warmlane_engines::{Api, Call, Engines};
use warmlane_host::{Backend, Progress, Usage};
use warmlane_prompt::BUILTIN_MODEL;

const SYSTEM_PROMPTS: u64 = 3;
const SYSTEM_WORDS: usize = 600;
const TURN_WORDS: usize = 900;
const REPLY_TOKENS: u32 = 16;
const LONGEST_PAUSE_MS: u64 = 1200;
const WORDS: &str = "the of and to in is that for it with as was on be by at this have from or \
    had not but what all were when there can which their time will about many then them would \
    like so these long make thing see two more day could go come did number sound people water";

/// What the clients measured.
pub(super) struct Figures {
    pub(super) requests: usize,
    /// The share of prompt tokens that the engines reported as cached.
    pub(super) hit_rate: f64,
    pub(super) mean_ttft: Duration,
    pub(super) p90_ttft: Duration,
}

/// One request, as its client saw it.
struct Turn {
    sent: Instant,
    ttft: Option<Duration>,
    usage: Usage,
    failure: Option<String>,
}

/// Runs `chats` conversations at once with the router at `address`. They are the same each time.
pub(super) async fn run(
    address: SocketAddr,
    label: &str,
    chats: u32,
    turns: u32,
) -> anyhow::Result<Figures> {
    // The router is an OpenAI server like any worker, so the engines' client can call it.
    let (client, router) = (Engines::default(), Target::new("router", 0));
    client.add(router.worker().into(), address.to_string().parse()?);
    let all = (0..chats.into()).map(|chat| run_chat(&client, &router, label, chat, turns));
    let turns: Vec<Turn> = try_join_all(all).await?.into_iter().flatten().collect();

    let total = |count: fn(&Usage) -> Option<u32>| -> f64 {
        turns.iter().filter_map(|turn| count(&turn.usage)).map(f64::from).sum()
    };
    let ttfts: Option<Vec<Duration>> = turns.iter().map(|turn| turn.ttft).collect();
    let mut ttfts = ttfts.context("a reply had no token")?;
    ttfts.sort_unstable();
    Ok(Figures {
        requests: turns.len(),
        hit_rate: total(|usage| usage.cached_tokens) / total(|usage| usage.prompt_tokens),
        mean_ttft: ttfts.iter().sum::<Duration>().div_f64(ttfts.len() as f64),
        p90_ttft: ttfts[ttfts.len() * 9 / 10],
    })
}

async fn run_chat(
    client: &Engines,
    router: &Target,
    label: &str,
    chat: u64,
    turns: u32,
) -> anyhow::Result<Vec<Turn>> {
    let system = prose(&mut Rng::with_seed(u64::MAX - chat % SYSTEM_PROMPTS), SYSTEM_WORDS);
    let mut messages = vec![json!({"role": "system", "content": system})];
    let (mut rng, mut seen) = (Rng::with_seed(chat), Vec::new());
    for number in 1..=turns {
        sleep(Duration::from_millis(rng.u64(..LONGEST_PAUSE_MS))).await;
        messages.push(json!({"role": "user", "content": prose(&mut rng, TURN_WORDS)}));
        let body = json!({
            "model": BUILTIN_MODEL,
            "messages": messages,
            "max_tokens": REPLY_TOKENS,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let id = format!("{label}-chat{}-turn{number}", chat + 1).parse()?;
        let headers = HeaderMap::from_iter([(HeaderName::from_static("x-request-id"), id)]);
        let call = Call::new(Api::Chat, headers, body.to_string().into())?;

        let mut turn =
            Turn { sent: Instant::now(), ttft: None, usage: Usage::default(), failure: None };
        let reply = client.send(&call, router, None).await.context("a chat failed")?;
        let events = reply.relay(&mut turn).into_body().collect().await?.to_bytes();
        turn.failure.take().map_or(Ok(()), |why| Err(anyhow!("a reply broke: {why}")))?;
        messages.push(json!({"role": "assistant", "content": text_of(&events)}));
        seen.push(turn);
    }
    Ok(seen)
}

fn prose(rng: &mut Rng, length: usize) -> String {
    let words: Vec<&str> = WORDS.split(' ').collect();
    Vec::from_iter((0..length).map(|_| words[rng.usize(..words.len())])).join(" ")
}

fn text_of(events: &[u8]) -> String {
    let data = events.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data: "));
    let chunks = data.filter_map(|json| serde_json::from_slice::<Value>(json).ok());
    chunks.filter_map(|c| c["choices"][0]["delta"]["content"].as_str().map(str::to_owned)).collect()
}

impl Progress for &mut Turn {
    fn tokens_arrived(&mut self) {
        self.ttft.get_or_insert(self.sent.elapsed());
    }

    fn usage(&mut self, usage: Usage) {
        self.usage.update(usage);
    }

    fn fail(&mut self, why: &str) {
        self.failure = Some(why.to_owned());
    }
}
