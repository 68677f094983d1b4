//! Listing, adding, draining and removing workers.

use axum::extract::{Request, State};
use axum::response::Response;
use http::StatusCode;
use serde_json::{Map, Value, json};
use warmlane_fleet::{AddError, Report, Worker, WorkerSpec};

use super::{Name, Shared, name_of};
use crate::error::{ApiError, json_response, quoted};
use crate::{Frontend, Limits, Membership, body};

const MAX_SPEC_BYTES: usize = 16 << 10;

pub(super) async fn list(State(frontend): Shared) -> Response {
    let workers = frontend.fleet.workers();
    let workers: Vec<Value> = workers.iter().map(|worker| describe(&worker.report())).collect();
    json_response(StatusCode::OK, &json!({"workers": workers}))
}

pub(super) async fn add(State(frontend): Shared, request: Request) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let limits = Limits { max_body_bytes: MAX_SPEC_BYTES, ..frontend.limits };
    let (body, _reservation) = body::read(body, &head.headers, &frontend.budget, &limits).await?;
    let spec = spec_from(&body).map_err(|why| ApiError::bad_request("invalid_worker", why))?;
    let name = spec.name();
    membership(&frontend)?.add(spec).map_err(|error| {
        let taken = matches!(error, AddError::NameTaken(_));
        let code = if taken { "worker_exists" } else { "fleet_full" };
        ApiError::new(StatusCode::CONFLICT, code, error.to_string())
    })?;
    // A `dns+` URL adds its workers later, under names of their own.
    let added = frontend.fleet.worker(&name).map(|worker| describe(&worker.report()));
    Ok(json_response(StatusCode::CREATED, &added.unwrap_or(json!({"name": name}))))
}

pub(super) async fn remove(State(frontend): Shared, name: Name) -> Result<Response, ApiError> {
    let name = name_of(name)?;
    if !membership(&frontend)?.remove(&name) {
        frontend.fleet.worker(&name).ok_or_else(|| no_such_worker(&name))?;
        let message = "this worker comes and goes with the DNS name or source that lists it; drain it instead";
        return Err(ApiError::new(StatusCode::CONFLICT, "worker_from_dns", message));
    }
    Ok(json_response(StatusCode::OK, &json!({"removed": name})))
}

pub(super) async fn drain(State(frontend): Shared, name: Name) -> Result<Response, ApiError> {
    change(&frontend, name, Worker::drain)
}

pub(super) async fn undrain(State(frontend): Shared, name: Name) -> Result<Response, ApiError> {
    change(&frontend, name, Worker::undrain)
}

fn change(frontend: &Frontend, name: Name, change: fn(&Worker)) -> Result<Response, ApiError> {
    let name = name_of(name)?;
    let worker = frontend.fleet.worker(&name).ok_or_else(|| no_such_worker(&name))?;
    change(&worker);
    Ok(json_response(StatusCode::OK, &describe(&worker.report())))
}

fn describe(report: &Report) -> Value {
    let facts = report.facts.as_deref();
    let problems = report.problems.iter();
    let problems =
        problems.map(|one| json!({"code": one.code().as_str(), "message": one.message()}));
    json!({
        "name": report.name,
        "url": report.url,
        "role": report.role.as_str(),
        "state": report.state.as_str(),
        "engine": facts.map(|facts| facts.engine.as_str()),
        "models": Vec::from_iter(facts.iter().flat_map(|facts| &facts.models).map(|card| &card.id)),
        "ranks": facts.map(|facts| facts.ranks.len()),
        "block_size": report.block_size.map(|size| size.get()),
        "kv_tokens": facts.and_then(|facts| facts.kv_tokens),
        "index": if report.exact { "events" } else { "approximate" },
        "tokenizer": if report.engine_tokenizes { "engine" } else { "router" },
        "active_requests": report.active_requests,
        "active_blocks": blocks_as_json(report.active_blocks),
        "prefill_tokens": report.prefill_tokens,
        "indexed_blocks": report.indexed_blocks,
        "problems": Vec::from_iter(problems),
    })
}

/// A count of blocks is written as an integer, unless decay has made it fractional.
fn blocks_as_json(blocks: f64) -> Value {
    if blocks.fract() == 0.0 { json!(blocks as u64) } else { json!(blocks) }
}

fn spec_from(body: &[u8]) -> Result<WorkerSpec, String> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let mut fields: Map<String, Value> = serde_json::from_slice(body)
        .map_err(|error| format!("the body is not a JSON object: {error}"))?;
    let url = fields.remove("url");
    let url = url.as_ref().and_then(Value::as_str).ok_or("the body needs a \"url\" string")?;
    let mut spec: WorkerSpec = url.parse().map_err(|error| format!("{error}"))?;
    for (key, value) in fields {
        let value = match value {
            Value::Null => continue,
            Value::String(text) => text,
            other => other.to_string(),
        };
        spec.set(&key, &value).map_err(|error| error.to_string())?;
    }
    Ok(spec)
}

fn membership(frontend: &Frontend) -> Result<&dyn Membership, ApiError> {
    frontend.membership.as_deref().ok_or_else(|| {
        ApiError::new(StatusCode::NOT_IMPLEMENTED, "fixed_fleet", "this router's workers are fixed")
    })
}

fn no_such_worker(name: &str) -> ApiError {
    let message = format!("there is no worker named {}", quoted(name));
    ApiError::new(StatusCode::NOT_FOUND, "unknown_worker", message)
}
