//! From the model that a request names to the ways of serving it.

use std::sync::Arc;

use http::StatusCode;
use warmlane_engines::Call;
use warmlane_fleet::{Route, RouteError};

use crate::error::{ApiError, quoted};
use crate::frontend::Frontend;
use crate::tenant::Caller;

/// Where a model's name leads.
pub(crate) struct Found {
    /// The route whose turn it is, of the several that a name can have.
    pub(crate) route: Arc<Route>,
    /// The name that the engine must be given, if the client used an alias.
    pub(crate) real_name: Option<Arc<str>>,
}

impl Frontend {
    /// Finds the route for `call`, which names `model`, and has it sent under the model's real name.
    pub(crate) fn route_call(
        &self,
        call: Call,
        model: Option<&str>,
        caller: &Caller,
    ) -> Result<(Call, Arc<Route>), ApiError> {
        let Found { route, real_name } = self.find_model(model, caller)?;
        // SGLang also takes an adapter from here, and one for each prompt of a batch.
        if caller.models().is_some() && call.body().has("lora_path") {
            let adapter: Option<String> = call.body().read("lora_path");
            self.permit_model(adapter.as_deref().unwrap_or("lora_path"), caller)?;
        }
        // llama.cpp takes adapters by their numbers, which no list of names can allow.
        if caller.models().is_some() && call.body().has("lora") {
            return Err(not_allowed(Some("lora")));
        }
        Ok(match real_name {
            Some(model) => (call.with_model(&model), route),
            None => (call, route),
        })
    }

    pub(crate) fn find_model(
        &self,
        name: Option<&str>,
        caller: &Caller,
    ) -> Result<Found, ApiError> {
        let (real_name, route) = self.look_up(name);
        match route {
            Ok(route) if self.may_use(&route.card().id, caller) => Ok(Found { route, real_name }),
            Ok(_) => Err(not_allowed(name)),
            Err(error) => {
                // The answer does not show whether a model that the caller may not use exists.
                let model = real_name.as_deref().or(name);
                match model.map(|model| self.known_as(model).unwrap_or(model)) {
                    Some(model) if !self.may_use(model, caller) => Err(not_allowed(name)),
                    _ => Err(self.no_route(error, model)),
                }
            }
        }
    }

    /// Whether `caller` may use the model or adapter that workers list as `model`. It may if it is
    /// allowed that name, or an alias of it.
    pub(crate) fn may_use(&self, model: &str, caller: &Caller) -> bool {
        let Some(allowed) = caller.models() else { return true };
        let aliases = self.aliases();
        let is_alias = |name: &String| aliases.model(name).is_some_and(|real| **real == *model);
        allowed.contains(model) || allowed.iter().any(is_alias)
    }

    fn permit_model(&self, model: &str, caller: &Caller) -> Result<(), ApiError> {
        if self.may_use(model, caller) { Ok(()) } else { Err(not_allowed(Some(model))) }
    }

    /// The real name of the known model that `name` stands for, if `caller` may use it and no worker
    /// can serve it now.
    pub(crate) fn model_without_worker(
        &self,
        name: Option<&str>,
        caller: &Caller,
    ) -> Option<String> {
        let (real_name, route) = self.look_up(name);
        let known = &self.api.known_models;
        let model = match (route, real_name.as_deref().or(name)) {
            (Ok(route), _) => (!route.pools().can_serve()).then(|| route.card().id.clone()),
            (Err(_), Some(name)) => self.known_as(name).map(str::to_owned),
            (Err(RouteError::NoModels), None) if known.len() == 1 => known.first().cloned(),
            (Err(_), None) => None,
        };
        model.filter(|model| self.may_use(model, caller))
    }

    /// Whether no worker can serve the model whose real name is `model`.
    pub(super) fn lacks_worker(&self, model: &str) -> bool {
        !self.fleet.routes_of(model).iter().any(|route| route.pools().can_serve())
    }

    /// The name that `name` is an alias of, if any, and the route that it leads to.
    fn look_up(&self, name: Option<&str>) -> (Option<Arc<str>>, Result<Arc<Route>, RouteError>) {
        let aliases = self.aliases();
        let real_name = name.and_then(|name| aliases.model(name)).cloned();
        let route = self.served_as(real_name.as_deref().or(name));
        // Another model must not answer for one that is only waiting for its workers.
        if real_name.is_none()
            && route.is_err()
            && let Some(fallback) = aliases.fallback()
            && name.and_then(|name| self.known_as(name)).is_none()
        {
            return (Some(fallback.clone()), self.served_as(Some(fallback)));
        }
        (real_name, route)
    }

    /// `name`, or the adapter that it names, if that exists though no worker lists it.
    fn known_as<'a>(&self, name: &'a str) -> Option<&'a str> {
        let is_known =
            |name: &str| self.api.known_models.contains(name) || self.fleet.has_just_lost(name);
        if is_known(name) {
            return Some(name);
        }
        let (base, adapter) = name.split_once(':')?;
        (is_known(base) && is_known(adapter)).then_some(adapter)
    }

    fn served_as(&self, name: Option<&str>) -> Result<Arc<Route>, RouteError> {
        // SGLang's clients name an adapter as `base:adapter`.
        let as_adapter = || {
            let (base, adapter) = name?.split_once(':')?;
            let route = self.fleet.route(Some(adapter)).ok()?;
            let is_its_base =
                self.fleet.routes_of(base).iter().any(|of| of.model() == route.model());
            (route.adapter().is_some() && is_its_base).then_some(route)
        };
        self.fleet.route(name).or_else(|error| as_adapter().ok_or(error))
    }

    fn no_route(&self, error: RouteError, name: Option<&str>) -> ApiError {
        let unavailable =
            |why| ApiError::rejection(StatusCode::SERVICE_UNAVAILABLE, "no_worker", why);
        if let Some(known) = name.and_then(|name| self.known_as(name)) {
            return unavailable(format!("the model {} has no worker at present", quoted(known)));
        }
        match error {
            // Clients do not retry a 404, and the model may be that of a worker which has just come.
            RouteError::Unknown if self.fleet.workers().iter().any(|one| one.is_undiscovered()) => {
                unavailable(
                    "no worker serves this model yet, and some are still starting".to_owned(),
                )
            }
            RouteError::Unknown => {
                let name = quoted(name.unwrap_or_default());
                let message = format!("the model {name} does not exist; see /v1/models");
                ApiError::rejection(StatusCode::NOT_FOUND, "model_not_found", message)
            }
            RouteError::Unnamed => ApiError::bad_request("invalid_model", error.to_string()),
            _ => unavailable(error.to_string()),
        }
    }
}

fn not_allowed(name: Option<&str>) -> ApiError {
    let model = name.map_or("this model".to_owned(), |name| format!("the model {}", quoted(name)));
    let message = format!("this key may not use {model}; see /v1/models");
    ApiError::rejection(StatusCode::FORBIDDEN, "model_not_allowed", message)
}

/// The model that `call` names, if any.
pub(crate) fn model_of(call: &Call) -> Result<Option<String>, ApiError> {
    let Some(json) = call.body().get("model") else { return Ok(None) };
    let name: Option<String> = serde_json::from_str(json)
        .map_err(|_| ApiError::bad_request("invalid_model", "`model` must be a string"))?;
    Ok(name.filter(|name| !name.is_empty()))
}
