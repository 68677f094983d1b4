//! What a client can do with a stored response: continue, retrieve and cancel it.

use std::sync::Arc;

use http::StatusCode;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use warmlane_core::EngineKind;
use warmlane_prompt::RequestKind;

use super::body::Body;
use super::failure::Failure;
use super::process::Process;
use super::prompt;
use super::sequence::Prompt;
use super::store::StoredResponse;

/// Whether the response to `body` is to be stored. A server without a store ignores `store`.
pub(super) fn is_wanted(process: &Process, body: &Body<'_>) -> Result<bool, Failure> {
    Ok(body.get("store")?.unwrap_or(true) && process.config.response_store)
}

/// The input of a response, after all that its `previous_response_id` stands for.
pub(super) struct Conversation {
    /// The JSON text of each item.
    pub(super) items: Vec<String>,
}

impl Conversation {
    pub(super) fn read(process: &Process, body: &Body<'_>) -> Result<Self, Failure> {
        let mut items = match body.get::<String>("previous_response_id")? {
            Some(id) => history(process, find(process, &id)?.as_ref()),
            None => Vec::new(),
        };
        let raw = body.raw("input").ok_or(Failure::missing_field("input"))?;
        if let Some(text) = body.value("input").as_str() {
            items.push(json!({ "role": "user", "content": text }).to_string());
        } else {
            let list: Vec<&RawValue> = serde_json::from_str(raw)
                .map_err(|_| Failure::bad_request("Expected text or a list. (parameter=input)"))?;
            items.extend(list.iter().map(|item| item.get().to_owned()));
        }
        Ok(Self { items })
    }

    pub(super) fn prompt(&self, process: &Process, body: &Body<'_>) -> Result<Prompt, Failure> {
        let input = format!("[{}]", self.items.join(","));
        let mut fields = body.fields();
        fields.retain(|(name, _)| !matches!(*name, "input" | "previous_response_id"));
        fields.push(("input", &input));
        prompt::render(process, RequestKind::Responses, &fields)
    }
}

/// The items that a follow-up inherits. `instructions` is not among them on either engine, and
/// vLLM leaves out all other system messages too.
fn history(process: &Process, previous: &StoredResponse) -> Vec<String> {
    let mut items = previous.input.clone();
    if process.config.engine == EngineKind::Vllm {
        let role = |item: &str| serde_json::from_str(item).map(|item: Value| item["role"].clone());
        items.retain(|item| !role(item).is_ok_and(|role| role == "system"));
    }
    if let Some(text) = previous.object.lock()["output"][0]["content"][0]["text"].as_str() {
        items.push(json!({ "role": "assistant", "content": text }).to_string());
    }
    items
}

pub(super) fn retrieve(process: &Process, id: &str) -> Result<Value, Failure> {
    Ok(find(process, id)?.object.lock().clone())
}

pub(super) fn cancel(process: &Process, id: &str) -> Result<Value, Failure> {
    let response = find(process, id)?;
    if response.update_if_running(|object| object["status"] = json!("cancelled")) {
        response.cancelled.notify_one();
    } else if process.config.engine == EngineKind::Vllm {
        let why = "Cannot cancel a synchronous response.";
        return Err(Failure::invalid_parameter(StatusCode::BAD_REQUEST, "response_id", why));
    }
    Ok(response.object.lock().clone())
}

fn find(process: &Process, id: &str) -> Result<Arc<StoredResponse>, Failure> {
    // Without a store, vLLM still looks for the id. The other engines refuse to.
    if !process.config.response_store && process.config.engine != EngineKind::Vllm {
        let why = "This server does not store responses.";
        return Err(Failure::invalid_parameter(StatusCode::BAD_REQUEST, "response_id", why));
    }
    if process.config.engine == EngineKind::Sglang && !id.starts_with("resp_") {
        let why = format!("The id '{id}' does not begin with 'resp_'.");
        return Err(Failure::invalid_parameter(StatusCode::BAD_REQUEST, "response_id", why));
    }
    process.responses.get(id).ok_or_else(|| {
        let why = format!("Response with id '{id}' not found.");
        Failure::invalid_parameter(StatusCode::NOT_FOUND, "response_id", why)
    })
}
