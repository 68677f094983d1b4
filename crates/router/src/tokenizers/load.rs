//! Finds, downloads and loads one model's tokenizer.

use std::error::Error;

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
}

/// The configured tokenizer; or else the one that the engine loaded, or that its name leads to.
pub(super) async fn load(model: &Model, config: &TokenizerConfig) -> Result<Tokenizer, String> {
    let name = model.names.first().map_or("", String::as_str);
    let given = config.tokenizers.get(&model.names);
    let first = given.or(model.source.as_deref()).unwrap_or(name);
    let mut tokenizer = match load_from(first, name).await {
        Err(why) if given.is_none() && first != name && name.contains('/') => {
            load_from(name, name).await.map_err(|_| why)?
        }
        loaded => loaded?,
    };
    if let Some(template) = config.templates.get(&model.names) {
        tokenizer = tokenizer.with_template(template.to_owned());
    }
    if let Some(bytes) = config.cache_bytes {
        tokenizer = tokenizer.with_cache_bytes(bytes);
    }
    Ok(tokenizer)
}

async fn load_from(place: &str, model: &str) -> Result<Tokenizer, String> {
    let source = locate(place, &Hub::from_env(), &OwnClient).await.map_err(|e| e.to_string())?;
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
