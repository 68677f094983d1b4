//! The ways in for those who have no checkout: `cargo install`, and the crates one at a time.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use super::supervise;
use crate::workspace::Workspace;
use crate::{all_of, process};

/// Crates that must be usable without an async runtime, each with a program that uses it.
const PURE_CRATES: [(&str, &str); 2] = [
    ("warmlane-indexer", "fn main() { let _ = warmlane_indexer::RunIndex::new(); }"),
    ("warmlane-selector", "fn main() { assert!(!warmlane_selector::POLICY_NAMES.is_empty()); }"),
];

/// Checks the last commit, in a temporary folder: cargo would apply the checkout's settings to
/// anything beneath it.
pub(super) fn run(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let scratch = env::temp_dir().join(format!("warmlane-install-{}", std::process::id()));
    fs::create_dir(&scratch)?;
    let url = format!("file://{}", workspace.root().display());
    let cargo = |folder: &Path, arguments: &[&str]| {
        let mut command = workspace.cargo(arguments);
        command.current_dir(folder).env("CARGO_TARGET_DIR", scratch.join("target"));
        command
    };

    let install_and_demo = || {
        let install = ["install", "--locked", "--root", ".", "--git", &url, "warmlane"];
        process::run(&mut cargo(&scratch, &install))?;
        supervise(Command::new(scratch.join("bin/warmlane")).arg("demo").current_dir(&scratch))
    };
    let package = || {
        let clone = scratch.join("clone");
        process::run(Command::new("git").args(["clone", "--quiet", &url]).arg(&clone))?;
        process::run(&mut cargo(&clone, &["package", "--workspace", "--locked"]))
    };
    let use_alone = |name: &str, program: &str| {
        let project = scratch.join(format!("uses-{name}"));
        process::run(cargo(&scratch, &["new", "--vcs", "none"]).arg(&project))?;
        fs::write(project.join("src/main.rs"), program)?;
        process::run(&mut cargo(&project, &["add", "--git", &url, name]))?;
        process::run(&mut cargo(&project, &["run"]))?;
        let lock = fs::read_to_string(project.join("Cargo.lock"))?;
        println!("{name} brings {} packages", lock.matches("[[package]]").count() - 1);
        ensure!(!lock.contains(r#"name = "tokio""#), "it brings tokio");
        Ok(())
    };

    let alone = PURE_CRATES.map(|(name, program)| (name, use_alone(name, program)));
    let whole = [("cargo install", install_and_demo()), ("cargo package", package())];
    fs::remove_dir_all(&scratch)?;
    all_of(alone.into_iter().chain(whole))
}
