//! Opens a socket, with TLS if asked.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

use super::TransportError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// `ENFILE` and `EMFILE`, which have no `io::ErrorKind`.
const OUT_OF_DESCRIPTORS: [i32; 2] = [23, 24];

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

/// Trusts the system's certificate store, which `SSL_CERT_FILE` and `SSL_CERT_DIR` replace.
static TLS: LazyLock<Result<TlsConnector, rustls::Error>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(TlsConnector::from(Arc::new(config)))
});

pub(super) async fn connect(
    tls: bool,
    host: &str,
    port: u16,
) -> Result<Box<dyn Socket>, TransportError> {
    let opened = timeout(CONNECT_TIMEOUT, open(tls, host, port)).await;
    opened.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map_err(|error| {
        let ours = error.raw_os_error().is_some_and(|code| OUT_OF_DESCRIPTORS.contains(&code));
        if ours { TransportError::Exhausted(error) } else { TransportError::Connect(error) }
    })
}

async fn open(tls: bool, host: &str, port: u16) -> io::Result<Box<dyn Socket>> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    if !tls {
        return Ok(Box::new(stream));
    }
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let connector = TLS.clone().map_err(io::Error::other)?;
    Ok(Box::new(connector.connect(name, stream).await?))
}
