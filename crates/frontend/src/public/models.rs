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
use crate::frontend::Frontend;
use crate::tenant::Caller;

pub(super) async fn list(
    State(frontend): Shared,
    mut headers: HeaderMap,
) -> Result<Response, ApiError> {
    let caller = frontend.access().admit_client(&mut headers)?;
    let mut cards = BTreeMap::new();
    for route in frontend.fleet.routes() {
        let name = &route.card().id;
        if frontend.may_use(name, &caller) {
            cards.entry(name.clone()).or_insert_with(|| card(name, Some(&route)));
        }
    }
    let known = frontend.api.known_models.iter().map(String::as_str);
    for name in frontend.aliases().names().chain(known) {
        if let Ok(card) = card_of(&frontend, name, &caller) {
            cards.insert(name.to_owned(), card);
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
    let caller = frontend.access().admit_client(&mut headers)?;
    let name = uri.path().strip_prefix("/v1/models/").unwrap_or_default();
    let name = percent_decode_str(name).decode_utf8_lossy();
    Ok(json_response(StatusCode::OK, &card_of(&frontend, &name, &caller)?))
}

/// A model that the operator has named is shown without workers too, or no client would ask for it.
fn card_of(frontend: &Frontend, name: &str, caller: &Caller) -> Result<Value, ApiError> {
    let is_named = |model: String| frontend.api.known_models.contains(&model);
    match frontend.find_model(Some(name), caller) {
        Ok(found) => Ok(card(name, Some(&found.route))),
        Err(_) if frontend.model_without_worker(Some(name), caller).is_some_and(is_named) => {
            Ok(card(name, None))
        }
        Err(error) => Err(error),
    }
}

fn card(name: &str, route: Option<&Route>) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "warmlane",
        "parent": route.filter(|route| route.adapter().is_some()).map(Route::model),
        "max_model_len": route.and_then(|route| route.card().max_model_len),
    })
}
