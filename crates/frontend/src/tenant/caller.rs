//! Whose request it is, and what follows from that.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::StatusCode;
use warmlane_engines::{Api, Call, ResponseId};
use warmlane_scheduler::Ask;

use super::{Account, Permit};
use crate::access::Gatekeeper;
use crate::error::ApiError;

/// A client that has been let in, under the settings that were in force then.
#[derive(Clone)]
pub(crate) struct Caller {
    gatekeeper: Arc<Gatekeeper>,
    /// This is `None` for a plain key, and on an open port.
    account: Option<Arc<Account>>,
}

impl Caller {
    pub(crate) fn new(gatekeeper: Arc<Gatekeeper>, account: Option<Arc<Account>>) -> Self {
        Self { gatekeeper, account }
    }

    pub(crate) fn tenant_name(&self) -> Option<&Arc<str>> {
        Some(&self.account.as_ref()?.tenant.name)
    }

    pub(crate) fn may_give_hints(&self) -> bool {
        !self.gatekeeper.ignores_hints()
    }

    /// The names that the caller is kept to, if it is kept to any.
    pub(crate) fn models(&self) -> Option<&BTreeSet<String>> {
        self.account.as_ref()?.tenant.models.as_ref()
    }

    /// Counts a request towards the caller's limit, if it is a tenant.
    pub(crate) fn permit(&self) -> Result<Option<Permit>, ApiError> {
        self.account.as_ref().map(|account| account.permit()).transpose()
    }

    /// Puts a tenant's request in its class, and within its priority.
    pub(crate) fn confine_ask(&self, ask: &mut Ask) {
        if let Some(account) = &self.account {
            ask.class = Some(account.class.clone());
            ask.priority = ask.priority.min(account.tenant.max_priority);
        }
    }

    /// Refuses a `call` that reaches for what is another's, and has a tenant's sent on its terms.
    pub(crate) fn confine_call(&self, call: Call) -> Result<Call, ApiError> {
        let body = call.body();
        if body.has("previous_response_id") {
            let id = body.read::<String>("previous_response_id");
            if !self.may_use(id.as_deref().and_then(ResponseId::parse).as_ref()) {
                return Err(no_such_response());
            }
        }
        // An engine would store this request's response over the one that has the id.
        let chosen_id = body.read::<String>("request_id").and_then(|id| ResponseId::parse(&id));
        if chosen_id.is_some_and(|id| self.is_anothers(&id)) {
            let message = "`request_id` is the id of another tenant's response";
            return Err(ApiError::bad_request("invalid_request_id", message));
        }
        // This holds for a tenant whose salt is replaced too, as a gateway may drop that change.
        if !self.gatekeeper.accounts().is_empty() && call.imitates_tenant_salt() {
            let message = "a salt must be text, and must not begin with `warmlane-tenant:`";
            return Err(ApiError::bad_request("invalid_cache_salt", message));
        }
        let Some(account) = &self.account else { return Ok(call) };
        // Such a response runs on after its reply, where no limit or share can follow it.
        let is_set = |json: &str| !matches!(json, "null" | "false");
        if call.api() == Api::Responses && body.get("background").is_some_and(is_set) {
            let message = "a tenant may not use `background`; wait for the response, or stream it";
            return Err(ApiError::bad_request("background_not_allowed", message));
        }
        Ok(call.with_tenancy(account.tenancy.clone()))
    }

    /// Whether the caller may read, continue, cancel or delete the response `id`, which is `None` if
    /// the router cannot read it. A tenant may use only its own, and nobody else may use those.
    pub(crate) fn may_use(&self, id: Option<&ResponseId>) -> bool {
        match self.tenant_name() {
            Some(name) => id.is_some_and(|id| id.belongs_to(name)),
            None => !id.is_some_and(|id| self.is_anothers(id)),
        }
    }

    /// The owner need not be listed: it may have been removed, or this replica may not know it yet.
    fn is_anothers(&self, id: &ResponseId) -> bool {
        id.has_owner() && !self.tenant_name().is_some_and(|name| id.belongs_to(name))
    }
}

/// Another's response is answered like one that does not exist, so that ids cannot be probed.
pub(crate) fn no_such_response() -> ApiError {
    let message = "no worker has a response with this id";
    ApiError::rejection(StatusCode::NOT_FOUND, "response_not_found", message)
}
