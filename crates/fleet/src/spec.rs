//! What an operator says about a worker. Whatever is left out is asked of the engine.

use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;

use warmlane_core::{BlockSize, EngineKind, PoolRole};

use crate::address::parse_port;
use crate::{Address, Facts};

const KEYS: [&str; 10] = [
    "name",
    "role",
    "engine",
    "events",
    "replay",
    "topic",
    "block-size",
    "kv-tokens",
    "ranks",
    "bootstrap-port",
];
const MAX_NAME_BYTES: usize = 200;

/// A worker as configured: `URL[,key=value]…`.
///
/// ```
/// # use warmlane_fleet::WorkerSpec;
/// let spec: WorkerSpec = "localhost:8000/v1, role=prefill".parse().unwrap();
/// assert_eq!(spec.address.to_string(), "http://localhost:8000");
/// assert_eq!(spec.name(), "localhost:8000");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerSpec {
    /// Where the worker listens.
    pub address: Address,
    /// The URL began with `dns+`: each address that its host resolves to is a worker.
    pub every_address: bool,
    /// The pool that the worker joins.
    pub role: PoolRole,
    /// Which engine the worker runs.
    pub engine: Option<EngineKind>,
    /// Rank 0's event socket.
    pub events: Option<String>,
    /// Rank 0's replay socket.
    pub replay: Option<String>,
    /// The only event topic to accept.
    pub topic: Option<String>,
    /// The tokens in one of the engine's KV blocks.
    pub block_size: Option<BlockSize>,
    /// The tokens that each rank's cache holds.
    pub kv_tokens: Option<u64>,
    /// The number of data-parallel ranks.
    pub ranks: Option<u32>,
    /// An SGLang prefill worker's bootstrap port.
    pub bootstrap_port: Option<u16>,
    name: Option<String>,
}

/// Why a worker's description was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum SpecError {
    #[error("{url:?} is not a worker's URL: {why}")]
    Url { url: String, why: &'static str },
    #[error("a worker's URL may not hold a user name or password; set the worker API key instead")]
    Credentials,
    #[error("expected key=value after the URL, found {0:?}")]
    NotAPair(String),
    #[error("unknown worker key {key:?}; {hint}")]
    UnknownKey { key: String, hint: String },
    #[error("worker key {key:?}: {why}")]
    Value { key: String, why: String },
}

impl WorkerSpec {
    /// A worker at `url`, with nothing else said about it.
    ///
    /// # Errors
    /// If `url` is not an HTTP or HTTPS address, or holds a user name or password.
    pub fn new(url: &str) -> Result<Self, SpecError> {
        let many = url.trim().strip_prefix("dns+");
        Ok(Self {
            address: many.unwrap_or(url).parse()?,
            every_address: many.is_some(),
            role: PoolRole::Aggregated,
            engine: None,
            events: None,
            replay: None,
            topic: None,
            block_size: None,
            kv_tokens: None,
            ranks: None,
            bootstrap_port: None,
            name: None,
        })
    }

    /// The worker's name: the one given, or else its URL without the scheme.
    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.address.authority() + self.address.prefix())
    }

    /// Sets one key from its text. `_` and `-` in a key are the same.
    ///
    /// # Errors
    /// If there is no such key, or `value` does not suit it. Nothing has changed then.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), SpecError> {
        let (key, value) = (key.trim().replace('_', "-"), value.trim());
        let outcome = match key.as_str() {
            "name" => name(value).map(|name| self.name = Some(name)),
            "role" => parsed(value).map(|role| self.role = role),
            "engine" => parsed(value).map(|engine| self.engine = Some(engine)),
            "events" => socket(value).map(|socket| self.events = Some(socket)),
            "replay" => socket(value).map(|socket| self.replay = Some(socket)),
            "topic" => parsed(value).map(|topic| self.topic = Some(topic)),
            "block-size" => count(value, 1 << 20).map(|n| self.block_size = BlockSize::new(n)),
            "kv-tokens" => count(value, u64::MAX).map(|tokens| self.kv_tokens = Some(tokens)),
            "ranks" => count(value, Facts::MAX_RANKS).map(|ranks| self.ranks = Some(ranks)),
            "bootstrap-port" => count(value, u16::MAX).map(|port| self.bootstrap_port = Some(port)),
            _ => return Err(SpecError::UnknownKey { hint: hint(&key), key }),
        };
        outcome.map_err(|why| SpecError::Value { key, why })
    }

    /// The worker at `ip`, one of the addresses that a `dns+` URL resolves to.
    #[must_use]
    pub fn resolved_to(&self, ip: IpAddr) -> Self {
        let address = self.address.at(ip);
        let name = self.name.as_ref().map(|name| format!("{name}-{ip}"));
        Self { address, name, every_address: false, ..self.clone() }
    }
}

impl FromStr for WorkerSpec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let mut parts = text.split(',').map(str::trim);
        let mut spec = Self::new(parts.next().unwrap_or_default())?;
        for part in parts.filter(|part| !part.is_empty()) {
            let (key, value) =
                part.split_once('=').ok_or_else(|| SpecError::NotAPair(part.to_owned()))?;
            spec.set(key, value)?;
        }
        Ok(spec)
    }
}

fn parsed<T: FromStr<Err: Display>>(value: &str) -> Result<T, String> {
    value.parse().map_err(|error: T::Err| error.to_string())
}

fn count<T: FromStr + PartialOrd + From<u8> + Display>(value: &str, most: T) -> Result<T, String> {
    let number = value.parse().ok().filter(|number: &T| *number >= T::from(1) && *number <= most);
    number.ok_or_else(|| format!("{value:?} is not a whole number from 1 to {most}"))
}

/// Names travel in a response header, so they stay within what a header can hold.
fn name(value: &str) -> Result<String, String> {
    if (1..=MAX_NAME_BYTES).contains(&value.len()) && !value.chars().any(char::is_control) {
        Ok(value.to_owned())
    } else {
        Err(format!("a name is 1 to {MAX_NAME_BYTES} bytes, without control characters"))
    }
}

fn socket(value: &str) -> Result<String, String> {
    let rest = value.strip_prefix("tcp://").unwrap_or(value);
    let (host, port) = rest.rsplit_once(':').unwrap_or_default();
    if host.is_empty() || rest.contains('/') || parse_port(port).is_none() {
        return Err(format!("{value:?} is not of the form tcp://HOST:PORT"));
    }
    Ok(format!("tcp://{rest}"))
}

fn hint(key: &str) -> String {
    let distance = |known: &&str| strsim::damerau_levenshtein(key, known);
    match KEYS.into_iter().min_by_key(distance).filter(|known| distance(known) <= 2) {
        Some(nearest) => format!("did you mean {nearest:?}?"),
        None => format!("the keys are {}", KEYS.join(", ")),
    }
}
