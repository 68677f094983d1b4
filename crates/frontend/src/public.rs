//! The public port. Engines' own admin routes are never among its routes.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode, Uri};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tracing::Instrument;
use warmlane_core::RequestId;
use warmlane_engines::Api;
use warmlane_fleet::Route;
use warmlane_host::{FailureKind, ServeError};

use crate::error::{ApiError, failure_response, json_response, no_such_route, wrong_method};
use crate::hints::WORKER;
use crate::identity::{REQUEST_ID, new_id, offered_id, span_for};
use crate::intake::no_route;
use crate::{Frontend, body};

type Shared = State<Arc<Frontend>>;

pub(crate) fn routes(frontend: Arc<Frontend>) -> Router {
    let forwarding = Api::ALL.iter().fold(Router::new(), |routes, &api| {
        routes
            .route(api.path(), post(move |State(frontend), request| infer(frontend, api, request)))
    });
    forwarding
        .route("/v1/models", get(models))
        .route("/v1/models/{*model}", get(model))
        .route("/health", get(async || json_response(StatusCode::OK, &json!({"status": "alive"}))))
        .route("/ready", get(ready))
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(frontend)
}

async fn infer(frontend: Arc<Frontend>, api: Api, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let id = offered_id(&head.headers).unwrap_or_else(new_id);
    let id_header = HeaderValue::from_bytes(id.as_str().as_bytes()).ok();
    set(&mut head.headers, REQUEST_ID, id_header.clone());
    let span = span_for(&id, &head.headers);
    if let Some(join_trace) = &frontend.trace_context {
        join_trace(&span, &mut head.headers);
    }
    let forwarded = forward(&frontend, id, api, head, body).instrument(span.clone()).await;
    let mut response = forwarded.unwrap_or_else(|error| {
        span.in_scope(|| error.report(&*frontend.observer));
        error.into_response()
    });
    set(response.headers_mut(), REQUEST_ID, id_header);
    response
}

async fn forward(
    frontend: &Arc<Frontend>,
    id: RequestId,
    api: Api,
    mut head: Parts,
    body: Body,
) -> Result<Response, ApiError> {
    let access = frontend.access();
    if let Err(refusal) = access.admit_client(&mut head.headers) {
        body::discard(body, &head.headers);
        return Err(refusal);
    }
    let (route, job) = frontend.take_in(id, Some(api), head, body, !access.ignore_hints).await?;
    let (mut response, target) = match frontend.host.serve(route.pools(), job).await {
        Ok(served) => (served.reply.relay(served.guard).map(Body::new), served.target),
        Err(ServeError::Failed { target, failure }) if failure.kind == FailureKind::Invalid => {
            // An error holds no address, and a worker's default name is one.
            let worker = frontend.fleet.worker(target.worker());
            if worker.is_none_or(|worker| worker.name().contains(worker.spec().address.host())) {
                return Ok(failure_response(failure));
            }
            (failure_response(failure), target)
        }
        Err(ServeError::Failed { failure, .. }) => return Ok(failure_response(failure)),
        Err(ServeError::Refused(refusal)) => return Err(refusal.into()),
        Err(other) => {
            return Err(ApiError::new(StatusCode::BAD_GATEWAY, "worker_failed", other.to_string()));
        }
    };
    set(response.headers_mut(), WORKER, HeaderValue::from_bytes(target.worker().as_bytes()).ok());
    Ok(response)
}

fn set(headers: &mut HeaderMap, name: http::HeaderName, value: Option<HeaderValue>) {
    if let Some(value) = value {
        headers.insert(name, value);
    }
}

async fn models(State(frontend): Shared, mut headers: HeaderMap) -> Result<Response, ApiError> {
    frontend.access().admit_client(&mut headers)?;
    let mut routes = frontend.fleet.routes();
    routes.dedup_by(|one, other| one.card().id == other.card().id);
    let cards: Vec<Value> = routes.iter().map(|route| card(route)).collect();
    Ok(json_response(StatusCode::OK, &json!({"object": "list", "data": cards})))
}

async fn model(
    State(frontend): Shared,
    uri: Uri,
    mut headers: HeaderMap,
) -> Result<Response, ApiError> {
    frontend.access().admit_client(&mut headers)?;
    let name = uri.path().strip_prefix("/v1/models/").unwrap_or_default();
    let name = percent_decode_str(name).decode_utf8_lossy();
    let route = frontend.fleet.route(Some(&name)).map_err(|error| no_route(error, Some(&name)))?;
    Ok(json_response(StatusCode::OK, &card(&route)))
}

fn card(route: &Route) -> Value {
    json!({
        "id": route.card().id,
        "object": "model",
        "created": 0,
        "owned_by": "warmlane",
        "parent": route.adapter().map(|_| route.model()),
        "max_model_len": route.card().max_model_len,
    })
}

async fn ready(State(frontend): Shared) -> Result<Response, ApiError> {
    match frontend.not_ready() {
        None => Ok(json_response(StatusCode::OK, &json!({"status": "ready"}))),
        Some(why) => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", why)),
    }
}
