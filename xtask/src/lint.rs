//! Formatting, layering, clippy and rustdoc.

use std::fs;

use anyhow::Result;

use crate::workspace::Workspace;
use crate::{all_of, layers, named, process};

type Check = (&'static str, fn(&Workspace) -> Result<()>);

/// Quickest first.
const CHECKS: &[Check] =
    &[("fmt", fmt), ("layers", layers::check), ("clippy", clippy), ("doc", doc)];

/// Packages with lock files of their own, which CI formats but does not build.
const OUTSIDE: [&str; 2] = ["crates/fuzz/Cargo.toml", "crates/peers/Cargo.toml"];

pub(crate) fn run(workspace: &Workspace, only: Option<&str>) -> Result<()> {
    match only {
        Some(name) => named(CHECKS, name, |check| check.0)?.1(workspace),
        None => all_of(CHECKS.iter().map(|(name, check)| (*name, check(workspace)))),
    }
}

fn fmt(workspace: &Workspace) -> Result<()> {
    let exists = |manifest: &&str| fs::exists(workspace.root().join(manifest)).unwrap_or(true);
    let outside = OUTSIDE.into_iter().filter(exists).map(|manifest| {
        (manifest, workspace.cargo(&["fmt", "--check", "--manifest-path", manifest]))
    });
    let all =
        [("workspace", workspace.cargo(&["fmt", "--check", "--all"]))].into_iter().chain(outside);
    all_of(all.map(|(name, mut command)| (name, process::run(&mut command))))
}

fn clippy(workspace: &Workspace) -> Result<()> {
    let mut clippy = workspace.cargo(&["clippy", "--workspace", "--all-targets", "--keep-going"]);
    process::run(clippy.args(["--", "-D", "warnings"]))
}

fn doc(workspace: &Workspace) -> Result<()> {
    let mut doc = workspace.cargo(&["doc", "--workspace", "--no-deps", "--keep-going"]);
    process::run(doc.env("RUSTDOCFLAGS", "-D warnings"))
}
