//! One ZeroMQ connection: the connecting side of ZMTP 3.0, without security, as engines speak it.
//!
//! A ZeroMQ library hides disconnects, which are the only sign of some restarts. The `zeromq` crate
//! also reserves whatever length a frame claims, so nine bytes from a peer can abort the process.

use std::io::{self, Error, ErrorKind};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::framing::{COMMAND, Framer, Multipart, encode};

/// For connecting and the handshake together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const READ_BUFFER_BYTES: usize = 32 << 10;
/// Engines send no heartbeat, so only the kernel can notice that a silent one's host is gone.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(5))
    .with_interval(Duration::from_secs(2))
    .with_retries(5);

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub(super) struct Socket {
    stream: BufReader<Box<dyn Transport>>,
    framer: Framer,
}

impl Socket {
    /// Connects to a publisher and subscribes to every topic.
    pub(super) async fn subscriber(endpoint: &str) -> io::Result<Self> {
        let mut socket = Self::connect(endpoint, "SUB", &["PUB", "XPUB"]).await?;
        socket.send(&[&[1]]).await?;
        Ok(socket)
    }

    /// Connects to a replay socket.
    pub(super) async fn dealer(endpoint: &str) -> io::Result<Self> {
        Self::connect(endpoint, "DEALER", &["ROUTER"]).await
    }

    pub(super) async fn send(&mut self, frames: &[&[u8]]) -> io::Result<()> {
        self.stream.write_all(&encode(0, frames)).await
    }

    /// The next message. Dropping the future loses nothing.
    pub(super) async fn receive(&mut self) -> io::Result<Multipart> {
        loop {
            let message = self.message_or_command().await?;
            if !message.is_command {
                return Ok(message);
            }
        }
    }

    async fn message_or_command(&mut self) -> io::Result<Multipart> {
        loop {
            let mut input = self.stream.fill_buf().await?;
            let filled = input.len();
            if filled == 0 {
                return Err(Error::new(ErrorKind::UnexpectedEof, "the peer closed the connection"));
            }
            let message = self.framer.push(&mut input);
            let used = filled - input.len();
            self.stream.consume(used);
            if let Some(message) = message {
                return Ok(message);
            }
        }
    }

    async fn connect(endpoint: &str, ours: &str, theirs: &[&str]) -> io::Result<Self> {
        let mut stalled = "no answer to the connection attempt";
        let connect = async {
            let stream = BufReader::with_capacity(READ_BUFFER_BYTES, open(endpoint).await?);
            stalled = "the port is open, but does not answer as a ZeroMQ socket";
            let mut socket = Self { stream, framer: Framer::default() };
            socket.greet().await?;
            socket.exchange_types(ours, theirs).await?;
            Ok(socket)
        };
        let outcome = timeout(CONNECT_TIMEOUT, connect).await;
        outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::TimedOut, stalled)))
    }

    async fn greet(&mut self) -> io::Result<()> {
        let mut greeting = [0; 64];
        greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
        self.stream.write_all(&greeting).await?;

        let read = self.stream.read_exact(&mut greeting).await;
        if read.is_err() || greeting[0] != 0xff || greeting[10] < 3 {
            return Err(Error::other("the port is open, but does not answer as a ZeroMQ socket"));
        }
        if !greeting[12..].starts_with(b"NULL\0") {
            return Err(Error::other("the socket demands authentication, which is not supported"));
        }
        Ok(())
    }

    async fn exchange_types(&mut self, ours: &str, theirs: &[&str]) -> io::Result<()> {
        let length = (ours.len() as u32).to_be_bytes();
        let ready = [b"\x05READY\x0bSocket-Type", &length[..], ours.as_bytes()].concat();
        self.stream.write_all(&encode(COMMAND, &[&ready])).await?;

        let wanted = theirs.join(" or ");
        let reply = self.message_or_command().await.map_err(|error| {
            Error::other(format!("the handshake failed ({error}); is it a {wanted} socket?"))
        })?;
        let command = if reply.is_command { reply.frames.first() } else { None };
        match command.and_then(|body| socket_type(body)) {
            Some(kind) if theirs.iter().any(|wanted| wanted.as_bytes() == kind) => Ok(()),
            Some(kind) => {
                let kind = kind[..kind.len().min(16)].escape_ascii();
                Err(Error::other(format!("it is a {kind} socket, not a {wanted} socket")))
            }
            None => Err(Error::other("the socket refused the handshake")),
        }
    }
}

/// The `Socket-Type` property of a READY command.
fn socket_type(command: &[u8]) -> Option<&[u8]> {
    let mut rest = command.strip_prefix(b"\x05READY")?;
    loop {
        let length = usize::from(*rest.split_off_first()?);
        let name = rest.split_off(..length)?;
        let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
        let value = rest.split_off(..length as usize)?;
        if name.eq_ignore_ascii_case(b"Socket-Type") {
            return Some(value);
        }
    }
}

async fn open(endpoint: &str) -> io::Result<Box<dyn Transport>> {
    match endpoint.split_once("://") {
        Some(("tcp", address)) if address.starts_with('*') => {
            Err(Error::other("`*` is for binding; name the engine's host in its place"))
        }
        Some(("tcp", address)) => {
            let stream = TcpStream::connect(address).await?;
            // Retrying a free local port can end in a connection to itself, which holds the port.
            if stream.local_addr()? == stream.peer_addr()? {
                SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                return Err(ErrorKind::ConnectionRefused.into());
            }
            stream.set_nodelay(true)?;
            SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
            Ok(Box::new(stream))
        }
        #[cfg(unix)]
        Some(("ipc", path)) => Ok(Box::new(tokio::net::UnixStream::connect(path).await?)),
        _ => Err(Error::other("an endpoint looks like tcp://HOST:PORT or ipc://PATH")),
    }
}
