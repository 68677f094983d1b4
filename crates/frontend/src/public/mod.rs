//! The public port. Its routes are an allow-list: an engine's own admin routes are never among them,
//! unless the operator names one.

mod forward;
mod models;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::header::RETRY_AFTER;
use http::{Method, StatusCode};
use serde_json::json;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use warmlane_engines::Api;

use self::forward::{Handling, forward};
use crate::api_config::ApiConfig;
use crate::error::{ApiError, json_response, no_such_route, wrong_method};
use crate::frontend::Frontend;
use crate::hints::WORKER;
use crate::identity::REQUEST_ID;

type Shared = State<Arc<Frontend>>;

/// Routes that run the model, and so are scheduled and booked like the APIs that the router reads.
const MODEL_ROUTES: &[&str] = &[
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/score",
    "/v1/score",
    "/classify",
    "/v1/classify",
    "/pooling",
    "/v2/embed",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
];

/// Routes that only run the tokenizer. Any worker of the model answers them, without a queue.
const TOKENIZER_ROUTES: &[&str] =
    &["/v1/messages/count_tokens", "/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize"];

/// How long a browser may remember that it may call the port.
const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(600);

pub(crate) fn routes(frontend: Arc<Frontend>) -> Router {
    let handle = |handling| move |State(frontend), request| forward(frontend, handling, request);
    let mut routes = Router::new();
    for &api in Api::ALL {
        routes = routes.route(api.path(), post(handle(Handling::Scheduled(api))));
    }
    for path in MODEL_ROUTES {
        routes = routes.route(path, post(handle(Handling::Scheduled(Api::Other))));
    }
    for path in TOKENIZER_ROUTES {
        routes = routes.route(path, post(handle(Handling::AnyWorker)));
    }
    let stored = handle(Handling::StoredResponse);
    routes = routes
        .route("/v1/responses/{id}", get(stored).delete(stored).post(operators_route))
        .route("/v1/responses/{id}/cancel", post(stored))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*model}", get(models::one))
        .route("/health", get(async || json_response(StatusCode::OK, &json!({"status": "alive"}))))
        .route("/ready", get(ready))
        .fallback(operators_route)
        .method_not_allowed_fallback(wrong_method);
    if !frontend.api.origins.is_empty() {
        routes = routes.layer(cors(&frontend.api));
    }
    routes.with_state(frontend)
}

/// Any path that the router has no route for, which the operator may have had forwarded.
async fn operators_route(State(frontend): Shared, request: Request) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    if !frontend.api.forwarded.contains(uri.path()) {
        return no_such_route(uri).await;
    }
    match method {
        Method::POST => forward(frontend, Handling::Scheduled(Api::Other), request).await,
        Method::GET => forward(frontend, Handling::AnyWorker, request).await,
        _ => wrong_method(method, uri).await,
    }
}

fn cors(config: &ApiConfig) -> CorsLayer {
    let origins = if config.allows_any_origin() {
        AllowOrigin::any()
    } else {
        AllowOrigin::list(config.origins.clone())
    };
    CorsLayer::new()
        .allow_origin(origins)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // Each SDK adds headers of its own, and a wildcard would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([REQUEST_ID, WORKER, RETRY_AFTER])
        .max_age(PREFLIGHT_LIFETIME)
}

async fn ready(State(frontend): Shared) -> Response {
    match frontend.not_ready() {
        None => json_response(StatusCode::OK, &json!({"status": "ready"})),
        Some(why) => {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", why).into_response()
        }
    }
}
