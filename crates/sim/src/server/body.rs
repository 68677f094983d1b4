//! A request's JSON body.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::failure::Failure;

/// A top-level field's name, and its JSON text.
pub(super) type Field<'a> = (&'a str, &'a str);

/// A request's top-level fields, both parsed and as they were sent. Prompts are built from the
/// text as sent, because parsing loses the order of keys, which a chat template prints.
pub(super) struct Body<'a> {
    value: Value,
    raw: BTreeMap<String, &'a RawValue>,
}

impl<'a> Body<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Failure> {
        let invalid = |error| Failure::bad_request(format!("JSON decode error: {error}"));
        // The full parse comes first because it is the one that bounds nesting.
        let value = serde_json::from_slice(bytes).map_err(invalid)?;
        Ok(Self { value, raw: serde_json::from_slice(bytes).map_err(invalid)? })
    }

    /// The field `name`, unless it is missing or null.
    pub(super) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Failure> {
        serde::Deserialize::deserialize(self.value(name))
            .map_err(|error| Failure::bad_request(format!("{error} (parameter={name})")))
    }

    /// The field `name`, which is null if it is missing.
    pub(super) fn value(&self, name: &str) -> &Value {
        &self.value[name]
    }

    pub(super) fn has(&self, name: &str) -> bool {
        !self.value(name).is_null()
    }

    pub(super) fn raw(&self, name: &str) -> Option<&'a str> {
        self.raw.get(name).map(|raw| raw.get())
    }

    pub(super) fn fields(&self) -> Vec<Field<'_>> {
        self.raw.iter().map(|(name, raw)| (name.as_str(), raw.get())).collect()
    }
}
