//! Downloads one file with the router's own client.

use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, HeaderMap, HeaderValue, LOCATION, USER_AGENT};
use http::{Method, StatusCode, Uri};

use crate::TransportError;
use crate::transport::{Origin, Outgoing};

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
}

/// The file at `url`, or `None` for a 404. Redirects are followed, but never from HTTPS to HTTP,
/// and `bearer` goes only to the first server.
pub async fn fetch(
    url: &str,
    bearer: Option<&str>,
    max_bytes: usize,
) -> Result<Option<Bytes>, FetchError> {
    let first: Uri = url.parse().map_err(|_| FetchError::Url)?;
    let mut uri = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        let tls = match uri.scheme_str() {
            Some("https") => true,
            Some("http") if first.scheme_str() == Some("http") => false,
            _ => return Err(FetchError::Url),
        };
        let host = uri.host().ok_or(FetchError::Url)?.trim_matches(['[', ']']);
        let origin = Origin::new(tls, host, uri.port_u16().unwrap_or(if tls { 443 } else { 80 }));
        let bearer = bearer.filter(|_| uri.authority() == first.authority());
        let outgoing = Outgoing {
            method: Method::GET,
            path: uri.path_and_query().cloned().map(Uri::from).unwrap_or_default(),
            headers: &|| headers(bearer),
            body: Bytes::new(),
            read_timeout: READ_TIMEOUT,
        };
        let (head, exchange) = origin.send(outgoing).await?;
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
