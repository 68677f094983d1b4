//! Prompts of token ids, and what a router says of itself.

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};
use warmlane_rig::{MODEL, Request, Router};

pub(crate) fn random_tokens(rng: &mut Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| rng.u32(100..1000)).collect()
}

/// A streamed completion that reports its usage.
pub(crate) fn completion(prompt: &[u32], max_tokens: u32) -> Request {
    let body = json!({
        "model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true,
        "stream": true, "stream_options": {"include_usage": true},
    });
    Request::post("/v1/completions", &body)
}

/// The sum over all workers of one count in `/admin/workers`.
pub(crate) async fn total(router: &Router, key: &str) -> Result<u64> {
    router.workers().await?.iter().map(|worker| worker[key].as_u64().context("no count")).sum()
}

/// The messages of the log's rows at WARN and ERROR.
pub(crate) fn warnings(router: &Router) -> Result<Vec<String>> {
    let log = router.process().log()?;
    let rows = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let rows = rows.filter(|row| row["level"] == "WARN" || row["level"] == "ERROR");
    Ok(rows.filter_map(|row| Some(row["message"].as_str()?.to_owned())).collect())
}
