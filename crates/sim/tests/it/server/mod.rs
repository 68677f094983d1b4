//! `SimServer` over real sockets.

mod captures;
mod events;
mod faults;
mod handoff;
mod prompts;
mod replies;
mod stored;

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use warmlane_core::EngineKind;
use warmlane_sim::{Profile, ServerConfig, SimServer};

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

async fn start(engine: EngineKind, change: impl FnOnce(&mut ServerConfig)) -> SimServer {
    let mut config = ServerConfig::default();
    config.engine = engine;
    config.profile = Profile::instant();
    change(&mut config);
    SimServer::start(config).await.unwrap()
}

/// A completion of `length` token ids that count up from `first`, with the fields of `more`.
fn completion(first: u32, length: u32, more: Value) -> Value {
    with(json!({ "prompt": (first..first + length).collect::<Vec<_>>(), "max_tokens": 1 }), more)
}

/// A request to `MESSAGES` or `RESPONSES` for `tokens` of output, with the fields of `more`.
fn agent_request(path: &str, tokens: u32, more: Value) -> Value {
    let text = "Name a fruit, and say why. ".repeat(8);
    let body = if path == MESSAGES {
        json!({ "messages": [{ "role": "user", "content": text }], "max_tokens": tokens })
    } else {
        json!({ "input": text, "max_output_tokens": tokens })
    };
    with(body, more)
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// Sends `body`, or a GET if that is null, on a connection of its own.
async fn open(
    server: &SimServer,
    path: &str,
    headers: &[(&str, &str)],
    body: &Value,
) -> hyper::Result<http::Response<Incoming>> {
    let stream = TcpStream::connect(server.config().listen).await.unwrap();
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let mut request = http::Request::builder().uri(path);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    let (method, body) =
        if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
    sender.send_request(request.method(method).body(Full::new(Bytes::from(body))).unwrap()).await
}

#[derive(Debug)]
struct Reply {
    status: u16,
    text: String,
    /// The connection broke before the body ended.
    broken: bool,
}

impl Reply {
    async fn read(mut response: http::Response<Incoming>) -> Self {
        let mut reply =
            Self { status: response.status().as_u16(), text: String::new(), broken: false };
        while !reply.broken
            && let Some(frame) = response.frame().await
        {
            match frame {
                Ok(frame) => reply.text += str::from_utf8(frame.data_ref().unwrap()).unwrap(),
                Err(_) => reply.broken = true,
            }
        }
        reply
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{self:?}"))
    }

    /// The JSON of each whole event.
    fn events(&self) -> Vec<Value> {
        let whole = &self.text[..self.text.rfind("\n\n").unwrap_or(0)];
        let data = whole.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|data| *data != "[DONE]")
            .map(|data| serde_json::from_str(data).unwrap())
            .collect()
    }

    fn event_types(&self) -> Vec<String> {
        self.events().iter().map(|event| event["type"].as_str().unwrap().to_owned()).collect()
    }

    fn cached_tokens(&self) -> u64 {
        assert_eq!(self.status, 200, "{self:?}");
        self.json()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0)
    }
}

async fn post(server: &SimServer, path: &str, body: &Value) -> Reply {
    Reply::read(open(server, path, &[], body).await.unwrap()).await
}

async fn get(server: &SimServer, path: &str) -> Reply {
    post(server, path, &Value::Null).await
}

async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..15_000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    panic!("never happened: {what}");
}

/// A chat with text both before and after the image `data`.
fn chat_with_image(data: &str) -> Value {
    let image = json!({ "type": "image_url", "image_url": { "url": format!("data:,{data}") } });
    let question = json!({ "type": "text", "text": "What is in the picture? ".repeat(8) });
    let messages = json!([
        { "role": "system", "content": "Look with care, and answer briefly. ".repeat(4) },
        { "role": "user", "content": [question, image] },
    ]);
    json!({ "messages": messages, "max_tokens": 1 })
}
