//! The first requests of a trace in Mooncake's format, as token-id completions.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};
use warmlane_rig::{MODEL, Request};

/// The tokens that one of `hash_ids` stands for.
const SPAN: usize = 512;

pub(crate) struct Arrival {
    /// On the trace's own clock, from its first request.
    pub(crate) at: Duration,
    pub(crate) request: Request,
}

pub(crate) fn read(path: &str, most: usize) -> Result<Vec<Value>> {
    let file = File::open(path).with_context(|| format!("CANNOT RUN: cannot read {path}"))?;
    let lines = BufReader::new(file).lines().take(most);
    lines.map(|line| Ok(serde_json::from_str(&line?)?)).collect()
}

/// Conversations whose turns each add to the prompt, at about the pace of Mooncake's.
pub(crate) fn made_up(count: usize) -> Vec<Value> {
    let (mut random, mut timestamp) = (Rng::with_seed(1), 0);
    let mut conversations: Vec<Vec<u32>> = vec![Vec::new(); 60];
    let mut turn = || {
        let ids = &mut conversations[random.usize(..60)];
        if random.bool() {
            ids.clear();
        }
        let most = if ids.is_empty() { 1 << random.u32(2..8) } else { 4 };
        ids.extend((0..random.u32(1..most)).map(|_| random.u32(..)));
        timestamp += 3000 * u64::from(random.u8(..9) == 0);
        json!({
            "timestamp": timestamp, "input_length": ids.len() * SPAN,
            "output_length": random.u32(1..700), "hash_ids": ids,
        })
    };
    (0..count).map(|_| turn()).collect()
}

pub(crate) fn arrivals(rows: &[Value]) -> Result<Vec<Arrival>> {
    let number = |row: &Value, key| row[key].as_u64().with_context(|| format!("no whole {key}"));
    let start = rows.iter().filter_map(|row| row["timestamp"].as_u64()).min().unwrap_or(0);
    let arrival = |row: &Value| {
        let ids = row["hash_ids"].as_array().context("no hash_ids")?;
        let ids: Vec<u64> =
            ids.iter().map(Value::as_u64).collect::<Option<_>>().context("no id")?;
        // What the ids leave out is shared with no other prompt.
        let spans = ids.into_iter().map(Rng::with_seed).chain(std::iter::repeat_with(Rng::new));
        let tokens = spans.flat_map(|mut span| (0..SPAN).map(move |_| span.u8(..)));
        let prompt = Vec::from_iter(tokens.take(number(row, "input_length")?.try_into()?));
        let body = json!({
            "model": MODEL, "prompt": prompt, "max_tokens": number(row, "output_length")?.max(1),
            "stream": true, "stream_options": {"include_usage": true},
        });
        let at = Duration::from_millis(number(row, "timestamp")? - start);
        anyhow::Ok(Arrival { at, request: Request::post("/v1/completions", &body) })
    };
    let numbered = rows.iter().zip(1..);
    numbered.map(|(row, line)| arrival(row).with_context(|| format!("line {line}"))).collect()
}
