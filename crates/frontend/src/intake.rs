//! From an HTTP request to a job for the host.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use tokio::time::Instant;
use warmlane_core::{EngineKind, Namespace, PoolRole, Prompt, RequestId};
use warmlane_engines::{Api, Call};
use warmlane_fleet::{Route, RouteError};
use warmlane_host::Job;
use warmlane_prompt::{Request, RequestKind, TextPrefix};
use warmlane_scheduler::Ask;

use crate::body::{self, Reservation};
use crate::error::{ApiError, quoted};
use crate::hints::Hints;
use crate::{Frontend, TokenizerState};

/// Tokenizing more than this could hold up other streams for several milliseconds.
const LARGE_BODY_BYTES: usize = 128 << 10;

/// A request whose body has been read.
struct Arrival {
    id: RequestId,
    /// `None` for a query, whose body shows what it is.
    api: Option<Api>,
    head: Parts,
    body: Bytes,
    reservation: Reservation,
    hints: Option<Hints>,
    received: Instant,
}

impl Frontend {
    pub(crate) async fn take_in(
        self: &Arc<Self>,
        id: RequestId,
        api: Option<Api>,
        head: Parts,
        body: Body,
        with_hints: bool,
    ) -> Result<(Arc<Route>, Job<Call>), ApiError> {
        let (body, reservation) =
            body::read(body, &head.headers, &self.budget, &self.limits).await?;
        let hints = with_hints.then(|| Hints::from_headers(&head.headers)).transpose()?;
        let arrival = Arrival { id, api, head, body, reservation, hints, received: Instant::now() };
        if is_light(&arrival.body) {
            return self.prepare(arrival);
        }
        let (frontend, turn) = (self.clone(), self.large_intake.clone().acquire_owned().await);
        let prepared = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            frontend.prepare(arrival)
        });
        prepared.await.unwrap_or_else(|_| {
            let message = "the router failed while reading the request";
            Err(ApiError::rejection(StatusCode::INTERNAL_SERVER_ERROR, "internal", message))
        })
    }

    fn prepare(&self, arrival: Arrival) -> Result<(Arc<Route>, Job<Call>), ApiError> {
        let Arrival { id, api, head, body, reservation, hints, received } = arrival;
        let call = Call::new(api.unwrap_or(Api::Chat), head.headers, body)?;
        let call = call.with_query(head.uri.query()).holding(reservation);
        let body = call.body();
        let route = self.route_of(&call)?;
        let kind = match api {
            None if body.get("messages").is_some() => RequestKind::Chat,
            None | Some(Api::Completions) => RequestKind::Completion,
            Some(Api::Chat) => RequestKind::Chat,
            Some(_) => RequestKind::Other,
        };
        let (prompt, untokenized) = self.prompt_of(&call, kind, &route);

        let mut ask = Ask::new(id, prompt);
        ask.streamed = call.streamed();
        ask.allow = route.allow().cloned();
        if let Some(hints) = hints {
            hints.apply(body, &mut ask);
        }
        let pinned = ask.pin.as_deref().map(|name| {
            self.fleet.worker(name).ok_or_else(|| {
                let message = "x-warmlane-worker names a worker that the router does not have";
                ApiError::bad_request("unknown_worker", message)
            })
        });
        // vLLM hands over one sequence's blocks, and would decode every other from them too.
        let takes_batches =
            || route.pools().layouts().iter().all(|l| l.engine() == EngineKind::Sglang);
        let has_pools = route.pools().get(PoolRole::Prefill).is_some();
        let splittable =
            has_pools && call.api().has_choices() && (call.is_one_sequence() || takes_batches());
        let mut job = Job::new(ask, call);
        if let Some(worker) = pinned.transpose()? {
            job.pinned_role = worker.spec().role;
        }
        (job.splittable, job.untokenized, job.received) = (splittable, untokenized, received);
        Ok((route, job))
    }

    fn route_of(&self, call: &Call) -> Result<Arc<Route>, ApiError> {
        let name: Option<String> = match call.body().get("model") {
            None => None,
            Some(json) => serde_json::from_str(json)
                .map_err(|_| ApiError::bad_request("invalid_model", "`model` must be a string"))?,
        };
        let name = name.as_deref().filter(|name| !name.is_empty());
        // SGLang's clients name an adapter as `base:adapter`.
        let adapter = || {
            let (base, adapter) = name?.split_once(':')?;
            let route = self.fleet.route(Some(adapter)).ok()?;
            (route.adapter().is_some() && route.model() == base).then_some(route)
        };
        self.fleet.route(name).or_else(|error| adapter().ok_or_else(|| no_route(error, name)))
    }

    /// The prompt as each kind of worker will see it, and why the tokenizer failed, if it did.
    fn prompt_of(&self, call: &Call, kind: RequestKind, route: &Route) -> (Prompt, Option<String>) {
        let body = call.body();
        let (adapter, salt): (Option<String>, Option<String>) =
            (body.read("lora_path"), body.read("cache_salt"));
        let namespace = Namespace::new(route.adapter().or(adapter.as_deref()), salt.as_deref());
        let fields: Vec<(&str, &str)> = body.fields().collect();
        let request = Request::new(kind, &fields);
        let tokenizer = match self.tokenizers.of(route.model()) {
            TokenizerState::Ready(tokenizer) if kind != RequestKind::Other => Some(tokenizer),
            _ => None,
        };
        let mut failure = None;
        let views = route.pools().layouts().into_iter().map(|layout| {
            let view =
                tokenizer.as_ref().map(|tokenizer| tokenizer.view(&request, layout, namespace));
            view.and_then(|view| view.map_err(|error| failure = Some(error.to_string())).ok())
                .unwrap_or_else(|| TextPrefix::estimate(&request, layout, namespace))
        });
        (views.collect(), failure)
    }
}

/// Whether a body can be prepared on the runtime's own thread. One that may bring its own chat
/// template cannot, however small: the template has to be compiled, and may loop up to its bound.
/// A key can also be spelled with escapes, of which the template's would need one of these.
fn is_light(body: &[u8]) -> bool {
    let holds = |text: &[u8]| memchr::memmem::find(body, text).is_some();
    let suspects: [&[u8]; 4] = [b"\"chat_template\"", br"\u005", br"\u006", br"\u007"];
    body.len() <= LARGE_BODY_BYTES && !suspects.into_iter().any(holds)
}

pub(crate) fn no_route(error: RouteError, name: Option<&str>) -> ApiError {
    match error {
        RouteError::Unknown => {
            let name = quoted(name.unwrap_or_default());
            let message = format!("the model {name} does not exist; see /v1/models");
            ApiError::rejection(StatusCode::NOT_FOUND, "model_not_found", message)
        }
        RouteError::Unnamed => ApiError::bad_request("invalid_model", error.to_string()),
        _ => ApiError::rejection(StatusCode::SERVICE_UNAVAILABLE, "no_worker", error.to_string()),
    }
}
