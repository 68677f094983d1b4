//! Asks running routers for the requests that they remember.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, anyhow, bail, ensure};
use http::StatusCode;
use humantime::format_rfc3339_seconds;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use warmlane_engines::{FetchError, fetch};
use warmlane_fleet::{Address, SpecError};
use warmlane_observe::logs::{RequestSearch, Summary, Survey, Timeline};
use warmlane_observe::requests::RequestStore;

use super::records::{Record, since_epoch};
use super::text::printable;

/// The latest requests, as many as a router gives with their candidates.
const LATEST: &str = "/admin/requests?candidates=true&limit=100";
/// A request to a pool of a thousand workers takes some 400 kB.
const MAX_REPLY_BYTES: usize = 256 << 20;

/// An admin port as people write it: a URL, a host and a port, or a port of this machine.
pub(super) fn address(text: &str) -> Result<Address, String> {
    let address = match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => format!("127.0.0.1:{port}").parse(),
        Err(_) => text.parse(),
    };
    address.map_err(|error| match error {
        SpecError::Credentials => "an admin port takes no password; give --admin-token".to_owned(),
        SpecError::Url { why, .. } => why.to_owned(),
        error => error.to_string(),
    })
}

pub(super) struct Routers<'a> {
    addresses: Vec<&'a Address>,
    token: Option<&'a str>,
}

#[derive(Deserialize)]
struct Listing {
    requests: Vec<Record>,
    matching: usize,
}

#[derive(Deserialize)]
struct Status {
    started_unix_ms: f64,
}

impl<'a> Routers<'a> {
    pub(super) fn new(named: &'a [Address], token: Option<&'a str>) -> Self {
        // A router that is named twice would have each of its requests counted twice.
        let mut addresses = Vec::new();
        for address in named {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        Self { addresses, token: token.map(str::trim).filter(|token| !token.is_empty()) }
    }

    /// All that the routers remember of the request `id`, which is at least something.
    pub(super) async fn find(&self, id: &str) -> anyhow::Result<Timeline> {
        let path = format!("{LATEST}&id={}", utf8_percent_encode(id, NON_ALPHANUMERIC));
        let mut search = RequestSearch::new(id);
        search.read(self.rows(&path).await?.as_bytes())?;
        let timeline = search.finish();
        if !timeline.steps.is_empty() {
            return Ok(timeline);
        }
        let mut starts = Vec::new();
        for router in &self.addresses {
            let Status { started_unix_ms } = self.get(router, "/admin/status").await?;
            let started = format_rfc3339_seconds(UNIX_EPOCH + since_epoch(started_unix_ms));
            starts.push(format!("{router} has run since {started}"));
        }
        bail!(
            "no request with the id \"{}\" is remembered: it went to another router, or has been \
             forgotten. A router keeps at most its last {} served, {troubled} refused and {troubled} \
             failed requests, and {}. Its log has older ones: warmlane explain LOG --request-id ID",
            printable(id),
            RequestStore::MAX_SERVED,
            starts.join(", "),
            troubled = RequestStore::MAX_TROUBLED,
        )
    }

    /// The sum of the routers' latest requests, which is not empty.
    pub(super) async fn sum_up(&self) -> anyhow::Result<Summary> {
        let mut survey = Survey::new();
        survey.read(self.rows(LATEST).await?.as_bytes())?;
        let summary = survey.finish();
        ensure!(summary != Summary::default(), "no request has got a worker or has ended yet");
        Ok(summary)
    }

    /// The requests that each router lists at `path`, as a log.
    async fn rows(&self, path: &str) -> anyhow::Result<String> {
        let mut log = String::new();
        for router in &self.addresses {
            let Listing { requests, matching } = self.get(router, path).await?;
            if matching > requests.len() {
                let shown = requests.len();
                eprintln!("note: these are the latest {shown} of {matching} requests at {router}");
            }
            log.extend(requests.iter().rev().flat_map(Record::rows).map(|row| format!("{row}\n")));
        }
        Ok(log)
    }

    async fn get<T: DeserializeOwned>(&self, router: &Address, path: &str) -> anyhow::Result<T> {
        /// A reply that keeps trickling must not hold the command for ever.
        const PATIENCE: Duration = Duration::from_secs(60);
        let url = format!("{router}{path}");
        let reply = tokio::time::timeout(PATIENCE, fetch(&url, self.token, MAX_REPLY_BYTES)).await;
        let reply = reply.map_err(|_| anyhow!("{router} did not answer within {PATIENCE:?}"))?;
        let Some(body) = reply.map_err(|error| self.in_words(router, error))? else {
            bail!(
                "{router} lists no requests. Give the router's admin port, which is 8081 unless \
                 --admin-listen moves it. For a router of an earlier release, give its log"
            );
        };
        let read =
            serde_json::from_slice(&body).map_err(|error| anyhow!(printable(&error.to_string())));
        read.with_context(|| format!("{router} does not answer as a router's admin port does"))
    }

    fn in_words(&self, router: &Address, error: FetchError) -> anyhow::Error {
        match error {
            FetchError::Status(StatusCode::UNAUTHORIZED) if self.token.is_none() => {
                anyhow!(
                    "{router} needs its admin token: set WARMLANE_ADMIN_TOKEN, or give --admin-token"
                )
            }
            FetchError::Status(StatusCode::UNAUTHORIZED) => {
                anyhow!(
                    "{router} refuses the admin token. An API key or the metrics token will not do"
                )
            }
            FetchError::Status(StatusCode::FORBIDDEN) => anyhow!(
                "{router} answered 403. A router without an admin token must be addressed as \
                 localhost or by its IP address"
            ),
            FetchError::Transport(error) => {
                anyhow!("cannot reach a router's admin port at {router}: {error}")
            }
            error => anyhow!("cannot ask {router}: {error}"),
        }
    }
}
