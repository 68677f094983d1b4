//! HTTP connections, and which route answers what.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use warmlane_core::EngineKind::{LlamaCpp, Sglang, Vllm};

use super::call::{self, Api};
use super::failure::Failure;
use super::process::Process;
use super::{Received, discovery, generate};

const MAX_BODY_BYTES: usize = 128 << 20;

/// An error in the body breaks the connection.
pub(super) type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

pub(super) async fn serve(process: Arc<Process>, stream: TcpStream) {
    let service = service_fn(|request| answer(&process, request));
    // A client that goes away drops the reply's future or body, and with it the sequences.
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(process.config.idle_timeout)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

async fn answer(process: &Arc<Process>, request: Request<Incoming>) -> io::Result<Response> {
    let engine = process.config.engine;
    let (head, body) = request.into_parts();
    let Ok(body) = Limited::new(body, MAX_BODY_BYTES).collect().await else {
        let why = format!("The body is cut short or over {MAX_BODY_BYTES} bytes.");
        return Ok(refuse(process, &Failure::new(StatusCode::PAYLOAD_TOO_LARGE, why)));
    };
    let path = head.uri.path_and_query().map_or("/", |path| path.as_str()).to_owned();
    let request = Received { path, headers: head.headers, body: body.to_bytes() };
    process.rig.record(&request);

    let (method, path) = (head.method.as_str(), head.uri.path());
    if let ("POST", Some(api)) = (method, Api::at(path)) {
        return generate::answer(process, api, &request).await;
    }
    let reset = || process.ranks.iter().filter(|rank| !rank.reset()).count() == 0;
    let found = match (method, path, engine) {
        ("GET", "/health", _) if process.rig.faults.borrow().unhealthy => {
            Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, "The engine is unhealthy."))
        }
        ("GET", "/health", LlamaCpp) => Ok(json!({ "status": "ok" })),
        ("GET", "/health", _) => return Ok(text(String::new())),
        ("GET", "/metrics", Vllm | Sglang | LlamaCpp) => {
            return Ok(text(discovery::metrics(process)));
        }
        ("GET", "/v1/models", _) => Ok(discovery::models(process)),
        ("GET", "/version", Vllm) => Ok(json!({ "version": discovery::version(process) })),
        ("GET", "/kv_event_sources", Vllm) => Ok(discovery::event_sources(process)),
        ("GET", "/server_info" | "/get_server_info", Sglang) => Ok(discovery::server_info(process)),
        ("GET", "/model_info" | "/get_model_info", Sglang) => Ok(discovery::model_info(process)),
        ("GET", "/props", LlamaCpp) => Ok(discovery::props(process)),
        ("POST", "/tokenize", Vllm | Sglang | LlamaCpp) | ("POST", "/v1/tokenize", Sglang) => {
            call::tokenize(process, &request.body)
        }
        ("POST", "/apply-template", LlamaCpp) => call::render(process, &request.body),
        ("POST", "/reset_prefix_cache", Vllm) => Ok(json!({ "success": reset() })),
        ("GET" | "POST", "/flush_cache", Sglang) => match reset() {
            true => return Ok(text("Cache flushed.\n".to_owned())),
            false => Err(Failure::bad_request("The cache is in use and was not flushed.")),
        },
        _ => Err(Failure::new(StatusCode::NOT_FOUND, "Not Found")),
    };
    Ok(found.map_or_else(|failure| refuse(process, &failure), |value| json(&value)))
}

pub(super) fn with_type(
    content_type: &'static str,
    body: UnsyncBoxBody<Bytes, io::Error>,
) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(super) fn whole(content_type: &'static str, body: String) -> Response {
    with_type(content_type, Full::from(body).map_err(|never| match never {}).boxed_unsync())
}

fn text(body: String) -> Response {
    whole("text/plain; charset=utf-8", body)
}

pub(super) fn json(value: &Value) -> Response {
    whole("application/json", value.to_string())
}

pub(super) fn refuse(process: &Process, failure: &Failure) -> Response {
    let mut response = json(&failure.body(process.config.engine));
    *response.status_mut() = failure.status;
    response
}
