//! Opens a socket, with TLS if asked.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::HeaderValue;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

use super::error::TransportError;
use super::tunnel::tunnel;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a resolver may take before the addresses that it gave last are used.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// How long those addresses serve. A name that has gone for good leaves its address to be reassigned.
const KNOWN_LIFETIME: Duration = Duration::from_secs(300);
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

/// Opens sockets to one host and port.
pub(crate) struct Dialer {
    tls: bool,
    host: String,
    port: u16,
    proxy: Option<Box<Proxy>>,
    /// The addresses of the last look-up that worked. They serve while the resolver does not, so that
    /// the router's own lack of DNS is not taken for a worker's fault.
    known: Mutex<Option<(Instant, Vec<SocketAddr>)>>,
}

struct Proxy {
    dialer: Dialer,
    authorization: Option<HeaderValue>,
}

impl Dialer {
    pub(crate) fn new(tls: bool, host: &str, port: u16) -> Self {
        Self { tls, host: host.to_owned(), port, proxy: None, known: Mutex::default() }
    }

    /// Reaches the host through a tunnel that the proxy at `to_proxy` opens.
    pub(crate) fn through(self, to_proxy: Self, authorization: Option<HeaderValue>) -> Self {
        Self { proxy: Some(Box::new(Proxy { dialer: to_proxy, authorization })), ..self }
    }

    /// The host and port as a `Host` header has them, without the scheme's usual port.
    pub(super) fn authority(&self) -> String {
        let usual_port = if self.tls { 443 } else { 80 };
        if self.port == usual_port { self.bracketed_host() } else { self.host_and_port() }
    }

    fn host_and_port(&self) -> String {
        format!("{}:{}", self.bracketed_host(), self.port)
    }

    fn bracketed_host(&self) -> String {
        if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() }
    }

    pub(super) async fn connect(&self) -> Result<Box<dyn Socket>, TransportError> {
        let opened = timeout(CONNECT_TIMEOUT, self.open()).await;
        opened.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map_err(|error| {
            if is_shortage(&error) {
                TransportError::Exhausted(error)
            } else {
                TransportError::Connect(error)
            }
        })
    }

    async fn open(&self) -> io::Result<Box<dyn Socket>> {
        let Some(Proxy { dialer, authorization }) = self.proxy.as_deref() else {
            return self.secure(self.open_tcp().await?).await;
        };
        let mut socket = dialer.secure(dialer.open_tcp().await?).await?;
        tunnel(&mut socket, &self.host_and_port(), authorization.as_ref()).await?;
        self.secure(socket).await
    }

    async fn open_tcp(&self) -> io::Result<TcpStream> {
        let look_up = async { Ok(lookup_host((&*self.host, self.port)).await?.collect()) };
        let stream = connect_to_any(&self.addresses(look_up).await?).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    async fn secure(&self, stream: impl Socket + 'static) -> io::Result<Box<dyn Socket>> {
        if !self.tls {
            return Ok(Box::new(stream));
        }
        let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
        let connector = TLS.clone().map_err(io::Error::other)?;
        Ok(Box::new(connector.connect(name, stream).await?))
    }

    async fn addresses(
        &self,
        look_up: impl Future<Output = io::Result<Vec<SocketAddr>>>,
    ) -> io::Result<Vec<SocketAddr>> {
        let known = self.known.lock().clone().filter(|(at, _)| at.elapsed() < KNOWN_LIFETIME);
        let found = match known {
            None => look_up.await?,
            Some((_, known)) => match timeout(LOOK_UP_TIMEOUT, look_up).await {
                Ok(Ok(found)) => found,
                _ => return Ok(known),
            },
        };
        *self.known.lock() = Some((Instant::now(), found.clone()));
        Ok(found)
    }
}

/// Connects to the first of `addresses` that answers. Where both families fail, the IPv4 error is
/// given: a name often has an IPv6 address on which neither the engine nor this machine is set up.
async fn connect_to_any(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut failure: Option<io::Error> = None;
    for address in addresses {
        match TcpStream::connect(address).await {
            Ok(stream) => return Ok(stream),
            Err(_) if address.is_ipv6() && failure.is_some() => {}
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.unwrap_or_else(|| io::Error::other("the name has no address")))
}

fn is_shortage(error: &io::Error) -> bool {
    use io::ErrorKind::{AddrInUse, AddrNotAvailable, OutOfMemory};
    matches!(error.kind(), AddrInUse | AddrNotAvailable | OutOfMemory)
        || error.raw_os_error().is_some_and(|code| OUT_OF_DESCRIPTORS.contains(&code))
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_last_addresses_serve_while_the_resolver_fails_or_hangs() {
        let dialer = Dialer::new(false, "worker", 1);
        let found = |last: u8| vec![SocketAddr::from(([127, 0, 0, last], 1))];
        let fails = || ready(Err(io::Error::other("no answer")));
        assert!(dialer.addresses(fails()).await.is_err());
        assert_eq!(dialer.addresses(ready(Ok(found(2)))).await.unwrap(), found(2));
        assert_eq!(dialer.addresses(fails()).await.unwrap(), found(2));
        assert_eq!(dialer.addresses(pending()).await.unwrap(), found(2));
        assert_eq!(dialer.addresses(ready(Ok(found(3)))).await.unwrap(), found(3));
        tokio::time::sleep(KNOWN_LIFETIME).await;
        assert!(dialer.addresses(fails()).await.is_err());
    }

    #[test]
    fn a_lack_of_descriptors_or_ports_is_the_routers_own() {
        assert!(is_shortage(&io::Error::from_raw_os_error(24)));
        assert!(is_shortage(&io::ErrorKind::AddrNotAvailable.into()));
        assert!(!is_shortage(&io::ErrorKind::ConnectionRefused.into()));
        assert!(!is_shortage(&io::ErrorKind::TimedOut.into()));
    }
}
