//! Requests, and the blocks that they become.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde::Deserialize;
use warmlane_core::{BlockHash, ContentHash, Namespace};

/// The tokens that one id of a trace stands for.
pub const PASSAGE_TOKENS: usize = 512;
const MAX_OUTPUT_TOKENS: usize = 1 << 20;

/// One line of a Mooncake trace.
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    pub input_length: usize,
    pub output_length: usize,
    pub hash_ids: Vec<u64>,
}

/// A block as an engine would announce it.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Covers the block and all before it.
    pub id: u64,
    pub content: u64,
}

impl Request {
    /// The full blocks of the prompt and then of the output, which `serial` makes unique.
    pub fn blocks(&self, size: usize, serial: u64) -> Vec<Block> {
        let contents = (0..(self.input_length + self.output_length) / size).map(|at| {
            let in_prompt = at < self.input_length / size;
            let source =
                if in_prompt { self.hash_ids[at * size / PASSAGE_TOKENS] } else { !serial };
            mix(mix(source) ^ at as u64)
        });
        let link = |id: &mut u64, content| {
            *id = mix(id.rotate_left(1) ^ content);
            Some(Block { id: *id, content })
        };
        contents.scan(0, link).collect()
    }
}

/// Warmlane's chained hashes of blocks with these contents.
pub fn chain(contents: impl Iterator<Item = u64>) -> impl Iterator<Item = BlockHash> {
    let mut hash = Namespace::BASE.root();
    contents.map(move |content| {
        hash = hash.child(ContentHash::from_bits(content));
        hash
    })
}

fn mix(bits: u64) -> u64 {
    Rng::with_seed(bits).u64(..)
}

pub fn read_trace(path: &Path) -> Result<Vec<Request>> {
    let name = path.display();
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
    let parse = |line: &str| {
        let request: Request = serde_json::from_str(line)?;
        let covered = request.hash_ids.len() * PASSAGE_TOKENS;
        ensure!(request.input_length <= covered, "hash_ids cover only {covered} tokens");
        ensure!(
            request.output_length <= MAX_OUTPUT_TOKENS,
            "output over {MAX_OUTPUT_TOKENS} tokens"
        );
        Ok(request)
    };
    let requests = (text.lines().zip(1..))
        .filter(|(line, _)| !line.trim().is_empty())
        .map(|(line, number)| parse(line).with_context(|| format!("{name}, line {number}")))
        .collect::<Result<Vec<_>>>()?;
    ensure!(!requests.is_empty(), "{name} has no requests");
    Ok(requests)
}

/// Chats under one system prompt. Half of the requests continue a recent one.
pub fn conversations() -> Vec<Request> {
    let (mut rng, mut fresh) = (Rng::with_seed(1), 1..);
    let mut requests: Vec<Request> = Vec::new();
    for serial in 0..12_000_usize {
        let (mut hash_ids, new) = if serial > 0 && rng.bool() {
            let earlier = &requests[rng.usize(serial.saturating_sub(600)..serial)];
            (earlier.hash_ids[..earlier.input_length / PASSAGE_TOKENS].to_vec(), rng.usize(1..8))
        } else {
            (vec![0], 1 + (rng.f64().powi(3) * 80.0) as usize)
        };
        hash_ids.extend(fresh.by_ref().take(new));
        let input_length = hash_ids.len() * PASSAGE_TOKENS - rng.usize(..PASSAGE_TOKENS);
        requests.push(Request { input_length, output_length: rng.usize(1..700), hash_ids });
    }
    requests
}
