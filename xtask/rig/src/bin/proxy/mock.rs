//! Workers that answer as vLLM does, and compute nothing.
//!
//! A reply holds a digest of the messages that arrived, so the client can tell that its request
//! came through whole. The request's `user` says where in the library its tokens are.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use httparse::Status;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use crate::events;
use crate::prompts::{BLOCK_TOKENS, Library, Tokens};

pub(crate) const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub(crate) const CHUNK_GAP: Duration = Duration::from_millis(20);

/// So many prompts may wait to be published.
const MAX_UNPUBLISHED: usize = 1024;

/// A worker on the current runtime, which runs until it is dropped.
pub(crate) struct Mock {
    address: SocketAddr,
    events: SocketAddr,
    _tasks: JoinSet<Result<()>>,
}

/// What a worker's connections share.
#[derive(Clone)]
struct Engine {
    library: Library,
    kv_tokens: usize,
    to_publish: mpsc::Sender<Arc<Tokens>>,
}

impl Mock {
    /// Every worker publishes events, read or not, so that all take the same time.
    pub(crate) async fn start(library: Library, kv_tokens: usize) -> Result<Self> {
        let (listener, mut tasks) = (TcpListener::bind("127.0.0.1:0").await?, JoinSet::new());
        let socket = TcpListener::bind("127.0.0.1:0").await?.into_std()?;
        let (address, events) = (listener.local_addr()?, socket.local_addr()?);
        let (to_publish, prompts) = mpsc::channel(MAX_UNPUBLISHED);
        let engine = Engine { library, kv_tokens, to_publish };
        tasks.spawn(events::publish(socket, kv_tokens, prompts));
        tasks.spawn(async move {
            loop {
                tokio::spawn(converse(listener.accept().await?.0, engine.clone()));
            }
        });
        Ok(Self { address, events, _tasks: tasks })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// What Warmlane's `--worker` takes.
    pub(crate) fn spec(&self, with_events: bool) -> String {
        let events = with_events.then(|| format!(",events=tcp://{}", self.events));
        format!("http://{}{}", self.address, events.unwrap_or_default())
    }
}

impl Engine {
    /// Has the blocks of `request`'s prompt published, and gives its length.
    async fn compute(&self, request: &Value) -> Result<usize> {
        let place = request["user"].as_str().and_then(|user| user.parse().ok());
        let Some(prompt) = place.and_then(|place| self.library.get(place)) else { return Ok(0) };
        self.to_publish.send(prompt.clone()).await?;
        Ok(prompt.ids.len())
    }

    fn metrics(&self) -> String {
        format!(
            "vllm:num_requests_running{{engine=\"0\"}} 0.0\nvllm:cache_config_info{{block_size=\
             \"{BLOCK_TOKENS}\",enable_prefix_caching=\"True\",engine=\"0\",num_gpu_blocks=\"{}\"}} 1.0\n",
            self.kv_tokens / BLOCK_TOKENS
        )
    }
}

/// What a worker says to `messages`, once for each token.
pub(crate) fn answer_to(messages: &Value) -> String {
    let mut digest = DefaultHasher::new();
    for message in messages.as_array().into_iter().flatten() {
        (message["role"].as_str(), message["content"].as_str()).hash(&mut digest);
    }
    format!(" {:08x}", digest.finish() as u32)
}

async fn converse(mut stream: TcpStream, engine: Engine) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut buffer = Vec::new();
    loop {
        let (path, body) = read_request(&mut stream, &mut buffer).await?;
        let (status, reply) = match path.as_str() {
            "/v1/chat/completions" => {
                let request: Value = serde_json::from_slice(&body)?;
                let tokens = engine.compute(&request).await?;
                if request["stream"] == true {
                    stream_reply(&mut stream, &request).await?;
                    continue;
                }
                ("200 OK", whole_reply(&request, tokens).to_string())
            }
            "/health" => ("200 OK", String::new()),
            "/version" => ("200 OK", json!({"version": "0.33.0"}).to_string()),
            "/v1/models" => ("200 OK", models().to_string()),
            "/metrics" => ("200 OK", engine.metrics()),
            // As without --enable-scale-out. vllm-router asks for it before each request.
            "/v1/chat/completions/render" => ("403 Forbidden", refusal("Scale-out is disabled")),
            _ => ("404 Not Found", refusal("Not Found")),
        };
        let reply = format!(
            "HTTP/1.1 {status}\r\nserver: uvicorn\r\ncontent-type: application/json\r\n\
             content-length: {}\r\n\r\n{reply}",
            reply.len()
        );
        stream.write_all(reply.as_bytes()).await?;
    }
}

/// The next request's path and body.
async fn read_request(stream: &mut TcpStream, buffer: &mut Vec<u8>) -> Result<(String, Vec<u8>)> {
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut head = httparse::Request::new(&mut headers);
        if let Status::Complete(start) = head.parse(buffer)? {
            let header = |name| head.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));
            let body = match header("content-length") {
                Some(length) => {
                    let length: usize = str::from_utf8(length.value)?.parse()?;
                    buffer.get(start..start + length).map(|body| (body.to_vec(), length))
                }
                None if header("transfer-encoding").is_some() => unchunked(&buffer[start..]),
                None => Some((Vec::new(), 0)),
            };
            if let Some((body, length)) = body {
                let path = head.path.context("no path")?.to_owned();
                buffer.drain(..start + length);
                return Ok((path, body));
            }
        }
        buffer.reserve(64 << 10);
        ensure!(stream.read_buf(buffer).await? > 0, "the connection was closed");
    }
}

/// The chunked body that `bytes` open with, and its length there, once all of it has come. Envoy sends
/// a body so when a picker has seen it.
fn unchunked(bytes: &[u8]) -> Option<(Vec<u8>, usize)> {
    let (mut chunks, mut at) = (Vec::new(), 0);
    while let Ok(Status::Complete((used, size))) = httparse::parse_chunk_size(&bytes[at..]) {
        let size = usize::try_from(size).ok()?;
        chunks.push(&bytes.get(at + used..at + used + size + 2)?[..size]);
        at += used + size + 2;
        if size == 0 {
            return Some((chunks.concat(), at));
        }
    }
    None
}

fn refusal(why: &str) -> String {
    json!({"detail": why}).to_string()
}

fn models() -> Value {
    json!({"object": "list", "data": [{
        "id": MODEL, "object": "model", "created": 1, "owned_by": "vllm", "root": MODEL,
        "parent": null, "max_model_len": 131_072,
    }]})
}

fn envelope(object: &str, choice: &Value) -> Value {
    json!({
        "id": "chatcmpl-9871ea82bc5f7bd3", "object": object, "created": 1_798_173_924,
        "model": MODEL, "choices": [choice],
    })
}

fn whole_reply(request: &Value, tokens: usize) -> Value {
    let message = json!({"role": "assistant", "content": answer_to(&request["messages"])});
    let choice =
        json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "length"});
    let mut reply = envelope("chat.completion", &choice);
    reply["usage"] = json!({
        "prompt_tokens": tokens, "total_tokens": tokens + 1, "completion_tokens": 1,
        "prompt_tokens_details": null,
    });
    reply
}

async fn stream_reply(stream: &mut TcpStream, request: &Value) -> Result<()> {
    let chunk = |data: &str| format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + 8);
    let answer = answer_to(&request["messages"]);
    let token = |finish_reason: Option<&str>| {
        let choice = json!({
            "index": 0, "delta": {"content": answer}, "logprobs": null,
            "finish_reason": finish_reason, "token_ids": null,
        });
        chunk(&envelope("chat.completion.chunk", &choice).to_string())
    };
    let tokens = request["max_tokens"].as_u64().or(request["max_completion_tokens"].as_u64());
    let head = "HTTP/1.1 200 OK\r\nserver: uvicorn\r\n\
        content-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n";
    stream.write_all(head.as_bytes()).await?;

    let (middle, mut steps) = (token(None), interval(CHUNK_GAP));
    // Catching up in a burst would let a router pass several chunks for the price of one.
    steps.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for _ in 1..tokens.context("no max_tokens")? {
        steps.tick().await;
        stream.write_all(middle.as_bytes()).await?;
    }
    steps.tick().await;
    let end = token(Some("length")) + &chunk("[DONE]") + "0\r\n\r\n";
    Ok(stream.write_all(end.as_bytes()).await?)
}
