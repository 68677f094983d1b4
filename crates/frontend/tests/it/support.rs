use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::response::IntoResponse;
use http::request::Parts;
use http::{HeaderMap, Request, StatusCode};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower::ServiceExt;
use warmlane_core::EngineKind;
use warmlane_engines::Engines;
use warmlane_fleet::{Facts, Fleet, ModelCard, WorkerSpec};
use warmlane_frontend::Frontend;
use warmlane_host::Host;
use warmlane_observe::Recorder;
use warmlane_scheduler::{PoolConfig, Scheduler, Settings, policy_named};

/// A request as an engine got it.
pub(crate) struct Received {
    pub(crate) worker: &'static str,
    pub(crate) head: Parts,
    pub(crate) body: Bytes,
}

/// A frontend over engines that answer as a test tells them to.
pub(crate) struct Rig {
    pub(crate) frontend: Arc<Frontend>,
    pub(crate) fleet: Arc<Fleet>,
    engines: Engines,
    received: Arc<Mutex<Vec<Received>>>,
}

impl Rig {
    /// A frontend without workers, as `finish` leaves it.
    pub(crate) fn empty(finish: impl FnOnce(Frontend) -> Frontend) -> Self {
        let fleet = Arc::new(Fleet::new(|_, role| {
            let policy = policy_named("linear", &Settings::default()).unwrap();
            Scheduler::new(PoolConfig::new(role), policy)
        }));
        let (engines, recorder) = (Engines::default(), Arc::new(Recorder::new()));
        let host = Host::new(engines.clone()).with_observer(recorder.clone());
        let frontend =
            Frontend::new(fleet.clone(), Arc::new(host), recorder).with_engines(engines.clone());
        Self { frontend: Arc::new(finish(frontend)), fleet, engines, received: Arc::default() }
    }

    /// A frontend whose one worker, `a`, serves the model `m` and answers everything with 200.
    pub(crate) async fn new(finish: impl FnOnce(Frontend) -> Frontend) -> Self {
        let rig = Self::empty(finish);
        rig.add("a", &["m"], |_| (StatusCode::OK, json!({"served": true}))).await;
        rig
    }

    /// Adds a healthy worker that lists `models`.
    pub(crate) async fn add(
        &self,
        name: &'static str,
        models: &[&str],
        answer: impl Fn(&Received) -> (StatusCode, Value) + Clone + Send + Sync + 'static,
    ) {
        self.add_from(name, models[0], models, answer).await;
    }

    /// Adds a healthy worker that has loaded `source`, and lists it as `models`.
    pub(crate) async fn add_from(
        &self,
        name: &'static str,
        source: &str,
        models: &[&str],
        answer: impl Fn(&Received) -> (StatusCode, Value) + Clone + Send + Sync + 'static,
    ) {
        let received = self.received.clone();
        let engine = axum::Router::new().fallback(async move |head: Parts, body: Bytes| {
            let request = Received { worker: name, head, body };
            let (status, reply) = answer(&request);
            received.lock().push(request);
            let headers =
                [("content-type", "application/json"), ("access-control-allow-origin", "*")];
            (status, headers, reply.to_string()).into_response()
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let spec: WorkerSpec =
            format!("{},name={name}", listener.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(axum::serve(listener, engine).into_future());
        self.engines.add(name.into(), spec.address.clone());
        let worker = self.fleet.add(spec).unwrap();
        let mut cards = Vec::from_iter(models.iter().copied().map(ModelCard::new));
        cards[0].source = Some(source.to_owned());
        self.fleet.enrol(&worker, Facts::new(EngineKind::Generic, cards));
        self.fleet.probed(&worker, Ok(()));
    }

    pub(crate) async fn public(&self, request: Request<Body>) -> Reply {
        Reply::of(self.frontend.public_routes(), request).await
    }

    pub(crate) async fn admin(&self, request: Request<Body>) -> Reply {
        Reply::of(self.frontend.admin_routes(), request).await
    }

    /// What the engines have got since this was last called.
    pub(crate) fn take_received(&self) -> Vec<Received> {
        std::mem::take(&mut self.received.lock())
    }
}

/// The request `line`, such as `POST /v1/models`.
pub(crate) fn request(
    line: &str,
    headers: &[(&str, &str)],
    body: impl Into<Body>,
) -> Request<Body> {
    let (method, path) = line.split_once(' ').unwrap();
    let mut request = Request::builder().method(method).uri(path);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    request.body(body.into()).unwrap()
}

pub(crate) const CHAT: &str = "POST /v1/chat/completions";
pub(crate) const HELLO: &str =
    r#"{"model": "m", "messages": [{"role": "user", "content": "Hello"}]}"#;

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) text: String,
}

impl Reply {
    async fn of(routes: axum::Router, request: Request<Body>) -> Self {
        let (head, body) = routes.oneshot(request).await.unwrap().into_parts();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Self { status: head.status.as_u16(), headers: head.headers, text }
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    /// The status and the code of an error, as in `404 model_not_found`.
    pub(crate) fn error(&self) -> String {
        format!("{} {}", self.status, self.json()["error"]["code"].as_str().unwrap_or("-"))
    }
}
