//! Takes a client's request to a worker, and the reply back.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use tracing::{Instrument, Span};
use warmlane_core::Target;
use warmlane_engines::{Answer, Api, Call, ResponseId};
use warmlane_fleet::{Monitor, Route, State};
use warmlane_host::{Backend, Cause, Failure, Fault, ServeError};
use warmlane_observe::{Observation, Subject};
use warmlane_scheduler::Refusal;

use crate::body;
use crate::chooser::Handover;
use crate::error::{ApiError, Shape, failure_response};
use crate::frontend::Frontend;
use crate::hints::{Hints, WORKER};
use crate::identity::{REQUEST_ID, new_id, offered_id, span_for};
use crate::intake::{Arrival, kind_of, model_of};
use crate::tenant::{Caller, Permit, no_such_response};
use crate::visit::Visit;

/// The most workers that a request is tried on, where any of them would do.
const MAX_DIRECT_ATTEMPTS: usize = 3;

/// How a route's requests find their worker.
#[derive(Clone, Copy)]
pub(super) enum Handling {
    /// The request runs the model, so it is scheduled and booked.
    Scheduled(Api),
    /// The request is light, and any worker of its model can answer it.
    AnyWorker,
    /// The path names a stored response, which only one rank has.
    StoredResponse,
}

/// The reply that a worker has begun, or the failure of the last one that was tried.
type Attempted = (Target, Result<Response, Failure<Answer>>);

pub(super) async fn forward(
    frontend: Arc<Frontend>,
    handling: Handling,
    request: Request,
) -> Response {
    let (mut head, body) = request.into_parts();
    let shape = Shape::of_path(head.uri.path());
    let id = offered_id(&head.headers).unwrap_or_else(new_id);
    let id_header = HeaderValue::from_bytes(id.as_str().as_bytes()).ok();
    if let Some(value) = &id_header {
        head.headers.insert(REQUEST_ID, value.clone());
    }
    let span = span_for(&id, &head.headers);
    if let Some(join_trace) = &frontend.trace_context {
        join_trace(&span, &mut head.headers);
    }
    let mut visit = Visit::begin(id, &*frontend.observer);
    let attempted = attempt(&frontend, handling, &mut visit.subject, head, body);
    let mut response = match attempted.instrument(span.clone()).await {
        Ok((target, result)) => {
            span.in_scope(|| respond(&frontend, &visit.subject, &target, result, shape))
        }
        Err(error) => {
            span.in_scope(|| error.report(&*frontend.observer, &visit.subject));
            error.into_response_as(shape)
        }
    };
    visit.end();
    if let Some(value) = id_header {
        response.headers_mut().insert(REQUEST_ID, value);
    }
    response
}

async fn attempt(
    frontend: &Arc<Frontend>,
    handling: Handling,
    subject: &mut Subject,
    mut head: Parts,
    body: Body,
) -> Result<Attempted, ApiError> {
    let (caller, permit) = match admit(frontend, handling, subject, &mut head) {
        Ok(admitted) => admitted,
        Err(refusal) => {
            body::discard(body, &head.headers);
            return Err(refusal);
        }
    };
    // The rarer ways are boxed, or every request's future would be moved about with room for them.
    let Handling::Scheduled(api) = handling else {
        return Box::pin(attempt_unscheduled(frontend, handling, caller, head, body)).await;
    };
    let handover = head.extensions.remove::<Handover>();
    let arrival = frontend.read_request(api, caller, head, body).await?;
    if let Some(handover) = handover {
        let (target, response) =
            Box::pin(handover.choose(frontend, api, subject, arrival, permit)).await?;
        return Ok((target, Ok(response)));
    }
    let (route, job) = frontend.make_job(subject, arrival, kind_of(api)).await?;
    let resumer = frontend
        .engines
        .as_ref()
        .and_then(|it| it.resumer(&frontend.host, &frontend.fleet, &route, &job));
    match frontend.host.serve(route.pools(), job).await {
        Ok(mut served) => {
            if api.generates() {
                served.guard.generates_with(route.model().into());
            }
            let target = served.target.clone();
            let mut response = match resumer {
                Some(resumer) => resumer.relay(served).map(Body::new),
                None => served.reply.relay(served.guard).map(Body::new),
            };
            if let Some(permit) = permit {
                response = response.map(|body| permit.until_end_of(body));
            }
            Ok((target, Ok(response)))
        }
        Err(ServeError::Failed { target, failure }) => Ok((target, Err(failure))),
        Err(ServeError::Refused(refusal)) => Err(refusal.into()),
        Err(other) => {
            Err(ApiError::new(StatusCode::BAD_GATEWAY, "worker_failed", other.to_string()))
        }
    }
}

async fn attempt_unscheduled(
    frontend: &Frontend,
    handling: Handling,
    caller: Caller,
    head: Parts,
    body: Body,
) -> Result<Attempted, ApiError> {
    let method = head.method.clone();
    let Arrival { call, caller, hints, .. } =
        frontend.read_request(Api::Other, caller, head, body).await?;
    let pinned = hints.as_ref().and_then(Hints::pin).map(|name| frontend.pinned_worker(name));
    let pinned = pinned.transpose()?.map(|worker| Target::new(worker.name().clone(), 0));
    let (call, targets) = match handling {
        Handling::StoredResponse => home_of(frontend, call, &caller, pinned).await?,
        _ => any_workers(frontend, call, &caller, &method, pinned)?,
    };
    send_directly(frontend, &call, targets).await
}

/// Checks a request's key, and its tenant's limit. Only requests that run the model count towards
/// that, so a tenant at its limit can still cancel a response.
fn admit(
    frontend: &Frontend,
    handling: Handling,
    subject: &mut Subject,
    head: &mut Parts,
) -> Result<(Caller, Option<Permit>), ApiError> {
    let caller = frontend.access().admit_client(&mut head.headers)?;
    if let Some(name) = caller.tenant_name() {
        Span::current().record("tenant", &**name);
        subject.tenant = Some(name.clone());
    }
    let permit = if matches!(handling, Handling::Scheduled(_)) { caller.permit()? } else { None };
    Ok((caller, permit))
}

/// The rank that has the response which `call`'s path names, whether or not it takes new requests.
async fn home_of(
    frontend: &Frontend,
    call: Call,
    caller: &Caller,
    pinned: Option<Target>,
) -> Result<(Call, Vec<Target>), ApiError> {
    let id = call.path().split('/').nth(3).and_then(ResponseId::parse);
    let id = id.filter(|id| caller.may_use(Some(id))).ok_or_else(no_such_response)?;
    let home = match pinned {
        Some(pinned) => id.home([pinned.worker()]).unwrap_or(pinned),
        None => frontend.find_home(&id).await.ok_or_else(no_such_response)?,
    };
    Ok((call, vec![home]))
}

/// A few healthy workers of `call`'s model. A `GET` names no model, so any that `caller` may
/// use will do for it.
fn any_workers(
    frontend: &Frontend,
    call: Call,
    caller: &Caller,
    method: &Method,
    pinned: Option<Target>,
) -> Result<(Call, Vec<Target>), ApiError> {
    let (call, routes) = if method == Method::GET {
        let mut routes = frontend.fleet.routes();
        routes.retain(|route| frontend.may_use(&route.card().id, caller));
        (call, routes)
    } else {
        let model = model_of(&call)?;
        let (call, route) = frontend.route_call(call, model.as_deref(), caller)?;
        (call, vec![route])
    };
    if let Some(pinned) = pinned {
        // llama.cpp answers with its own model, whichever a request names.
        let has_it =
            |route: &Arc<Route>| route.workers().iter().any(|name| **name == *pinned.worker());
        if caller.models().is_some() && !routes.iter().any(has_it) {
            return Err(Refusal::PinnedUnavailable.into());
        }
        return Ok((call, vec![pinned]));
    }
    let workers = routes.iter().flat_map(|route| frontend.workers_in_random_order(route));
    let healthy = workers.filter(|worker| worker.state() == State::Healthy);
    let targets = healthy.filter_map(|worker| Some(worker.ranks().first()?.target().clone()));
    Ok((call, targets.take(MAX_DIRECT_ATTEMPTS).collect()))
}

/// Sends `call` to each of `targets` until one answers. Nothing is queued or booked.
async fn send_directly(
    frontend: &Frontend,
    call: &Call,
    targets: Vec<Target>,
) -> Result<Attempted, ApiError> {
    let engines = frontend.engines.as_ref().ok_or_else(|| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "unknown_route",
            "this router does not forward this route",
        )
    })?;
    let mut last = None;
    for target in targets {
        let failure = match engines.send(call, &target, None).await {
            Ok(reply) => return Ok((target, Ok(reply.relay(()).map(Body::new)))),
            Err(failure) => failure,
        };
        let cause = failure.cause();
        if !cause.was_sent() {
            frontend.fleet.faulted(&target, &Fault::new(cause, &failure.why));
        }
        if cause == Cause::ClientError {
            return Ok((target, Err(failure)));
        }
        tracing::warn!(
            worker = target.worker(),
            cause = cause.as_str(),
            why = failure.why,
            "attempt failed"
        );
        last = Some((target, Err(failure)));
    }
    last.ok_or_else(|| {
        ApiError::rejection(
            StatusCode::SERVICE_UNAVAILABLE,
            "no_worker",
            Refusal::NoWorker.to_string(),
        )
    })
}

fn respond(
    frontend: &Frontend,
    subject: &Subject,
    target: &Target,
    result: Result<Response, Failure<Answer>>,
    shape: Shape,
) -> Response {
    // An error holds no address, and a worker's default name is one.
    let has_own_name = || {
        let worker = frontend.fleet.worker(target.worker());
        worker.is_some_and(|worker| !worker.name().contains(worker.spec().address.host()))
    };
    let names_worker = match &result {
        Ok(_) => true,
        Err(failure) => failure.cause() == Cause::ClientError && has_own_name(),
    };
    let mut response = result.unwrap_or_else(|failure| {
        let (outcome, trouble) = (failure.outcome(), failure.trouble());
        let response = failure_response(failure, shape);
        let errored = Observation::errored(response.status().as_u16(), outcome, trouble);
        frontend.observer.observe_request(subject, errored);
        response
    });
    if names_worker && let Ok(name) = HeaderValue::from_bytes(target.worker().as_bytes()) {
        response.headers_mut().insert(WORKER, name);
    }
    response
}
