//! What a request may say about how it is to be routed.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use http::header::{HeaderMap, HeaderName};
use warmlane_engines::Object;
use warmlane_scheduler::Ask;

use crate::error::{ApiError, quoted};

/// Pins a request, and names the worker in a reply.
pub(crate) const WORKER: HeaderName = HeaderName::from_static("x-warmlane-worker");

#[derive(Default)]
pub(crate) struct Hints {
    pin: Option<Arc<str>>,
    priority: Option<i32>,
    class: Option<Arc<str>>,
    expected_output_tokens: Option<u32>,
    max_wait_ms: Option<u64>,
}

impl Hints {
    pub(crate) fn from_headers(headers: &HeaderMap) -> Result<Self, ApiError> {
        // Few requests have any, and one look at each name costs less than a search for each hint.
        if !headers.keys().any(|name| name.as_str().starts_with("x-warmlane-")) {
            return Ok(Self::default());
        }
        Ok(Self {
            pin: text(headers, WORKER.as_str())?.map(Arc::from),
            priority: number(headers, "x-warmlane-priority")?,
            class: text(headers, "x-warmlane-class")?.map(Arc::from),
            expected_output_tokens: number(headers, "x-warmlane-expected-output-tokens")?,
            max_wait_ms: number(headers, "x-warmlane-max-wait-ms")?,
        })
    }

    pub(crate) fn pin(&self) -> Option<&str> {
        self.pin.as_deref()
    }

    pub(crate) fn max_wait(&self) -> Option<Duration> {
        self.max_wait_ms.map(Duration::from_millis)
    }

    /// Sets these hints on `ask`, or else those that clients written for Dynamo put in the body.
    pub(crate) fn apply(self, body: &Object<impl AsRef<str>>, ask: &mut Ask) {
        let extension = body.object("nvext");
        let in_body = extension.as_ref().and_then(|extension| extension.object("agent_hints"));
        let in_body = in_body.as_ref();
        ask.deadline = self.max_wait();
        ask.pin = self.pin;
        ask.class = self.class;
        ask.priority = self.priority.or_else(|| in_body?.read("priority")).unwrap_or(0);
        ask.expected_output_tokens = self.expected_output_tokens.or_else(|| in_body?.read("osl"));
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>, ApiError> {
    let value = headers.get(name).map(|value| str::from_utf8(value.as_bytes())).transpose();
    value.map_err(|_| ApiError::bad_request("invalid_hint", format!("{name} is not UTF-8")))
}

fn number<T: FromStr>(headers: &HeaderMap, name: &str) -> Result<Option<T>, ApiError> {
    let parse = |value: &str| {
        value.parse().map_err(|_| {
            let message = format!("{name} must be a whole number in range, not {}", quoted(value));
            ApiError::bad_request("invalid_hint", message)
        })
    };
    text(headers, name)?.map(parse).transpose()
}
