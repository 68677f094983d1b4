//! Finds, downloads and loads one model's tokenizer.

use std::error::Error;
use std::path::Path;

use async_trait::async_trait;
use warmlane_engines::fetch;
use warmlane_prompt::{Download, Hub, Tokenizer, locate};

use super::config::TokenizerConfig;

/// A model, as its workers describe it.
pub(super) struct Model {
    /// The names that it goes by, beginning with that of its pools.
    pub(super) names: Vec<String>,
    /// The hub id or folder that its engines loaded it from.
    pub(super) source: Option<String>,
    /// The branch, tag or commit of that source, if they say so.
    pub(super) revision: Option<String>,
}

/// The configured tokenizer; or else the one that the engine loaded, or that its name leads to.
pub(super) async fn load(model: &Model, config: &TokenizerConfig) -> Result<Tokenizer, String> {
    let name = model.names.first().map_or("", String::as_str);
    let revision = model.revision.as_deref();
    let mut tokenizer = match (config.tokenizers.get(&model.names), model.source.as_deref()) {
        (Some(given), _) => match given.rsplit_once('@') {
            Some((id, revision)) if !Path::new(given).exists() => {
                load_from(id, Some(revision), name).await?
            }
            // The engine's revision says nothing of another model's repository.
            _ if model.source.as_deref() != Some(given) => load_from(given, None, name).await?,
            _ => load_from(given, revision, name).await?,
        },
        (None, Some(source)) => match load_from(source, revision, name).await {
            Err(why) if source != name && name.contains('/') => {
                load_from(name, None, name).await.map_err(|_| why)?
            }
            loaded => loaded?,
        },
        (None, None) => load_from(name, None, name).await?,
    };
    if let Some(template) = config.templates.get(&model.names) {
        tokenizer = tokenizer.with_template(template.to_owned());
    }
    if let Some(bytes) = config.cache_bytes {
        tokenizer = tokenizer.with_cache_bytes(bytes);
    }
    Ok(tokenizer)
}

async fn load_from(place: &str, revision: Option<&str>, model: &str) -> Result<Tokenizer, String> {
    let mut hub = Hub::from_env();
    if let Some(revision) = revision {
        hub = hub.with_revision(revision);
    }
    let source = locate(place, &hub, &OwnClient).await.map_err(|e| e.to_string())?;
    let from = source.to_string();
    let loaded = tokio::task::spawn_blocking(move || source.load()).await;
    let tokenizer =
        loaded.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?;
    tracing::info!(model, from, "tokenizer loaded");
    Ok(tokenizer)
}

struct OwnClient;

#[async_trait]
impl Download for OwnClient {
    async fn get(
        &self,
        url: &str,
        bearer: Option<&str>,
        max_bytes: usize,
    ) -> Result<Option<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        Ok(fetch(url, bearer, max_bytes).await?.map(Vec::from))
    }
}
