//! Downloads one file with the router's own client.

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use http::header::{
    AUTHORIZATION, HOST, HeaderMap, HeaderValue, LOCATION, PROXY_AUTHORIZATION, USER_AGENT,
};
use http::{Method, StatusCode, Uri};
use hyper_util::client::proxy::matcher::Matcher;

use crate::transport::{Dialer, Origin, Outgoing, TransportError};

const MAX_REDIRECTS: usize = 8;
const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// Why a download failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FetchError {
    /// The URL, or one that it led to, cannot be used.
    #[error("the URL or a redirect from it is not a usable http or https URL")]
    Url,
    /// The redirects do not end.
    #[error("more than {MAX_REDIRECTS} redirects")]
    Redirects,
    /// The server refused.
    #[error("the server answered {0}")]
    Status(StatusCode),
    /// The exchange failed.
    #[error(transparent)]
    Transport(#[from] TransportError),
    /// The environment names a kind of proxy that cannot be used, such as SOCKS.
    #[error("the proxy that the environment names is not an http or https one")]
    Proxy,
}

/// The file at `url`, or `None` for a 404. Redirects are followed, but never from HTTPS to HTTP,
/// and `bearer` goes only to the first server. `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`
/// are honoured, except that this machine's own loopback is always reached directly.
///
/// # Errors
/// If the server or the proxy cannot be reached or refuses, or the file has over `max_bytes`.
pub async fn fetch(
    url: &str,
    bearer: Option<&str>,
    max_bytes: usize,
) -> Result<Option<Bytes>, FetchError> {
    fetch_through(&Matcher::from_env(), url, bearer, max_bytes).await
}

async fn fetch_through(
    proxies: &Matcher,
    url: &str,
    bearer: Option<&str>,
    max_bytes: usize,
) -> Result<Option<Bytes>, FetchError> {
    let first: Uri = url.parse().map_err(|_| FetchError::Url)?;
    let mut uri = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        let is_tls = uri.scheme_str() == Some("https");
        if !is_tls && first.scheme_str() == Some("https") {
            return Err(FetchError::Url);
        }
        let mut dialer = dialer_for(&uri).ok_or(FetchError::Url)?;
        let mut path = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let mut headers = headers(if uri.authority() == first.authority() { bearer } else { None });
        if !is_loopback(&uri)
            && let Some(proxy) = proxies.intercept(&uri)
        {
            let to_proxy = dialer_for(proxy.uri()).ok_or(FetchError::Proxy)?;
            let authorization = proxy.basic_auth().cloned();
            if is_tls {
                dialer = dialer.through(to_proxy, authorization);
            } else {
                // A proxy takes a plain request itself, with the whole URL as its path.
                dialer = to_proxy;
                path = uri.clone();
                let host = uri.authority().and_then(|host| host.as_str().parse().ok());
                headers.extend(host.map(|value| (HOST, value)));
                headers.extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));
            }
        }
        let outgoing = Outgoing {
            method: Method::GET,
            path,
            headers: &|| headers.clone(),
            body: Bytes::new().into(),
            read_timeout: READ_TIMEOUT,
            stall: None,
        };
        let (head, exchange) = Origin::new(dialer).send(outgoing).await?;
        match (head.status, head.headers.get(LOCATION)) {
            (StatusCode::NOT_FOUND, _) => return Ok(None),
            (status, _) if status.is_success() => {
                return Ok(Some(exchange.read_all(max_bytes).await?));
            }
            (status, Some(location)) if status.is_redirection() => {
                uri = resolve(&uri, location).ok_or(FetchError::Url)?;
            }
            (status, _) => return Err(FetchError::Status(status)),
        }
    }
    Err(FetchError::Redirects)
}

fn dialer_for(uri: &Uri) -> Option<Dialer> {
    let (tls, usual_port) = match uri.scheme_str()? {
        "https" => (true, 443),
        "http" => (false, 80),
        _ => return None,
    };
    Some(Dialer::new(tls, bare_host(uri)?, uri.port_u16().unwrap_or(usual_port)))
}

fn bare_host(uri: &Uri) -> Option<&str> {
    Some(uri.host()?.trim_matches(['[', ']']))
}

fn is_loopback(uri: &Uri) -> bool {
    let is_local = |host: &str| host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    bare_host(uri).is_some_and(|host| host == "localhost" || is_local(host))
}

fn headers(bearer: Option<&str>) -> HeaderMap {
    let agent = HeaderValue::from_static(concat!("warmlane/", env!("CARGO_PKG_VERSION")));
    let key = bearer.and_then(|token| format!("Bearer {token}").parse().ok());
    [(USER_AGENT, agent)].into_iter().chain(key.map(|key| (AUTHORIZATION, key))).collect()
}

fn resolve(base: &Uri, location: &HeaderValue) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let absolute = match location.to_str().ok()? {
        full if full.starts_with("http://") || full.starts_with("https://") => full.to_owned(),
        host if host.starts_with("//") => format!("{scheme}:{host}"),
        path if path.starts_with('/') => format!("{scheme}://{authority}{path}"),
        name => format!("{scheme}://{authority}{}/{name}", base.path().rsplit_once('/')?.0),
    };
    absolute.parse().ok()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Fetches `url` through a proxy that answers its first request with `reply`. Gives that request,
    /// the next byte that the proxy got, and the result.
    async fn through_proxy(
        url: &str,
        reply: &str,
    ) -> (String, Option<u8>, Result<Option<Bytes>, FetchError>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy_url = format!("http://me:secret@{}", listener.local_addr().unwrap());
        let proxy = async {
            let (mut socket, mut head) = (listener.accept().await.unwrap().0, String::new());
            while !head.ends_with("\r\n\r\n") {
                head.push(socket.read_u8().await.unwrap().into());
            }
            socket.write_all(reply.as_bytes()).await.unwrap();
            (head, socket.read_u8().await.ok())
        };
        let proxies = Matcher::builder().all(proxy_url).build();
        let ((head, next), result) =
            tokio::join!(proxy, fetch_through(&proxies, url, Some("key"), 99));
        assert!(head.contains("proxy-authorization: Basic bWU6c2VjcmV0\r\n"), "{head}");
        (head, next, result)
    }

    #[tokio::test]
    async fn https_goes_through_a_tunnel_that_shows_the_proxy_no_key() {
        const TLS_HANDSHAKE: u8 = 22;
        let (head, next, _) =
            through_proxy("https://hub.invalid/a", "HTTP/1.1 200 OK\r\n\r\n").await;
        assert!(head.starts_with("CONNECT hub.invalid:443 HTTP/1.1\r\n") && !head.contains("key"));
        assert_eq!(next, Some(TLS_HANDSHAKE));

        let (.., refused) = through_proxy("https://hub.invalid/a", "HTTP/1.1 407 No\r\n\r\n").await;
        assert_eq!(refused.unwrap_err().to_string(), "cannot connect: the proxy answered 407");
    }

    #[tokio::test]
    async fn http_is_asked_of_the_proxy_by_its_whole_url() {
        let reply = "HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nfile";
        let (head, _, result) = through_proxy("http://hub.invalid:81/a?b", reply).await;
        assert!(head.starts_with("GET http://hub.invalid:81/a?b HTTP/1.1\r\n"), "{head}");
        assert!(head.contains("host: hub.invalid:81\r\n"), "{head}");
        assert_eq!(result.unwrap().unwrap(), "file");
    }
}
