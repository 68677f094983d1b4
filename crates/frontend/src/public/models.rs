//! The names that clients may ask for: the workers' models and adapters, and the operator's aliases.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::response::Response;
use http::{HeaderMap, StatusCode, Uri};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use warmlane_fleet::Route;

use super::Shared;
use crate::error::{ApiError, json_response};

pub(super) async fn list(
    State(frontend): Shared,
    mut headers: HeaderMap,
) -> Result<Response, ApiError> {
    frontend.access().admit_client(&mut headers)?;
    let mut cards = BTreeMap::new();
    for route in frontend.fleet.routes() {
        cards.entry(route.card().id.clone()).or_insert_with_key(|name| card(name, &route));
    }
    for name in frontend.api.alias_names() {
        if let Ok(found) = frontend.find_model(Some(name)) {
            cards.insert(name.to_owned(), card(name, &found.route));
        }
    }
    let cards: Vec<Value> = cards.into_values().collect();
    Ok(json_response(StatusCode::OK, &json!({"object": "list", "data": cards})))
}

pub(super) async fn one(
    State(frontend): Shared,
    uri: Uri,
    mut headers: HeaderMap,
) -> Result<Response, ApiError> {
    frontend.access().admit_client(&mut headers)?;
    let name = uri.path().strip_prefix("/v1/models/").unwrap_or_default();
    let name = percent_decode_str(name).decode_utf8_lossy();
    Ok(json_response(StatusCode::OK, &card(&name, &frontend.find_model(Some(&name))?.route)))
}

fn card(name: &str, route: &Route) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "warmlane",
        "parent": route.adapter().map(|_| route.model()),
        "max_model_len": route.card().max_model_len,
    })
}
