//! A copy of the release's sources, which builds with today's dependencies and target folder.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process;
use crate::workspace::Workspace;

pub(super) struct Release(Workspace);

impl Release {
    pub(super) fn unpack(today: &Workspace, commit: &str) -> Result<Self> {
        let target = today.target()?;
        let root = target.join("api/release");
        if root.exists() {
            fs::remove_dir_all(&root)?;
        }
        fs::create_dir_all(&root)?;
        let mut archive = Command::new("git");
        archive.args(["archive", "--prefix=old/", commit, "-o"]).arg(root.join("old.tar"));
        process::run(archive.current_dir(today.root())).context(
            "CANNOT RUN: this clone lacks the release's commit; fetch the whole history",
        )?;
        process::run(Command::new("tar").args(["-xmf", "old.tar"]).current_dir(&root))?;

        // Cargo names a member's build by its path within its workspace. Under their own paths,
        // the release's crates would be taken for today's in the target folder that they share.
        let manifest = fs::read_to_string(root.join("old/Cargo.toml"))?
            .replace("\"crates/", "\"old/crates/")
            .replace("\"xtask", "\"old/xtask");
        fs::remove_file(root.join("old/Cargo.toml"))?;
        fs::write(root.join("Cargo.toml"), manifest)?;
        fs::copy(today.root().join("Cargo.lock"), root.join("Cargo.lock"))?;
        Ok(Self(Workspace::sharing(root, target)))
    }

    pub(super) fn workspace(&self) -> &Workspace {
        &self.0
    }

    /// Type-checks the release's binary, tests, examples and benchmarks with today's libraries.
    ///
    /// Each of the release's libraries becomes an empty one under another name, which keeps its
    /// other targets and depends on its successor.
    pub(super) fn check_against(self, today: &Workspace) -> Result<()> {
        for library in self.0.libraries()? {
            let (name, path) = (&library.package, library.folder.join("Cargo.toml"));
            let manifest = fs::read_to_string(&path)?.replacen("name = \"", "name = \"old-", 1);
            fs::write(path, format!("{manifest}\n[dependencies.{name}]\nworkspace = true\n"))?;
            fs::write(library.folder.join("src/lib.rs"), "//! Today's crate takes its place.\n")?;
        }
        let path = self.0.root().join("Cargo.toml");
        let successors = format!("path = \"{}/crates/", today.root().display());
        fs::write(&path, fs::read_to_string(&path)?.replace("path = \"old/crates/", &successors))?;
        process::run(&mut self.0.cargo(&["check", "--workspace", "--all-targets", "--keep-going"]))
    }
}
