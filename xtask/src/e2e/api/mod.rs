//! `cargo xtask e2e api`: programs that were written against the release still build.
//!
//! Two checks cover each other's gaps. One compares each library's [`surface`] with the release's.
//! The other builds the release's own programs with today's libraries, which shows what a signature
//! cannot, such as a future that is no longer `Send`.
//!
//! `cargo-semver-checks` is not used. It compares no parameter or result types, and building it
//! takes longer than all of the project's tests.

mod release;
mod surface;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use self::release::Release;
use self::surface::Surface;
use super::tools::Tools;
use crate::workspace::{Library, Workspace};
use crate::{all_of, none_of, process};

/// The commit of the release whose public API must keep working.
const RELEASE: &str = "eb41f0f613ca9d5a6ef3dc7a86b509be9780c057";

const RUSTDOC_FLAGS: &str = "-Z unstable-options --output-format json --cap-lints allow";

pub(super) fn run(workspace: &Workspace, _: &[&str]) -> Result<()> {
    let tools = Tools::new(workspace)?;
    let release = Release::unpack(workspace, RELEASE)?;
    let libraries = release.workspace().libraries()?;

    // The JSON's format belongs to the toolchain, so a new one describes the release again.
    let toolchain = process::output(Command::new("rustdoc").arg("--version"))?;
    let released = tools.installed(
        "release-api",
        &format!("{RELEASE} {RUSTDOC_FLAGS} {toolchain}"),
        |folder| describe(&tools, release.workspace(), &libraries, folder),
    )?;
    let current = workspace.target()?.join("api/current");
    describe(&tools, workspace, &libraries, &current)?;

    let successors = workspace.libraries()?;
    let mut steps = Vec::new();
    for library in &libraries {
        let before = read(&released, library)?;
        println!("{}: {} facts to keep", library.package, before.len());
        let mut breaks = before.broken_by(&read(&current, library)?);
        for successor in successors.iter().filter(|one| one.package == library.package) {
            let gone = &library.features - &successor.features;
            breaks.extend(gone.iter().map(|feature| format!("gone: the feature {feature}")));
        }
        steps.push((library.package.as_str(), none_of("its API breaks the release's", breaks)));
    }
    steps.push(("the release's own programs", release.check_against(workspace)));
    all_of(steps)
}

/// Writes rustdoc's JSON for each of `libraries` into `folder`, from one build of `workspace`.
fn describe(
    tools: &Tools,
    workspace: &Workspace,
    libraries: &[Library],
    folder: &Path,
) -> Result<()> {
    // With the examples, dependencies get the features that clippy has already built them with.
    let mut doc = workspace.cargo(&["doc", "--workspace", "--no-deps", "--lib", "--examples"]);
    doc.env("RUSTDOC", tools.scripts().join("rustdoc-json")).env("RUSTDOCFLAGS", RUSTDOC_FLAGS);
    process::run(&mut doc)?;

    // Both sides are written to the same place. Moving each file leaves no stale one behind.
    let written = workspace.target()?.join("doc");
    fs::create_dir_all(folder)?;
    for library in libraries {
        let file = json_file(&written, library);
        fs::copy(&file, json_file(folder, library))
            .with_context(|| format!("the library {} is gone", library.package))?;
        fs::remove_file(file)?;
    }
    Ok(())
}

fn json_file(folder: &Path, library: &Library) -> PathBuf {
    folder.join(format!("{}.json", library.package.replace('-', "_")))
}

fn read(folder: &Path, library: &Library) -> Result<Surface> {
    Surface::of(&serde_json::from_slice(&fs::read(json_file(folder, library))?)?)
}
