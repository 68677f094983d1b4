//! The clients: conversations that are mostly streamed, of which a tenth hang up.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use serde_json::{Value, json};
use warmlane_rig::{Client, MODEL, Reply, Request, prose};

const TURNS: usize = 4;

/// The requests of a run, which clients take one at a time.
pub(crate) struct Quota {
    pub(crate) total: usize,
    taken: AtomicUsize,
}

impl Quota {
    pub(crate) fn new(total: usize) -> Self {
        Self { total, taken: AtomicUsize::new(0) }
    }

    pub(crate) fn taken(&self) -> usize {
        self.taken.load(Relaxed).min(self.total)
    }

    fn take(&self) -> bool {
        self.taken.fetch_add(1, Relaxed) < self.total
    }
}

pub(crate) enum Ending {
    /// With the time to the first token, if it was streamed.
    Completed(Option<Duration>),
    HungUp,
    /// A stream that had begun ended with an error event.
    Broke {
        worker: String,
        began: Instant,
        ended: Instant,
    },
    Failed(String),
}

/// One client's share of the run.
pub(crate) async fn converse(router: SocketAddr, seed: u64, quota: &Quota) -> Vec<Ending> {
    let (mut client, mut random) = (Client::new(router), Rng::with_seed(seed));
    let (mut messages, mut endings) = (Vec::new(), Vec::new());
    // Out of step, or all would arrive in waves.
    tokio::time::sleep(Duration::from_millis(random.u64(..2000))).await;
    while quota.take() {
        if messages.is_empty() || messages.len() > 2 * TURNS {
            messages = vec![message("system", prose(random.u64(..8), 400))];
        }
        messages.push(message("user", prose(random.u64(..), 200)));
        endings.push(take_turn(&mut client, &messages, &mut random).await);
        messages.push(message("assistant", prose(random.u64(..), 40)));
    }
    endings
}

fn message(role: &str, content: String) -> Value {
    json!({"role": role, "content": content})
}

async fn take_turn(client: &mut Client, messages: &[Value], random: &mut Rng) -> Ending {
    let (streamed, tokens) = (random.u8(..10) != 0, random.usize(8..=16));
    let body =
        json!({"model": MODEL, "stream": streamed, "max_tokens": tokens, "messages": messages});
    let (request, began) = (Request::post("/v1/chat/completions", &body), Instant::now());
    let reply = match (random.u8(..20), streamed) {
        (0, true) => client.send_and_hang_up(&request, random.usize(1..=3)).await,
        (0 | 1, _) => {
            // Mostly before the first token.
            let patience = Duration::from_millis(random.u64(..200));
            match tokio::time::timeout(patience, client.send(&request)).await {
                Ok(reply) => reply,
                Err(_) => return Ending::HungUp,
            }
        }
        _ => client.send(&request).await,
    };
    judge(reply, streamed, tokens, began)
}

fn judge(reply: Result<Reply>, streamed: bool, tokens: usize, began: Instant) -> Ending {
    let reply = match reply {
        Ok(reply) if reply.status == 200 => reply,
        Ok(reply) => return Ending::Failed(format!("{}: {}", reply.status, reply.text())),
        Err(error) => return Ending::Failed(format!("{error:#}")),
    };
    // The simulator sends an event for the role, one for each token, and `[DONE]`.
    let events = memchr::memmem::find_iter(&reply.body, b"data: ").count();
    if reply.hung_up {
        Ending::HungUp
    } else if reply.has_error_event() && events > 1 {
        let worker = reply.header("x-warmlane-worker").unwrap_or_default().to_owned();
        Ending::Broke { worker, began, ended: Instant::now() }
    } else if reply.is_complete_stream() && events == tokens + 2 {
        Ending::Completed(reply.first_token)
    } else if !streamed && reply.json().is_ok_and(|all| all["usage"]["completion_tokens"] == tokens)
    {
        Ending::Completed(None)
    } else {
        Ending::Failed(format!("a reply of {events} events, for {tokens} tokens"))
    }
}
