//! The ways in for those who have no checkout: `cargo install`, and the crates one at a time.

mod embedded;

use std::path::{Path, PathBuf};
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

/// Checks the last commit.
pub(super) fn run(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let outside = Outside::new(workspace)?;
    let mut steps = Vec::new();
    for (name, program) in PURE_CRATES {
        steps.push((name, use_without_tokio(&outside, name, program)));
    }
    steps.push(("cargo package", package(&outside)));
    steps.push(("cargo install", install_and_demo(&outside)));
    steps.push(("warmlane-router", embedded::serve_a_chat(&outside)));
    all_of(steps)
}

/// A temporary folder, as cargo would apply the checkout's settings to anything beneath it.
///
/// Builds there share the checkout's target folder. Warmlane's crates come from the commit and are
/// built anew, but cargo reuses another project's crate if it has built it in just the same way.
struct Outside<'a> {
    workspace: &'a Workspace,
    folder: PathBuf,
    target: PathBuf,
    url: String,
}

impl<'a> Outside<'a> {
    fn new(workspace: &'a Workspace) -> Result<Self> {
        let folder = env::temp_dir().join(format!("warmlane-install-{}", std::process::id()));
        let (target, url) = (workspace.target()?, format!("file://{}", workspace.root().display()));
        fs::create_dir(&folder)?;
        let outside = Self { workspace, folder, target, url };
        let mut clone = Command::new("git");
        process::run(clone.args(["clone", "--quiet", &outside.url]).arg(outside.clone_folder()))?;
        Ok(outside)
    }

    fn clone_folder(&self) -> PathBuf {
        self.folder.join("clone")
    }

    /// Where `cargo install` puts the binary.
    fn warmlane(&self) -> PathBuf {
        self.folder.join("bin/warmlane")
    }

    fn cargo(&self, folder: &Path, arguments: &[&str]) -> Command {
        let mut command = self.workspace.cargo(arguments);
        command.current_dir(folder).env("CARGO_TARGET_DIR", &self.target);
        // The checkout builds without debug information too, so dependencies can be reused.
        command.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
        command
    }

    /// A new project, with `program` as its `main.rs` and the crate `name` as its dependency.
    fn project(&self, name: &str, program: &str) -> Result<PathBuf> {
        let project = self.folder.join(format!("uses-{name}"));
        process::run(self.cargo(&self.folder, &["new", "--vcs", "none"]).arg(&project))?;
        fs::write(project.join("src/main.rs"), program)?;
        process::run(&mut self.cargo(&project, &["add", "--git", &self.url, name]))?;
        Ok(project)
    }
}

impl Drop for Outside<'_> {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.folder);
    }
}

fn use_without_tokio(outside: &Outside<'_>, name: &str, program: &str) -> Result<()> {
    let project = outside.project(name, program)?;
    process::run(&mut outside.cargo(&project, &["run"]))?;
    let lock = fs::read_to_string(project.join("Cargo.lock"))?;
    println!("{name} brings {} packages", lock.matches("[[package]]").count() - 1);
    ensure!(!lock.contains(r#"name = "tokio""#), "it brings tokio");
    Ok(())
}

fn install_and_demo(outside: &Outside<'_>) -> Result<()> {
    let install = ["install", "--locked", "--root", ".", "--git", &outside.url, "warmlane"];
    // Cargo cannot tell the workspace that it installs from the checkout's. Unless Warmlane's own crates
    // are cleaned away, it would take each one's build for the other's.
    let names = outside.workspace.published()?;
    let clean = || {
        let mut clean = outside.workspace.cargo(&["clean", "--release"]);
        process::run(clean.args(names.iter().flat_map(|name| ["-p", name])))
    };
    clean()?;
    let installed = process::run(&mut outside.cargo(&outside.folder, &install));
    clean()?;
    installed?;
    supervise(Command::new(outside.warmlane()).arg("demo").current_dir(&outside.folder))
}

/// Packages every crate that can be published, and type-checks what the archives hold. Cargo's own
/// verification would build each crate's dependencies apart, so they are checked as one workspace.
fn package(outside: &Outside<'_>) -> Result<()> {
    let (clone, unpacked) = (outside.clone_folder(), outside.folder.join("unpacked"));
    let names = Workspace::sharing(clone.clone(), outside.target.clone()).published()?;
    let mut package = outside.cargo(&clone, &["package", "--locked", "--no-verify"]);
    package.args(names.iter().flat_map(|name| ["-p", name]));
    process::run(package.arg("--target-dir").arg(&outside.folder))?;

    let mut manifest = "[workspace]\nresolver = '3'\nmembers = ['warmlane*']\n".to_owned();
    manifest.push_str("[patch.crates-io]\n");
    for name in &names {
        let archive = format!("package/{name}-{}.crate", env!("CARGO_PKG_VERSION"));
        fs::create_dir_all(unpacked.join(name))?;
        let mut tar = Command::new("tar");
        tar.arg("-xzmf").arg(outside.folder.join(archive)).arg("--strip-components=1");
        process::run(tar.current_dir(unpacked.join(name)))?;
        manifest.push_str(&format!("{name} = {{ path = '{name}' }}\n"));
    }
    fs::write(unpacked.join("Cargo.toml"), manifest)?;
    fs::copy(clone.join("Cargo.lock"), unpacked.join("Cargo.lock"))?;
    let check = ["check", "--workspace", "--lib", "--bins", "--examples"];
    process::run(&mut outside.cargo(&unpacked, &check))
}
