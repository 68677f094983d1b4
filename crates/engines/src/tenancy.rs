//! What keeps one tenant's requests apart from the others' inside an engine.
//!
//! Nothing here is secret. A tenant's cache and responses carry its name, and the router lets no other
//! client use that name.

use std::sync::Arc;

use http::HeaderName;
use serde_json::Value;
use warmlane_core::EngineKind;
use xxhash_rust::xxh3::xxh3_128;

use crate::call::Call;
use crate::json::{Edits, Object};

const SALT: &str = "cache_salt";
const PRIORITY: &str = "priority";
/// Every tenant's own salt begins with this.
const SALT_PREFIX: &str = "warmlane-tenant:";
/// vLLM takes this in place of the body's `priority`.
const VLLM_PRIORITY: HeaderName = HeaderName::from_static("x-vllm-priority");

/// The terms on which a tenant's requests reach the engines.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tenancy {
    /// The tenant's name. It must hold no colon, and be short enough for a salt of 128 characters.
    pub name: Arc<str>,
    /// How far an engine may be asked to put a request ahead of those that ask for nothing.
    pub max_priority: u32,
    /// Whether the tenant's prompts are cached under a salt of its own.
    pub own_cache: bool,
}

impl Tenancy {
    /// The tenant called `name`, with no priority, in the common cache.
    pub fn new(name: Arc<str>) -> Self {
        Self { name, max_priority: 0, own_cache: false }
    }

    /// Adds the changes that each of the tenant's requests to `engine` gets.
    pub(crate) fn edit(&self, call: &Call, engine: EngineKind, mut edits: Edits) -> Edits {
        if self.own_cache
            && let Some(salt) = call.cache_salt()
        {
            edits = edits.set(SALT, Value::from(salt).to_string());
        }
        edits = self.cap_priority(&call.body, engine, edits);
        // A Dynamo frontend can be a worker, and gives its engines this hint. What the router cannot
        // read, it cannot cap, and so removes.
        let Some(extension) = call.body.object("nvext") else { return edits.remove("nvext") };
        let within = match extension.object("agent_hints") {
            Some(hints) => {
                let capped = self.cap_priority(&hints, EngineKind::Generic, Edits::default());
                if !hints.is_changed_by(&capped) {
                    return edits;
                }
                Edits::default().set("agent_hints", hints.edited(&capped))
            }
            None if extension.get("agent_hints").is_none() => return edits,
            None => Edits::default().remove("agent_hints"),
        };
        edits.set("nvext", extension.edited(&within))
    }

    /// Whether a tenant's form may keep the part called `name`. Parts are not edited.
    pub(crate) fn allows_part(name: &str) -> bool {
        !name.starts_with(PRIORITY) && !name.starts_with(SALT)
    }

    fn cap_priority(
        &self,
        object: &Object<impl AsRef<str>>,
        engine: EngineKind,
        edits: Edits,
    ) -> Edits {
        let Some(json) = object.get(PRIORITY) else { return edits };
        let asked = json.parse().ok();
        match asked.and_then(|asked| self.allowed_priority(asked, engine)) {
            None => edits.remove(PRIORITY),
            allowed if allowed == asked => edits,
            Some(allowed) => edits.set(PRIORITY, allowed.to_string()),
        }
    }

    /// What `engine` may be told in place of `asked`, if anything.
    fn allowed_priority(&self, asked: i64, engine: EngineKind) -> Option<i64> {
        let most = i64::from(self.max_priority);
        if engine == EngineKind::Vllm {
            // vLLM serves the lowest value first.
            return Some(asked.max(-most));
        }
        // SGLang's direction depends on a flag, and it ranks any value above none.
        (most > 0).then(|| asked.clamp(-most, most))
    }
}

impl Call {
    /// Sends the request as a tenant's: with its salt, within its priority, and with its mark on any
    /// response that is stored.
    #[must_use]
    pub fn with_tenancy(mut self, tenancy: Arc<Tenancy>) -> Self {
        if let Some(asked) = self.headers.remove(VLLM_PRIORITY)
            && let Some(asked) = asked.to_str().ok().and_then(|text| text.parse().ok())
            && let Some(allowed) = tenancy.allowed_priority(asked, EngineKind::Vllm)
        {
            self.headers.insert(VLLM_PRIORITY, allowed.into());
        }
        self.tenancy = Some(tenancy);
        self
    }

    /// The salt that the engine will cache the prompt under. A client's own salt divides its tenant's
    /// cache further.
    pub fn cache_salt(&self) -> Option<String> {
        let given: Option<String> = self.body.read(SALT);
        let Some(Tenancy { name, own_cache: true, .. }) = self.tenancy.as_deref() else {
            return given;
        };
        // A salt may also be a list, one for each prompt of a batch.
        let given = given.as_deref().or(self.body.get(SALT).filter(|json| *json != "null"));
        Some(match given {
            None | Some("") => format!("{SALT_PREFIX}{name}:"),
            Some(given) => format!("{SALT_PREFIX}{name}:{:032x}", xxh3_128(given.as_bytes())),
        })
    }

    /// Whether the client's own salt could lead an engine into some tenant's cache. One that the
    /// router cannot read could, as an engine's parser may be more lenient.
    pub fn imitates_tenant_salt(&self) -> bool {
        let strings = |key| -> Option<Vec<String>> {
            if self.body.get(key).is_none() {
                return Some(Vec::new());
            }
            let one = self.body.read::<Option<String>>(key).map(|one| vec![one]);
            Some(one.or_else(|| self.body.read(key))?.into_iter().flatten().collect())
        };
        // Some releases of SGLang join the two into one key.
        let Some((salts, extra_keys)) = strings(SALT).zip(strings("extra_key")) else {
            return true;
        };
        let begins_prefix = |salt: &String| !salt.is_empty() && SALT_PREFIX.starts_with(salt);
        salts.iter().chain(&extra_keys).any(|key| key.starts_with(SALT_PREFIX))
            || !extra_keys.is_empty() && salts.iter().any(begins_prefix)
    }
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;

    use super::*;
    use crate::Api;
    use crate::rewrite::Rewrite;

    fn call(body: &'static str) -> Call {
        Call::new(Api::Chat, HeaderMap::new(), body.into()).unwrap()
    }

    #[test]
    fn no_engine_is_asked_for_more_than_the_highest_priority() {
        use EngineKind::{Sglang, Vllm};
        for (engine, max_priority, body, sent) in [
            (Vllm, 0, r#"{"priority":-5}"#, r#"{"priority":0}"#),
            (Vllm, 0, r#"{"priority":5}"#, r#"{"priority":5}"#),
            (Vllm, 2, r#"{"priority":-5}"#, r#"{"priority":-2}"#),
            (Vllm, 2, r#"{"priority":"-5"}"#, "{}"),
            (Vllm, 2, r#"{"priority":-5.0}"#, "{}"),
            (
                Vllm,
                0,
                r#"{"priority":0,"pr\u0069ority":-5}"#,
                r#"{"priority":0,"pr\u0069ority":0}"#,
            ),
            (Vllm, 0, r#"{"nvext":{"agent_hints":[9]}}"#, r#"{"nvext":{}}"#),
            (Vllm, 0, r#"{"nvext":[9]}"#, "{}"),
            (Sglang, 0, r#"{"priority":0}"#, "{}"),
            (Sglang, 2, r#"{"priority":5}"#, r#"{"priority":2}"#),
            (Sglang, 2, r#"{"priority":-5}"#, r#"{"priority":-2}"#),
            (
                Vllm,
                0,
                r#"{"nvext":{"agent_hints":{"priority":9,"osl":4}}}"#,
                r#"{"nvext":{"agent_hints":{"osl":4}}}"#,
            ),
        ] {
            let tenancy = Tenancy { max_priority, ..Tenancy::new("a".into()) };
            let call = call(body).with_tenancy(Arc::new(tenancy));
            assert_eq!(Rewrite::of(&call, engine).finish().joined(), sent, "{engine}: {body}");
        }
    }

    #[test]
    fn a_tenants_salt_is_recognized_however_it_is_written() {
        for (body, imitates) in [
            (r#"{"cache_salt":"mine"}"#, false),
            (r#"{"cache_salt":"warm"}"#, false),
            (r#"{"cache_salt":null}"#, false),
            (r#"{"cache_salt":["warmlane-tenant:a:","\ud800"]}"#, true),
            (r#"{"cache_salt":"warmlane-tenant:a:"}"#, true),
            (r#"{"cache_salt":"\u0077armlane-tenant:a:"}"#, true),
            (r#"{"cache_salt":[null,"warmlane-tenant:a:"]}"#, true),
            (r#"{"extra_key":"warmlane-tenant:a:"}"#, true),
            (r#"{"cache_salt":"warm","extra_key":"lane-tenant:a:"}"#, true),
        ] {
            assert_eq!(call(body).imitates_tenant_salt(), imitates, "{body}");
        }
    }
}
