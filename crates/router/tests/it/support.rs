use std::time::{Duration, Instant};

use http::{Request, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;
use warmlane_core::EngineKind;
use warmlane_router::axum::body::Body;
use warmlane_router::{Builder, Report, Router, State, WorkerSpec, axum};
use warmlane_scheduler::{PoolConfig, Settings, policy_named};
use warmlane_sim::{Profile, ServerConfig, SimServer};

pub(crate) const MODEL: &str = warmlane_prompt::BUILTIN_MODEL;

/// Waits until `holds`. Only a failing test waits long.
#[track_caller]
pub(crate) fn until(mut holds: impl FnMut() -> bool) -> impl Future<Output = ()> {
    let (began, place) = (Instant::now(), std::panic::Location::caller());
    async move {
        while !holds() {
            assert!(began.elapsed() < Duration::from_secs(60), "it never held at {place}");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

pub(crate) async fn engine_with(change: impl FnOnce(&mut ServerConfig)) -> SimServer {
    let mut config = ServerConfig::default();
    config.profile = Profile::instant();
    config.kv_tokens = 200_000;
    change(&mut config);
    SimServer::start(config).await.unwrap()
}

pub(crate) async fn engine() -> SimServer {
    engine_with(|_| {}).await
}

/// `engine` as a worker, with `keys` after its URL.
pub(crate) fn spec(engine: &SimServer, keys: &str) -> WorkerSpec {
    format!("{},{keys}", engine.url()).parse().unwrap()
}

/// The router, once all its workers are in use.
pub(crate) async fn started(builder: Builder) -> Router {
    let router = builder.start().unwrap();
    all_healthy(&router).await;
    router.ready().await;
    router
}

pub(crate) async fn all_healthy(router: &Router) {
    until(|| router.workers().iter().all(|worker| worker.state == State::Healthy)).await;
}

pub(crate) fn names(router: &Router) -> Vec<String> {
    router.workers().iter().map(|worker| worker.name.to_string()).collect()
}

pub(crate) fn worker(router: &Router, name: &str) -> Report {
    router.workers().into_iter().find(|worker| *worker.name == *name).unwrap()
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: StatusCode,
    pub(crate) worker: String,
    /// The JSON body, or else the text of a stream.
    pub(crate) body: Value,
}

pub(crate) async fn send(routes: axum::Router, method: &str, path: &str, body: &Value) -> Reply {
    let request = Request::builder().method(method).uri(path).body(Body::from(body.to_string()));
    let (head, body) = routes.oneshot(request.unwrap()).await.unwrap().into_parts();
    let worker = head.headers.get("x-warmlane-worker").map(|name| name.to_str().unwrap().into());
    let bytes = body.collect().await.unwrap().to_bytes();
    let body =
        serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
    Reply { status: head.status, worker: worker.unwrap_or_default(), body }
}

/// Sends a chat of about ten blocks that begins like no other `seed`'s.
pub(crate) async fn chat(router: &Router, seed: u32) -> Reply {
    let messages = json!([{"role": "user", "content": format!("{seed}.{}", " the".repeat(160))}]);
    let body = json!({"model": MODEL, "messages": messages, "max_tokens": 1});
    send(router.public_routes(), "POST", "/v1/chat/completions", &body).await
}

/// Sends a chat, and waits until the index shows it. Gives the blocks that its worker then has.
pub(crate) async fn warm(router: &Router, seed: u32) -> usize {
    let name = chat(router, seed).await.worker;
    until(|| worker(router, &name).events.stored >= 10).await;
    worker(router, &name).indexed_blocks
}

pub(crate) async fn post(router: &Router, path: &str, body: &Value) -> Reply {
    send(router.public_routes(), "POST", path, body).await
}

/// The latest decision, and how its request ended.
pub(crate) async fn last_request(router: &Router) -> (Value, Value) {
    let ask = async |path: &str| send(router.admin_routes(), "GET", path, &Value::Null).await.body;
    let latest = ask("/admin/decisions?limit=1").await;
    let id = latest["decisions"][0]["request_id"].as_str().unwrap();
    let story = ask(&format!("/admin/decisions/{id}")).await;
    (latest["decisions"][0].clone(), story["endings"][0].clone())
}

/// The value of the series whose line begins with `series`.
pub(crate) async fn metric(router: &Router, series: &str) -> f64 {
    let text = send(router.admin_routes(), "GET", "/metrics", &Value::Null).await.body;
    let line = text.as_str().unwrap().lines().find(|line| line.starts_with(series)).unwrap();
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

pub(crate) async fn engines_as(kind: EngineKind, count: usize) -> Vec<SimServer> {
    let start = |_| {
        engine_with(move |config| {
            config.engine = kind;
            config.response_store = true;
        })
    };
    futures_util::future::join_all((0..count).map(start)).await
}

/// A router whose workers `a`, `b`, … are `engines`.
pub(crate) async fn router_over(engines: &[SimServer]) -> Router {
    let named = |(engine, name): (&SimServer, char)| {
        spec(engine, &format!("name={name},role={}", engine.config().role))
    };
    // The default policy learns from the clock, so on a busy machine it would choose otherwise.
    let policy = || policy_named("linear", &Settings::default()).unwrap();
    let predicting = |role| {
        let mut config = PoolConfig::new(role);
        config.predict = Some(true);
        config
    };
    let builder = Router::builder().policy(policy).pool_config(predicting);
    started(builder.workers(engines.iter().zip('a'..).map(named))).await
}
