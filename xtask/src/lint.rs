//! Formatting, layering, clippy, rustdoc, and each library's build on its own.

use std::fs;

use anyhow::Result;

use crate::workspace::Workspace;
use crate::{all_of, layers, named, process};

type Check = (&'static str, fn(&Workspace) -> Result<()>);

/// Quickest first.
const CHECKS: &[Check] =
    &[("fmt", fmt), ("layers", layers::check), ("clippy", clippy), ("doc", doc)];

/// This one builds dependencies again under each library's own features, so it runs only by name.
const ALONE: Check = ("alone", alone);

/// Packages with lock files of their own, which CI formats but does not build.
const OUTSIDE: [&str; 2] = ["crates/fuzz/Cargo.toml", "crates/peers/Cargo.toml"];

pub(crate) fn run(workspace: &Workspace, only: Option<&str>) -> Result<()> {
    match only {
        Some(name) => named(&[CHECKS, &[ALONE]].concat(), name, |check| check.0)?.1(workspace),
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
    // With the examples, dependencies get the features that clippy has already built them with.
    doc.args(["--lib", "--bins", "--examples"]);
    process::run(doc.env("RUSTDOCFLAGS", "-D warnings"))
}

/// Type-checks each library as a user's only dependency, with its default features and with none.
/// A build of the workspace would let it lean on a feature that only another crate turns on.
fn alone(workspace: &Workspace) -> Result<()> {
    let libraries = workspace.libraries()?;
    all_of(libraries.iter().map(|library| {
        let check = |options: &[&str]| {
            let mut check = workspace.cargo(&["check", "--lib", "-p", &library.package]);
            // With this unstable setting, cargo would give it the whole workspace's features.
            process::run(check.args(options).env_remove("CARGO_RESOLVER_FEATURE_UNIFICATION"))
        };
        (library.package.as_str(), check(&[]).and_then(|()| check(&["--no-default-features"])))
    }))
}
