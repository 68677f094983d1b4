//! An HTTP/1.1 client light enough to share two cores with what it measures.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use httparse::Status;
use memchr::memmem;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{MODEL, PATIENCE};

/// A request, encoded once. Its clones share the body.
#[derive(Clone, Debug)]
pub struct Request {
    /// Without the blank line that ends it.
    head: String,
    body: Arc<[u8]>,
}

impl Request {
    /// A request with a JSON body, which may be empty.
    pub fn new(method: &str, path: &str, body: impl Into<Arc<[u8]>>) -> Self {
        let body = body.into();
        let head = format!("{method} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n");
        Self { head, body: body.clone() }
            .with_header("content-type", "application/json")
            .with_header("content-length", &body.len().to_string())
    }

    /// A GET.
    pub fn get(path: &str) -> Self {
        Self::new("GET", path, [])
    }

    /// A POST.
    pub fn post(path: &str, body: &Value) -> Self {
        Self::new("POST", path, body.to_string().into_bytes())
    }

    /// A streamed chat of one message, to the simulator's default model.
    pub fn chat(text: &str, max_tokens: u32) -> Self {
        let messages = json!([{"role": "user", "content": text}]);
        let body =
            json!({"model": MODEL, "stream": true, "max_tokens": max_tokens, "messages": messages});
        Self::post("/v1/chat/completions", &body)
    }

    /// Adds a header.
    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        self.head.extend([name, ": ", value, "\r\n"]);
        self
    }
}

/// A reply, or as much of one as was read.
#[derive(Debug, Default)]
pub struct Reply {
    /// The HTTP status.
    pub status: u16,
    /// From the start of sending to the first piece of the body. The router holds a stream back
    /// until the engine's first event, which is the first token's.
    pub first_token: Option<Duration>,
    /// From the start of sending to the end.
    pub duration: Duration,
    /// HTTP chunks in the body.
    pub chunks: usize,
    /// The body, without the chunks' framing.
    pub body: Vec<u8>,
    /// The client hung up before the end.
    pub hung_up: bool,
    head: String,
}

impl Reply {
    /// The value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    /// The body as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The body's JSON, if the status is a success.
    pub fn json(&self) -> Result<Value> {
        ensure!((200..300).contains(&self.status), "status {}: {}", self.status, self.text());
        Ok(serde_json::from_slice(&self.body)?)
    }

    /// The JSON of each event of a stream.
    pub fn events(&self) -> impl Iterator<Item = Value> {
        let lines = self.body.split(|&byte| byte == b'\n');
        lines.filter_map(|line| serde_json::from_slice(line.strip_prefix(b"data:")?).ok())
    }

    /// Whether it is a stream that holds an error event.
    pub fn has_error_event(&self) -> bool {
        memmem::find(&self.body, br#"data: {"error""#).is_some()
    }

    /// Whether it is a stream that ran to `[DONE]` without an error.
    pub fn is_complete_stream(&self) -> bool {
        self.status == 200 && self.body.ends_with(b"data: [DONE]\n\n") && !self.has_error_event()
    }
}

/// One connection, opened when needed and kept alive. Dropping a call's future hangs up.
#[derive(Debug)]
pub struct Client {
    address: SocketAddr,
    idle: Option<Connection>,
}

impl Client {
    /// A client of `address`.
    pub fn new(address: SocketAddr) -> Self {
        Self { address, idle: None }
    }

    /// Sends `request` and reads all of the reply. It never retries.
    pub async fn send(&mut self, request: &Request) -> Result<Reply> {
        self.send_and_hang_up(request, usize::MAX).await
    }

    /// Like [`Self::send`], but closes the connection once `chunks` chunks of a stream have come.
    pub async fn send_and_hang_up(&mut self, request: &Request, chunks: usize) -> Result<Reply> {
        self.exchange(request, chunks, || ()).await
    }

    /// Like [`Self::send`], and calls `on_chunk` as each chunk of a stream comes.
    pub async fn send_and_watch(
        &mut self,
        request: &Request,
        on_chunk: impl FnMut(),
    ) -> Result<Reply> {
        self.exchange(request, usize::MAX, on_chunk).await
    }

    async fn exchange(
        &mut self,
        request: &Request,
        chunks: usize,
        on_chunk: impl FnMut(),
    ) -> Result<Reply> {
        let mut connection = match self.idle.take().filter(Connection::is_open) {
            Some(connection) => connection,
            None => Connection::open(self.address).await?,
        };
        let reply = connection.exchange(request, chunks, on_chunk).await?;
        if !reply.hung_up && reply.header("connection") != Some("close") {
            self.idle = Some(connection);
        }
        Ok(reply)
    }
}

#[derive(Debug)]
struct Connection {
    stream: TcpStream,
    buffer: Vec<u8>,
    /// How much of `buffer` has been used.
    taken: usize,
}

impl Connection {
    async fn open(address: SocketAddr) -> Result<Self> {
        let stream =
            TcpStream::connect(address).await.with_context(|| format!("cannot reach {address}"))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, buffer: Vec::new(), taken: 0 })
    }

    fn is_open(&self) -> bool {
        self.stream.try_read(&mut [0]).is_err_and(|e| e.kind() == std::io::ErrorKind::WouldBlock)
    }

    async fn exchange(
        &mut self,
        request: &Request,
        most_chunks: usize,
        mut on_chunk: impl FnMut(),
    ) -> Result<Reply> {
        let began = Instant::now();
        // One write for an ordinary request, and no copy of a large one.
        let (start, rest) = request.body.split_at(request.body.len().min(64 << 10));
        self.stream.write_all(&[request.head.as_bytes(), b"\r\n", start].concat()).await?;
        let sent = self.stream.write_all(rest).await;

        // A server may answer and close before it has read everything.
        let mut reply =
            self.read_head().await.map_err(|error| sent.map_or_else(Into::into, |()| error))?;
        if reply.header("transfer-encoding") == Some("chunked") {
            while let size @ 1.. = self.read_chunk_size().await? {
                reply.body.extend_from_slice(&self.take(size + 2).await?[..size]);
                reply.first_token.get_or_insert_with(|| began.elapsed());
                reply.chunks += 1;
                on_chunk();
                if reply.chunks >= most_chunks {
                    reply.hung_up = true;
                    break;
                }
            }
            if !reply.hung_up {
                self.take(2).await?;
            }
        } else {
            let length = reply.header("content-length").unwrap_or("0").parse()?;
            reply.body = self.take(length).await?.to_vec();
            reply.first_token = Some(began.elapsed());
        }
        reply.duration = began.elapsed();
        Ok(reply)
    }

    async fn read_head(&mut self) -> Result<Reply> {
        loop {
            if let Some(end) = memmem::find(self.unread(), b"\r\n\r\n") {
                let head = String::from_utf8_lossy(self.take(end + 4).await?).into_owned();
                let status = head.split(' ').nth(1).context("the reply has no status")?.parse()?;
                return Ok(Reply { status, head, ..Reply::default() });
            }
            self.fill().await?;
        }
    }

    async fn read_chunk_size(&mut self) -> Result<usize> {
        loop {
            match httparse::parse_chunk_size(self.unread()) {
                Ok(Status::Complete((used, size))) => {
                    self.taken += used;
                    return Ok(size.try_into()?);
                }
                Ok(Status::Partial) => self.fill().await?,
                Err(_) => bail!("a chunk has no size"),
            }
        }
    }

    async fn take(&mut self, bytes: usize) -> Result<&[u8]> {
        while self.unread().len() < bytes {
            self.fill().await?;
        }
        self.taken += bytes;
        Ok(&self.buffer[self.taken - bytes..self.taken])
    }

    fn unread(&self) -> &[u8] {
        &self.buffer[self.taken..]
    }

    async fn fill(&mut self) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        self.buffer.reserve(8 << 10);
        // Long enough for a request that waits its turn behind very large ones.
        let read = tokio::time::timeout(5 * PATIENCE, self.stream.read_buf(&mut self.buffer));
        ensure!(read.await.context("the server fell silent")?? > 0, "the reply was cut off");
        Ok(())
    }
}
