//! Workers that answer as vLLM does, and compute nothing.
//!
//! A reply holds a digest of the messages that arrived, so the client can tell that its request
//! came through whole. The request's `user` says which prompt length to report.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use httparse::Status;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{MissedTickBehavior, interval};

pub(crate) const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub(crate) const CHUNK_GAP: Duration = Duration::from_millis(20);

const METRICS: &str = r#"vllm:num_requests_running{engine="0"} 0.0
vllm:cache_config_info{block_size="16",enable_prefix_caching="True",engine="0",num_gpu_blocks="28125"} 1.0
"#;

/// Starts a worker on the current runtime, and gives its address.
pub(crate) async fn start() -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(converse(stream));
        }
    });
    Ok(address)
}

/// What a worker says to `messages`, once for each token.
pub(crate) fn answer_to(messages: &Value) -> String {
    let mut digest = DefaultHasher::new();
    for message in messages.as_array().into_iter().flatten() {
        (message["role"].as_str(), message["content"].as_str()).hash(&mut digest);
    }
    format!(" {:08x}", digest.finish() as u32)
}

async fn converse(mut stream: TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut buffer = Vec::new();
    loop {
        let (path, body) = read_request(&mut stream, &mut buffer).await?;
        let (status, reply) = match path.as_str() {
            "/v1/chat/completions" => {
                let request: Value = serde_json::from_slice(&body)?;
                if request["stream"] == true {
                    stream_reply(&mut stream, &request).await?;
                    continue;
                }
                ("200 OK", whole_reply(&request).to_string())
            }
            "/health" => ("200 OK", String::new()),
            "/version" => ("200 OK", json!({"version": "0.33.0"}).to_string()),
            "/v1/models" => ("200 OK", models().to_string()),
            "/metrics" => ("200 OK", METRICS.to_owned()),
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
            let length =
                head.headers.iter().find(|one| one.name.eq_ignore_ascii_case("content-length"));
            let length: usize =
                str::from_utf8(length.map_or(b"0", |header| header.value))?.parse()?;
            if buffer.len() - start >= length {
                let path = head.path.context("no path")?.to_owned();
                let body = buffer[start..start + length].to_vec();
                buffer.drain(..start + length);
                return Ok((path, body));
            }
        }
        buffer.reserve(64 << 10);
        ensure!(stream.read_buf(buffer).await? > 0, "the connection was closed");
    }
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

fn whole_reply(request: &Value) -> Value {
    let message = json!({"role": "assistant", "content": answer_to(&request["messages"])});
    let choice =
        json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "length"});
    let tokens: u32 = request["user"].as_str().and_then(|user| user.parse().ok()).unwrap_or(0);
    let mut reply = envelope("chat.completion", &choice);
    reply["usage"] = json!({
        "prompt_tokens": tokens, "total_tokens": tokens + 1, "completion_tokens": 1,
        "prompt_tokens_details": null,
    });
    reply
}

async fn stream_reply(stream: &mut TcpStream, request: &Value) -> Result<()> {
    let chunk = |data: &str| format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + 8);
    let token = |finish_reason: Option<&str>| {
        let choice = json!({
            "index": 0, "delta": {"content": answer_to(&request["messages"])}, "logprobs": null,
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
