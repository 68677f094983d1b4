//! From the model that a request names to the ways of serving it.

use std::sync::Arc;

use http::StatusCode;
use warmlane_engines::Call;
use warmlane_fleet::{Route, RouteError};

use crate::error::{ApiError, quoted};
use crate::frontend::Frontend;

/// Where a model's name leads.
pub(crate) struct Found<'a> {
    /// The route whose turn it is, of the several that a name can have.
    pub(crate) route: Arc<Route>,
    /// The name that the engine must be given, if the client used an alias.
    pub(crate) real_name: Option<&'a str>,
}

impl Frontend {
    /// Finds the route for `call`, and has it sent under the model's real name.
    pub(crate) fn route_call(&self, call: Call) -> Result<(Call, Arc<Route>), ApiError> {
        let name: Option<String> = match call.body().get("model") {
            None => None,
            Some(json) => serde_json::from_str(json)
                .map_err(|_| ApiError::bad_request("invalid_model", "`model` must be a string"))?,
        };
        Ok(match self.find_model(name.as_deref().filter(|name| !name.is_empty()))? {
            Found { route, real_name: Some(model) } => (call.with_model(model), route),
            Found { route, real_name: None } => (call, route),
        })
    }

    pub(crate) fn find_model(&self, name: Option<&str>) -> Result<Found<'_>, ApiError> {
        let mut real_name = name.and_then(|name| self.api.alias(name));
        let mut route = self.served_as(real_name.or(name));
        if real_name.is_none()
            && route.is_err()
            && let Some(fallback) = self.api.fallback_model()
        {
            real_name = Some(fallback);
            route = self.served_as(real_name);
        }
        let route = route.map_err(|error| self.no_route(error, real_name.or(name)))?;
        Ok(Found { route, real_name })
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
