//! A worker's URL, read the way people write it.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use crate::SpecError;

/// Where a worker listens.
///
/// `localhost:8000`, `http://localhost:8000/` and `http://localhost:8000/v1` are the same address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    tls: bool,
    host: String,
    port: u16,
    prefix: String,
}

impl Address {
    /// Whether the worker speaks HTTPS.
    pub fn tls(&self) -> bool {
        self.tls
    }

    /// The host name or IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port, which is the scheme's usual one if the URL gave none.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The path before the engine's own routes: empty, or with a leading slash and no trailing one.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The host and the port, as `host:port`.
    pub fn authority(&self) -> String {
        self.host_with(self.port)
    }

    /// The same host with another port, as `host:port`.
    pub fn host_with(&self, port: u16) -> String {
        if self.host.contains(':') {
            format!("[{}]:{port}", self.host)
        } else {
            format!("{}:{port}", self.host)
        }
    }

    pub(crate) fn at(&self, ip: IpAddr) -> Self {
        Self { host: ip.to_string(), ..self.clone() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https" } else { "http" };
        write!(f, "{scheme}://{}{}", self.authority(), self.prefix)
    }
}

impl FromStr for Address {
    type Err = SpecError;

    fn from_str(url: &str) -> Result<Self, SpecError> {
        if url.contains('@') {
            return Err(SpecError::Credentials);
        }
        let bad = |why: &'static str| SpecError::Url { url: url.to_owned(), why };
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let tls = match scheme.to_ascii_lowercase().as_str() {
            "http" => false,
            "https" => true,
            _ => return Err(bad("it must begin with http:// or https://")),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (host, port) =
            split_authority(authority).ok_or_else(|| bad("its host is not valid"))?;
        let port = match port {
            None if tls => 443,
            None => 80,
            Some(port) => parse_port(port).ok_or_else(|| bad("its port must be 1 to 65535"))?,
        };
        if !path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~%:".contains(&byte)) {
            return Err(bad("its path may hold only letters, digits and -._~%:"));
        }
        let path = path.trim_end_matches('/');
        let prefix = path.strip_suffix("/v1").unwrap_or(path).to_owned();
        Ok(Self { tls, host: host.to_ascii_lowercase(), port, prefix })
    }
}

pub(crate) fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0)
}

fn split_authority(authority: &str) -> Option<(&str, Option<&str>)> {
    if let Some(bracketed) = authority.strip_prefix('[') {
        let (host, rest) = bracketed.split_once(']')?;
        host.parse::<Ipv6Addr>().ok()?;
        return Some((host, if rest.is_empty() { None } else { Some(rest.strip_prefix(':')?) }));
    }
    let (host, port) = authority.split_once(':').map_or((authority, None), |(h, p)| (h, Some(p)));
    let plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (plain && (1..=253).contains(&host.len())).then_some((host, port))
}
