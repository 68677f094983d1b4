//! Tests one crate at a time, so that no crate passes on a feature that only another enables.

use anyhow::Result;

use crate::workspace::{Workspace, folder_name, items, text};
use crate::{all_of, named, process};

/// `only` is a crate's folder or its package name.
pub(crate) fn run(workspace: &Workspace, only: Option<&str>) -> Result<()> {
    let metadata = workspace.metadata(&["--no-deps"])?;
    let all = items(&metadata["packages"]);
    let chosen = match only {
        None => all.iter().collect(),
        Some(name) => match all.iter().find(|package| package["name"] == name) {
            Some(package) => vec![package],
            None => vec![named(all, name, folder_name)?],
        },
    };
    all_of(chosen.into_iter().map(|package| {
        let mut test = workspace.cargo(&["test", "--no-fail-fast", "-p", text(&package["name"])]);
        (folder_name(package), process::run(&mut test))
    }))
}
