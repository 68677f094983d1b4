//! From an HTTP request to a job for the host.

mod cold_start;
mod context;
mod fit;
mod lanes;
mod model;
mod views;

use std::sync::Arc;

use axum::body::Body;
use http::StatusCode;
use http::header::CONTENT_ENCODING;
use http::request::Parts;
use tokio::time::Instant;
use warmlane_core::{EngineKind, PoolRole};
use warmlane_engines::{Api, Call};
use warmlane_fleet::{Route, Worker};
use warmlane_host::Job;
use warmlane_observe::Subject;
use warmlane_prompt::{RequestKind, Unfinished};
use warmlane_scheduler::Ask;

pub(crate) use self::cold_start::ColdStarts;
use self::lanes::Lane;
pub(crate) use self::lanes::Lanes;
pub(crate) use self::model::model_of;
pub(crate) use self::views::TokenizeCounts;
use self::views::Views;
use crate::body;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::hints::Hints;
use crate::tenant::Caller;

/// A request whose body has been read and checked.
pub(crate) struct Arrival {
    pub(crate) call: Call,
    pub(crate) caller: Caller,
    pub(crate) hints: Option<Hints>,
    /// Whether the request may wait for its model to have a worker.
    pub(crate) may_wait: bool,
    received: Instant,
}

impl Frontend {
    /// Reads a request to `api`. For [`Api::Other`], the path is the request's own.
    pub(crate) async fn read_request(
        &self,
        api: Api,
        caller: Caller,
        head: Parts,
        body: Body,
    ) -> Result<Arrival, ApiError> {
        let Parts { method, uri, headers, .. } = head;
        let (body, reservation) = body::read(body, &headers, &self.budget, &self.limits).await?;
        let received = Instant::now();
        let hints =
            if caller.may_give_hints() { Some(Hints::from_headers(&headers)?) } else { None };
        let is_compressed =
            headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity");
        let budget = self.budget.clone();
        let parsed = self.lanes.run(Lane::for_body(body.len()), move |_| {
            let call = match api {
                Api::Other => Call::to_route(method, uri.path(), headers, body),
                _ => Call::new(api, headers, body),
            };
            call.map(|call| {
                call.with_query(uri.query())
                    .holding(reservation)
                    .with_reply_budget(move |bytes| budget.reserve_for_reply(bytes))
            })
        });
        match parsed.await? {
            Ok(call) => {
                let call = caller.confine_call(call)?;
                Ok(Arrival { call, caller, hints, may_wait: true, received })
            }
            Err(_) if is_compressed => {
                let message = "the body is compressed; send it without Content-Encoding";
                Err(ApiError::rejection(
                    StatusCode::UNSUPPORTED_MEDIA_TYPE,
                    "compressed_body",
                    message,
                ))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Finds the request's pools and its prompt, which is of `kind`. `subject` learns its model.
    pub(crate) async fn make_job(
        self: &Arc<Self>,
        subject: &mut Subject,
        arrival: Arrival,
        kind: RequestKind,
    ) -> Result<(Arc<Route>, Job<Call>), ApiError> {
        let waited = self.wait_for_worker(subject, &arrival).await?;
        let Arrival { call, caller, hints, received, .. } = arrival;
        let model = model_of(&call)?;
        let (call, in_turn) =
            self.route_call(call, model.as_deref(), &caller).inspect_err(|_| {
                // The refusal of a model that lacks its workers is counted under that model.
                subject.model = self.model_without_worker(model.as_deref(), &caller).map(Arc::from);
            })?;
        self.count_use(&in_turn.card().id);
        subject.model = Some(in_turn.card().id.as_str().into());
        let mut ask = Ask::new(subject.request_id.clone(), Default::default());
        ask.streamed = call.streamed();
        if let Some(hints) = hints {
            hints.apply(call.body(), &mut ask);
            ask.deadline = ask.deadline.map(|longest| longest.saturating_sub(waited));
        }
        caller.confine_ask(&mut ask);
        let mut only_worker =
            ask.pin.as_deref().map(|name| self.pinned_worker(name)).transpose()?;
        let mut history = None;
        if kind == RequestKind::Responses
            && let Some(found) =
                Box::pin(self.find_previous(&call, &in_turn, only_worker.as_deref())).await
        {
            only_worker = self.fleet.worker(found.home.worker());
            ask.home = Some(found.home);
            ask.cached_at_home = found.tokens;
            history = Some(found.tokens);
        }

        let routes = self.routes_to_compare(in_turn, only_worker.as_deref());
        let (viewed, call) = match history {
            // Only the engine has the history, so no block of the prompt can be hashed.
            Some(tokens) => {
                let tokens = tokens.saturating_add(new_tokens(&call));
                let view = |route: Arc<Route>| {
                    (Views::of_length(&route, self.context_of(&route, kind), tokens), route)
                };
                (routes.into_iter().map(view).collect(), call)
            }
            None => self.view_in_lanes(call, kind, routes).await?,
        };
        let (views, route) = cheapest(viewed, &ask);
        let (prompt, untokenized) = self.finish_views(views, &route).await;

        // A request that names its worker goes there, and the engine says if it does not fit.
        ask.allow = match only_worker {
            Some(_) => route.allow().cloned(),
            None => self.workers_that_fit(&call, &prompt, &route),
        };
        ask.prompt = prompt;
        let splittable = is_splittable(&call, &ask, &route);
        let mut job = Job::new(ask, call);
        job.set_subject(subject);
        if let Some(worker) = only_worker {
            job.pinned_role = worker.spec().role;
        }
        job.splittable = splittable;
        job.untokenized = untokenized;
        job.received = received;
        job.waited = waited;
        Ok((route, job))
    }

    /// `call`'s prompt for each of `routes`, from the first lane that allows the work.
    async fn view_in_lanes(
        self: &Arc<Self>,
        mut call: Call,
        kind: RequestKind,
        routes: Vec<Arc<Route>>,
    ) -> Result<(Vec<(Views, Arc<Route>)>, Call), ApiError> {
        let mut lane = Lane::for_body(call.body_len());
        let mut work =
            Vec::from_iter(routes.into_iter().map(|route| (Unfinished::default(), route)));
        loop {
            let frontend = self.clone();
            let viewed: Vec<(Views, Arc<Route>)>;
            let viewing = self.lanes.run(lane, move |effort| {
                let view = |(unfinished, route): (Unfinished, Arc<Route>)| {
                    (frontend.local_views(&call, kind, &route, effort, unfinished), route)
                };
                (work.into_iter().map(view).collect(), call)
            });
            (viewed, call) = viewing.await?;
            match lane.next() {
                Some(next) if viewed.iter().any(|(views, _)| views.need_more_effort()) => {
                    lane = next
                }
                _ => return Ok((viewed, call)),
            }
            work =
                viewed.into_iter().map(|(views, route)| (views.into_unfinished(), route)).collect();
        }
    }

    pub(crate) fn pinned_worker(&self, name: &str) -> Result<Arc<Worker>, ApiError> {
        self.fleet.worker(name).ok_or_else(|| {
            let message = "x-warmlane-worker names a worker that the router does not have";
            ApiError::bad_request("unknown_worker", message)
        })
    }

    /// The routes that could serve a request, beginning with `in_turn`. There are several only where
    /// workers give one name to different models.
    fn routes_to_compare(
        &self,
        in_turn: Arc<Route>,
        only_worker: Option<&Worker>,
    ) -> Vec<Arc<Route>> {
        let mut routes = self.fleet.routes_of(&in_turn.card().id);
        routes.retain(|route| route.model() != in_turn.model());
        routes.insert(0, in_turn);
        if routes.len() > 1
            && let Some(worker) = only_worker
            && let Some(its_own) =
                routes.iter().find(|route| route.workers().contains(worker.name()))
        {
            return vec![its_own.clone()];
        }
        routes
    }
}

/// How the prompt of a request to `api` is read.
pub(crate) fn kind_of(api: Api) -> RequestKind {
    match api {
        Api::Chat => RequestKind::Chat,
        Api::Completions => RequestKind::Completion,
        Api::Messages => RequestKind::Messages,
        Api::Responses => RequestKind::Responses,
        _ => RequestKind::Other,
    }
}

/// How the prompt of a request is read, where nothing but its body shows the API.
pub(crate) fn kind_by_fields(call: &Call) -> RequestKind {
    let has = |key| call.body().get(key).is_some();
    if has("messages") {
        if has("system") { RequestKind::Messages } else { RequestKind::Chat }
    } else if has("input") {
        RequestKind::Responses
    } else {
        RequestKind::Completion
    }
}

/// About how many tokens a follow-up adds to the stored response that it continues.
fn new_tokens(call: &Call) -> u32 {
    u32::try_from(call.body().get("input").map_or(0, str::len).div_ceil(4)).unwrap_or(u32::MAX)
}

/// The route whose best worker would cost the least. The first of equals wins.
fn cheapest(mut viewed: Vec<(Views, Arc<Route>)>, ask: &Ask) -> (Views, Arc<Route>) {
    let cost = |(views, route): &(Views, Arc<Route>)| {
        let mut ask = ask.clone();
        ask.prompt = views.prompt();
        ask.allow = route.allow().cloned();
        let roles = [PoolRole::Aggregated, PoolRole::Prefill, PoolRole::Decode];
        let decision = roles.iter().find_map(|&role| route.pools().get(role)?.query(&ask).ok());
        match decision {
            Some(decision) if route.pools().can_serve() => decision.winner_row().logit(),
            _ => f64::INFINITY,
        }
    };
    let mut best = 0;
    if viewed.len() > 1 {
        let costs = viewed.iter().map(cost).enumerate();
        best = costs.min_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0, |(index, _)| index);
    }
    viewed.swap_remove(best)
}

/// Whether one worker may compute the prompt and another the output.
fn is_splittable(call: &Call, ask: &Ask, route: &Route) -> bool {
    if route.pools().get(PoolRole::Prefill).is_none() || !call.api().generates() {
        return false;
    }
    // SGLang's decode worker serves nothing alone, and its pools refuse what needs a store. Unless
    // another worker could serve the request, their refusal is the clearest answer.
    if route.pools().layouts().iter().all(|layout| layout.engine() == EngineKind::Sglang) {
        return !call.is_background() || route.pools().get(PoolRole::Aggregated).is_none();
    }
    // No prefill worker has a stored response's history.
    ask.home.is_none()
        // The reply to a background request comes before its prefill is done.
        && !call.is_background()
        // vLLM hands over one sequence's blocks, and would decode every other from them too.
        && call.is_one_sequence()
}
