//! Builds and runs a target of `crates/fuzz` with libFuzzer.
//!
//! The crates under test have no `unsafe`, so they need no sanitizer. Coverage alone builds on the
//! project's own toolchain, without cargo-fuzz.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::named;
use crate::process::{self, Supervised};
use crate::workspace::{Workspace, items, text};

/// A target, and how a line of a fixture becomes its seed.
type Target = (&'static str, fn(&Value) -> Option<Vec<u8>>);

const TARGETS: &[Target] = &[("events", event_seed), ("stream", stream_seed)];

/// Of address space, so that a huge allocation fails even if it is never touched.
const MEMORY_CAP_MIB: u64 = 1024;
const INPUT_BYTES: usize = 8192;
const COVERAGE_FLAGS: &str = "--cfg fuzzing -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";
/// What the `events` target splits its input at.
const BETWEEN_PAYLOADS: [u8; 4] = [0xc1; 4];

pub(crate) fn run(workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let (name, seconds) = match *arguments {
        [] => ("", 0),
        [name] => (name, 60),
        [name, "--seconds", seconds] => {
            // To libFuzzer, 0 means for ever.
            let seconds = seconds.parse().ok().filter(|&seconds: &u32| seconds > 0);
            (name, seconds.context("--seconds takes a whole number above 0")?)
        }
        _ => bail!("usage: cargo xtask fuzz TARGET [--seconds N]"),
    };
    let target = named(TARGETS, name, |target| target.0)?;
    let home = workspace.root().join("crates/fuzz/target");
    let (corpus, findings) = (home.join("corpus").join(name), home.join("findings").join(name));
    fs::create_dir_all(&findings)?;
    write_seeds(workspace, target, &corpus)?;
    let binary = build(workspace, name, &home)?;

    let mut fuzzer = Command::new("sh");
    fuzzer.args(["-c", &format!("ulimit -v {} && exec \"$@\"", MEMORY_CAP_MIB << 10), "sh"]);
    fuzzer.arg(&binary).arg(corpus).arg(format!("-artifact_prefix={}/", findings.display()));
    fuzzer.args([format!("-max_total_time={seconds}"), format!("-max_len={INPUT_BYTES}")]);
    fuzzer.args(["-timeout=10", "-print_final_stats=1"]);
    let status = Supervised::start(&mut fuzzer)?.wait()?;
    ensure!(
        status.success(),
        "the fuzzer ended with {status}; to repeat a finding, pass its file in {} to {}",
        findings.display(),
        binary.display()
    );
    Ok(())
}

fn build(workspace: &Workspace, name: &str, home: &Path) -> Result<PathBuf> {
    let version = process::output(&mut workspace.cargo(&["--version", "--verbose"]))?;
    let host = version.lines().find_map(|line| line.strip_prefix("host: "));
    let host = host.context("cargo does not name its host")?;
    // Naming a target keeps the flags away from build scripts, which have no libFuzzer to link.
    let mut cargo = workspace.cargo(&["build", "--release", "--bin", name, "--target", host]);
    cargo.args(["--manifest-path", "crates/fuzz/Cargo.toml", "--target-dir"]).arg(home);
    process::run(cargo.env("RUSTFLAGS", COVERAGE_FLAGS))?;
    Ok(home.join(host).join("release").join(name))
}

fn write_seeds(workspace: &Workspace, (name, seed): &Target, corpus: &Path) -> Result<()> {
    fs::create_dir_all(corpus)?;
    let mut count = 0;
    for fixture in workspace.files("jsonl")? {
        for line in fs::read_to_string(fixture)?.lines() {
            if let Some(bytes) = serde_json::from_str(line).ok().as_ref().and_then(seed) {
                fs::write(corpus.join(format!("seed-{count}")), bytes)?;
                count += 1;
            }
        }
    }
    ensure!(count > 0, "no fixture gives a seed for {name}");
    Ok(())
}

/// The payloads of a recorded message, or of all that followed a request.
fn event_seed(line: &Value) -> Option<Vec<u8>> {
    let payload = |message: &Value| {
        let hex = text(items(&message["frames"]).last()?);
        let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
        (0..hex.len()).step_by(2).map(byte).collect::<Option<Vec<u8>>>()
    };
    let messages =
        [line].into_iter().chain(items(&line["messages"])).chain(items(&line["replies"]));
    let payloads: Vec<_> = messages.filter_map(payload).collect();
    (!payloads.is_empty()).then(|| payloads.join(&BETWEEN_PAYLOADS[..]))
}

/// The body of a recorded streamed reply, after the settings for a chat with every edit.
fn stream_seed(line: &Value) -> Option<Vec<u8>> {
    let body = line["body"].as_str()?;
    (body.starts_with("data:") || body.starts_with("event:"))
        .then(|| [&[0, 0b1111, 5], body.as_bytes()].concat())
}
