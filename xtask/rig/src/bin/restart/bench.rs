//! An engine whose replay buffer holds a small part of its cache, and a witness: a router that has
//! seen all of the engine's events, and so is what a restarted one must equal.
//!
//! Requests go straight to the engine, so that no router predicts anything.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::json;
use tempfile::TempDir;
use warmlane_rig::{Binary, Client, Engine, MODEL, Request, Router, until};

use crate::common::{completion, random_tokens, total};

/// A request makes one or two batches.
pub(crate) const REPLAY_BATCHES: usize = 128;
/// The cache holds about this many prompts.
pub(crate) const CACHED_PROMPTS: usize = 1000;
const PROBES: usize = 30;

pub(crate) struct Bench<'a> {
    pub(crate) binary: &'a Binary,
    pub(crate) engine: Engine,
    pub(crate) witness: Router,
    pub(crate) folder: TempDir,
    pub(crate) rng: Rng,
    prompts: Vec<Vec<u32>>,
}

impl<'a> Bench<'a> {
    pub(crate) async fn start(binary: &'a Binary, witness_flags: &[&str]) -> Result<Self> {
        let (tokens, batches) = ((CACHED_PROMPTS * 768).to_string(), REPLAY_BATCHES.to_string());
        let flags = ["--speedup", "inf", "--kv-tokens", &tokens, "--replay-batches", &batches];
        let engine = binary.engine(&flags).await?;
        let witness = binary.router(&[&worker(&engine)], witness_flags).await?;
        witness.wait_healthy(1).await?;
        let (folder, rng) = (tempfile::tempdir()?, Rng::with_seed(1));
        Ok(Self { binary, engine, witness, folder, rng, prompts: Vec::new() })
    }

    /// A router that keeps its state in the folder, once it is ready.
    pub(crate) async fn router(&self, flags: &[&str]) -> Result<Router> {
        let folder = self.folder.path().to_str().context("the folder's name is not text")?;
        let flags = [&["--state-dir", folder], flags].concat();
        let router = self.binary.router(&[&worker(&self.engine)], &flags).await?;
        router.wait_healthy(1).await?;
        Ok(router)
    }

    /// Sends prompts that each begin like some earlier one.
    pub(crate) async fn send(&mut self, count: usize) -> Result<()> {
        let mut client = Client::new(self.engine.address());
        for _ in 0..count {
            let earlier = self.rng.choice(&self.prompts).map_or(&[][..], |earlier| &earlier[..256]);
            let mut prompt = earlier.to_vec();
            prompt.extend(random_tokens(&mut self.rng, 1024 - prompt.len()));
            ensure!(client.send(&completion(&prompt, 1)).await?.is_complete_stream(), "it failed");
            self.prompts.push(prompt);
        }
        Ok(())
    }

    /// The engine's one snapshot file.
    pub(crate) fn file(&self) -> Result<Option<PathBuf>> {
        let mut paths = fs::read_dir(self.folder.path())?.flatten().map(|entry| entry.path());
        Ok(paths.find(|path| path.extension().is_some_and(|extension| extension == "index")))
    }

    /// Fails unless `router` comes to know what the witness does: as many blocks, and as much of
    /// each of many prompts.
    pub(crate) async fn expect_exact(&mut self, router: &Router) -> Result<()> {
        let exact = async || {
            let alike = self.overlaps(router).await?.iter().all(|(ours, truth)| ours == truth);
            let blocks = total(router, "indexed_blocks").await?;
            Ok(alike && blocks > 0 && blocks == total(&self.witness, "indexed_blocks").await?)
        };
        until("the restarted router's index equals the witness's", exact).await.map(drop)
    }

    /// Fails unless `router` knows far less than the witness, and nothing that is not so.
    pub(crate) async fn expect_cold(&mut self, router: &Router) -> Result<()> {
        let cold = async || {
            let true_ = self.overlaps(router).await?.iter().all(|(ours, truth)| ours <= truth);
            let blocks = total(router, "indexed_blocks").await?;
            Ok(true_ && 2 * blocks <= total(&self.witness, "indexed_blocks").await?)
        };
        until("the router's index is a small part of the witness's", cold).await.map(drop)
    }

    /// The blocks that `router` and the witness credit to the latest prompt, and to random ones of
    /// which some are evicted.
    async fn overlaps(&mut self, router: &Router) -> Result<Vec<(f64, f64)>> {
        let recent = &self.prompts[self.prompts.len().saturating_sub(CACHED_PROMPTS * 5 / 4)..];
        let random = std::iter::repeat_with(|| self.rng.choice(recent)).take(PROBES);
        let mut overlaps = Vec::new();
        for prompt in random.chain([recent.last()]).flatten() {
            let probe = Request::post("/admin/route", &json!({"model": MODEL, "prompt": prompt}));
            let overlap = async |router: &Router| {
                let decision = router.ask(&probe).await?;
                decision["candidates"][0]["overlap_blocks"].as_f64().context("no overlap_blocks")
            };
            overlaps.push((overlap(router).await?, overlap(&self.witness).await?));
        }
        Ok(overlaps)
    }
}

fn worker(engine: &Engine) -> String {
    format!("{},name=gpu", engine.url())
}
