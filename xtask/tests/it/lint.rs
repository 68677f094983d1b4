use crate::project::Project;

const LIB: &str = "crates/core/src/lib.rs";

#[test]
fn ci_passes_a_sound_project_and_names_every_step_that_fails() {
    let project = Project::new();
    project.passes("ci");

    project.write(LIB, "#[test]\nfn  wrong() {\n    panic!();\n}\n");
    project.write("README.md", "[gone](gone.md)");
    project.fails("ci", &["lint: failed\n    fmt:", "\n  test: ", "docs-links: broken"]);
}

#[test]
fn formatting_is_checked_outside_the_workspace_too() {
    let project = Project::new();
    for name in ["peers", "fuzz"] {
        project.member(name, "[workspace]");
    }
    project.passes("lint fmt");
    for name in ["peers", "fuzz"] {
        project.write(&format!("crates/{name}/src/lib.rs"), "fn  spaced() {}\n");
    }
    project.fails("lint fmt", &["crates/peers/Cargo.toml: ", "crates/fuzz/Cargo.toml: "]);
}

#[test]
fn a_clippy_warning_fails_even_in_a_test() {
    let project = Project::new();
    project.write("crates/core/tests/it.rs", "#[test]\nfn wordy() {\n    return;\n}\n");
    project.fails("lint", &["needless_return", "\n  clippy: "]);
}

#[test]
fn a_library_fails_if_it_leans_on_another_s_features_or_on_its_own_defaults() {
    let project = Project::new();
    project.write(LIB, "#[cfg(not(feature = \"extra\"))]\ncompile_error!(\"no extra\");\n");
    let dependency = "[dependencies]\nwarmlane-core = { path = '../core', features = ['extra'] }";
    project.member("ledger", dependency);
    for defaults in ["[]", "['extra']"] {
        let manifest = format!(
            "[package]\nname = 'warmlane-core'\nversion = '0.1.0'\nedition = '2024'\n\
             [features]\nextra = []\ndefault = {defaults}"
        );
        project.write("crates/core/Cargo.toml", &manifest);
        project.passes("lint clippy");
        project.fails("lint alone", &["no extra", "failed\n  warmlane-core: "]);
    }
}

#[test]
fn a_rustdoc_warning_fails() {
    let project = Project::new();
    project.write(LIB, "//! See [`Missing`].\n");
    project.fails("lint", &["unresolved link", "\n  doc: "]);
}
