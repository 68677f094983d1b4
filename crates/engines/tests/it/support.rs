use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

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
