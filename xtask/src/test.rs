//! The workspace's tests.

use anyhow::Result;

use crate::workspace::{Workspace, folder_name, items, text};
use crate::{named, process};

/// Tests the whole workspace in one build, so that no dependency is built twice.
pub(crate) fn all(workspace: &Workspace) -> Result<()> {
    process::run(&mut workspace.cargo(&["test", "--workspace", "--no-fail-fast"]))
}

/// Tests one crate with only its own features. `name` is its folder or its package name.
pub(crate) fn one(workspace: &Workspace, name: &str) -> Result<()> {
    let metadata = workspace.metadata(&["--no-deps"])?;
    let packages = items(&metadata["packages"]);
    let package = match packages.iter().find(|package| package["name"] == name) {
        Some(package) => package,
        None => named(packages, name, folder_name)?,
    };
    process::run(&mut workspace.cargo(&["test", "--no-fail-fast", "-p", text(&package["name"])]))
}
