//! A temporary workspace to run xtask in.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

pub(crate) struct Project(TempDir);

impl Project {
    /// A workspace with only `core` in it.
    pub(crate) fn new() -> Self {
        let project = Self(TempDir::new().unwrap());
        project.write(
            "Cargo.toml",
            r#"[workspace]
            resolver = "3"
            members = ["crates/*"]
            exclude = ["crates/peers", "crates/fuzz", ".vendor"]"#,
        );
        project.member("core", "");
        project
    }

    pub(crate) fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// A library called `name` in `folder`, whose manifest ends in `more`.
    pub(crate) fn package(&self, folder: &str, name: &str, more: &str) {
        let manifest =
            format!("[package]\nname = '{name}'\nversion = '0.1.0'\nedition = '2024'\n{more}");
        self.write(&format!("{folder}/Cargo.toml"), &manifest);
        self.write(&format!("{folder}/src/lib.rs"), "//! A library.\n");
    }

    pub(crate) fn member(&self, name: &str, more: &str) {
        self.package(&format!("crates/{name}"), &format!("warmlane-{name}"), more);
    }

    /// Whether `cargo xtask COMMAND` succeeds, and all that it prints.
    fn run(&self, command: &str) -> (bool, String) {
        let output = Command::new(env!("CARGO_BIN_EXE_xtask"))
            .args(command.split(' '))
            .current_dir(self.0.path())
            .env("CARGO_TARGET_DIR", self.0.path().join("target"))
            .env("CARGO_NET_OFFLINE", "true")
            // Overrides the coverage flags, which would need libFuzzer to link.
            .env("CARGO_ENCODED_RUSTFLAGS", "")
            .env("no_proxy", "*")
            .output()
            .unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.success(), printed)
    }

    #[track_caller]
    pub(crate) fn passes(&self, command: &str) -> String {
        let (success, printed) = self.run(command);
        assert!(success, "{printed}");
        printed
    }

    /// The command fails, and says all of `causes`.
    #[track_caller]
    pub(crate) fn fails(&self, command: &str, causes: &[&str]) -> String {
        let (success, printed) = self.run(command);
        assert!(!success, "{printed}");
        for cause in causes {
            assert!(printed.contains(cause), "no {cause:?} in: {printed}");
        }
        printed
    }
}
