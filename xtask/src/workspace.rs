//! The Cargo workspace around the current folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process;

pub(crate) struct Workspace {
    root: PathBuf,
    /// Another workspace's target folder, if it builds there.
    shared_target: Option<PathBuf>,
}

/// A member that other projects can depend on.
pub(crate) struct Library {
    pub(crate) package: String,
    pub(crate) folder: PathBuf,
    pub(crate) features: BTreeSet<String>,
}

impl Workspace {
    pub(crate) fn find() -> Result<Self> {
        let locate = ["locate-project", "--workspace", "--message-format", "plain"];
        let manifest = process::output(cargo().args(locate))?;
        let root = Path::new(manifest.trim_end()).parent().context("cargo found no workspace")?;
        Ok(Self { root: root.to_owned(), shared_target: None })
    }

    /// The workspace at `root`, which builds in another's `target` folder.
    pub(crate) fn sharing(root: PathBuf, target: PathBuf) -> Self {
        Self { root, shared_target: Some(target) }
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// Cargo with `arguments`, at the root.
    pub(crate) fn cargo(&self, arguments: &[&str]) -> Command {
        let mut command = cargo();
        command.args(arguments).current_dir(&self.root);
        if let Some(target) = &self.shared_target {
            command.env("CARGO_TARGET_DIR", target);
        }
        command
    }

    pub(crate) fn metadata(&self, options: &[&str]) -> Result<Value> {
        let mut command = self.cargo(&["metadata", "--format-version", "1"]);
        Ok(serde_json::from_str(&process::output(command.args(options))?)?)
    }

    /// The folder that cargo builds in.
    pub(crate) fn target(&self) -> Result<PathBuf> {
        Ok(text(&self.metadata(&["--no-deps"])?["target_directory"]).into())
    }

    /// The names of the packages that can be published.
    pub(crate) fn published(&self) -> Result<Vec<String>> {
        let metadata = self.metadata(&["--no-deps"])?;
        Ok(published(&metadata).map(|package| text(&package["name"]).to_owned()).collect())
    }

    /// The libraries that can be published.
    pub(crate) fn libraries(&self) -> Result<Vec<Library>> {
        let mut libraries = Vec::new();
        for package in published(&self.metadata(&["--no-deps"])?) {
            if items(&package["targets"]).iter().any(|target| target["kind"][0] == "lib") {
                let features = package["features"].as_object().into_iter().flatten();
                libraries.push(Library {
                    package: text(&package["name"]).to_owned(),
                    folder: Path::new(text(&package["manifest_path"])).with_file_name(""),
                    features: features.map(|(name, _)| name.clone()).collect(),
                });
            }
        }
        Ok(libraries)
    }

    /// Every file whose name ends in `.extension`, in order, but for those that tools made.
    pub(crate) fn files(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let (mut folders, mut files) = (vec![self.root.clone()], Vec::new());
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let path = entry.path();
                if entry.file_type()?.is_dir() {
                    let generated =
                        [".git", "node_modules", "target"].map(|name| path.ends_with(name));
                    if !generated.contains(&true) && !path.join("CACHEDIR.TAG").exists() {
                        folders.push(path);
                    }
                } else if path.extension().is_some_and(|actual| actual == extension) {
                    files.push(path);
                }
            }
        }
        files.sort();
        Ok(files)
    }
}

fn published(metadata: &Value) -> impl Iterator<Item = &Value> {
    items(&metadata["packages"]).iter().filter(|package| package["publish"].is_null())
}

fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` set these for xtask. Build scripts that watch them would rebuild on every switch.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// The items of a JSON array.
pub(crate) fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// The text of a JSON string.
pub(crate) fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_default()
}

/// The name of a package's folder, which is what commands and rules call it.
pub(crate) fn folder_name(package: &Value) -> &str {
    let folder = Path::new(text(&package["manifest_path"])).parent().and_then(Path::file_name);
    folder.and_then(|name| name.to_str()).unwrap_or_default()
}
