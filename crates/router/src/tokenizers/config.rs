//! The operator's choice of tokenizers and templates.

use std::collections::BTreeMap;

/// Tokenizers and chat templates to use in place of those that the workers name.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TokenizerConfig {
    pub(super) tokenizers: PerModel,
    pub(super) templates: PerModel,
    pub(super) cache_bytes: Option<usize>,
}

impl TokenizerConfig {
    /// Loads the tokenizer of `model` from a folder, a hub id or `ID@REVISION`. With `None`, that holds for every
    /// model that has no setting of its own.
    pub fn with_tokenizer(mut self, model: Option<&str>, folder_or_hub_id: &str) -> Self {
        self.tokenizers.set(model, folder_or_hub_id);
        self
    }

    /// Renders the chats of `model` with the Jinja text `template`, as its engines were told to. With
    /// `None`, that holds for every model that has no setting of its own.
    pub fn with_chat_template(mut self, model: Option<&str>, template: &str) -> Self {
        self.templates.set(model, template);
        self
    }

    /// Bounds each tokenizer's cache of the conversations that it has seen.
    pub fn with_cache_bytes(mut self, bytes: usize) -> Self {
        self.cache_bytes = Some(bytes);
        self
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct PerModel {
    named: BTreeMap<String, String>,
    others: Option<String>,
}

impl PerModel {
    fn set(&mut self, model: Option<&str>, value: &str) {
        match model {
            Some(model) => drop(self.named.insert(model.to_owned(), value.to_owned())),
            None => self.others = Some(value.to_owned()),
        }
    }

    /// The value for the model that goes by `names`.
    pub(super) fn get(&self, names: &[String]) -> Option<&str> {
        let named = names.iter().find_map(|name| self.named.get(name));
        named.or(self.others.as_ref()).map(String::as_str)
    }
}
