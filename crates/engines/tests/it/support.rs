use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use warmlane_engines::{Api, ReplyEdits, StreamParser};
use warmlane_host::{Progress, Usage};

pub(crate) const VLLM: &str = include_str!("../fixtures/live-vllm-0.33.0-http.jsonl");
pub(crate) const LLAMACPP: &str = include_str!("../fixtures/live-llamacpp-b9222-http.jsonl");

pub(crate) fn exchanges(capture: &str) -> impl Iterator<Item = Value> {
    capture.lines().map(|line| serde_json::from_str(line).unwrap())
}

pub(crate) fn body_of(capture: &str, name: &str) -> String {
    let exchange = exchanges(capture).find(|exchange| exchange["name"] == name).unwrap();
    exchange["body"].as_str().unwrap().to_owned()
}

pub(crate) fn ok(body: &str) -> String {
    format!("200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// Answers each path with its reply, from the status on, and any other with 404. Gives its URL and
/// the heads of the requests that it gets.
pub(crate) async fn serve(
    replies: Vec<(&'static str, String)>,
) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, heads) = (format!("http://{}", listener.local_addr().unwrap()), Arc::default());
    let seen: Arc<Mutex<Vec<String>>> = Arc::clone(&heads);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (mut socket, mut head) = (BufReader::new(socket), String::new());
            while !head.ends_with("\r\n\r\n") && socket.read_line(&mut head).await.unwrap() > 0 {}
            let found = replies.iter().find(|(path, _)| head.split(' ').nth(1) == Some(path));
            let reply =
                found.map_or("404 Not Found\r\ncontent-length: 0\r\n\r\n", |(_, reply)| reply);
            seen.lock().push(head);
            let reply =
                format!("HTTP/1.1 {}", reply.replacen("\r\n", "\r\nconnection: close\r\n", 1));
            let _ = socket.write_all(reply.as_bytes()).await;
        }
    });
    (url, heads)
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Heard {
    pub(crate) relayed: Vec<u8>,
    pub(crate) events_with_tokens: u32,
    pub(crate) outputs: BTreeMap<u32, Vec<u32>>,
    pub(crate) usage: Usage,
    pub(crate) endings: Vec<&'static str>,
}

impl Progress for Heard {
    fn tokens_arrived(&mut self) {
        self.events_with_tokens += 1;
    }

    fn output(&mut self, choice: u32, total: u32) {
        self.outputs.entry(choice).or_default().push(total);
    }

    fn usage(&mut self, usage: Usage) {
        self.usage.update(usage);
    }

    fn complete(&mut self) {
        self.endings.push("complete");
    }

    fn fail(&mut self, _: &str) {
        self.endings.push("fail");
    }
}

pub(crate) fn relay_as(api: Api, stream: &str, piece_bytes: usize, edits: ReplyEdits) -> Heard {
    let (mut parser, mut heard) = (StreamParser::new(api, edits), Heard::default());
    for piece in stream.as_bytes().chunks(piece_bytes) {
        let relayed = parser.push(Bytes::copy_from_slice(piece), &mut heard);
        heard.relayed.extend(relayed);
    }
    let last = parser.finish(&mut heard);
    heard.relayed.extend(last);
    heard
}
