//! HTTP's `CONNECT`, by which a proxy passes a connection on.

use std::io;

use http::HeaderValue;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MAX_HEAD_BYTES: usize = 16 << 10;

/// Has the proxy at the other end of `socket` connect it to `target`, a host and port.
pub(super) async fn tunnel(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    target: &str,
    authorization: Option<&HeaderValue>,
) -> io::Result<()> {
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n").into_bytes();
    if let Some(value) = authorization {
        request.extend([b"proxy-authorization: ", value.as_bytes(), b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    socket.write_all(&request).await?;
    socket.flush().await?;
    // The reply is read a byte at a time, since whatever follows it belongs to the tunnel.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD_BYTES {
        head.push(socket.read_u8().await?);
    }
    let head = String::from_utf8_lossy(&head);
    match head.split_ascii_whitespace().nth(1).and_then(|status| status.parse().ok()) {
        Some(200..300_u16) if head.ends_with("\r\n\r\n") => Ok(()),
        Some(status) => Err(io::Error::other(format!("the proxy answered {status}"))),
        None => Err(io::Error::other("the proxy did not answer in HTTP")),
    }
}
