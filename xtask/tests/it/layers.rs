use crate::project::Project;

/// A project with stand-ins for a few third-party packages.
fn project() -> Project {
    let project = Project::new();
    for name in ["tokio", "anyhow", "bincode"] {
        project.package(&format!(".vendor/{name}"), name, "");
    }
    project.package(".vendor/wrapper", "wrapper", &uses("dependencies", &["tokio"]));
    project
}

fn uses(table: &str, packages: &[&str]) -> String {
    let line = |package: &&str| match package.strip_prefix("warmlane-") {
        Some(folder) => format!("{package}.path = '../{folder}'\n"),
        None => format!("{package}.path = '../../.vendor/{package}'\n"),
    };
    format!("[{table}]\n{}", packages.iter().map(line).collect::<String>())
}

#[test]
fn downward_edges_and_any_dev_dependency_pass() {
    let project = project();
    project.member("kv-events", &uses("dependencies", &["warmlane-core", "tokio"]));
    project.member("replica", &uses("dependencies", &["bincode"]));
    project
        .member("indexer", &uses("dev-dependencies", &["warmlane-kv-events", "tokio", "anyhow"]));
    project.package("crates/cli", "warmlane", &uses("dependencies", &["anyhow"]));
    project.passes("lint layers");
}

#[test]
fn each_kind_of_violation_is_named() {
    let project = project();
    project.member("indexer", &uses("dependencies", &["warmlane-ledger", "wrapper"]));
    project.member("ledger", &uses("build-dependencies", &["warmlane-host"]));
    project.member("host", &uses("dependencies", &["anyhow", "bincode"]));
    project.member("observe", &uses("dependencies", &["warmlane-indexer"]));
    project.member(
        "selector",
        "[dependencies]\nrt = { package = 'tokio', path = '../../.vendor/tokio', optional = true }",
    );
    project.member("utils", "");
    project.package("crates/sim", "simulator", "");
    project.write("NOTES.md", "");
    let causes = [
        "indexer depends on ledger, which is not in a lower layer",
        "ledger depends on host, which is not in a lower layer",
        "indexer must know nothing of async runtimes: indexer -> wrapper -> tokio",
        "selector must know nothing of async runtimes: selector -> tokio",
        "observe must know nothing of how decisions are made: observe -> indexer",
        "host depends on anyhow, which is only for cli, xtask, rig",
        "host depends on bincode, which is only for replica",
        "utils is in no layer",
        "the package in sim should be named warmlane-sim",
        "NOTES.md does not belong at the top level",
    ];
    project.fails("lint layers", &causes);
}
