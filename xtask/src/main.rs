//! The project's own checks and measurements: `cargo xtask help`.

mod bench;
mod e2e;
mod fuzz;
mod layers;
mod links;
mod lint;
mod process;
mod test;
mod workspace;

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::workspace::Workspace;

const USAGE: &str = "\
cargo xtask COMMAND

  ci                          lint, test and docs-links
  lint [CHECK]                fmt, layers, clippy and doc; or one of them, or alone
  test [CRATE]                the workspace's tests, or one crate's with only its own features
  docs-links [--online]       links and anchors in every Markdown file; --online adds web links
  fuzz TARGET [--seconds N]   a fuzz target under a memory cap, for 60 seconds or N
  bench NAME [ARGS]           a benchmark; without a name, lists them
  e2e NAME [ARGS]             a check that needs outside programs; without a name, lists them";

/// A named benchmark or end-to-end run, which takes the rest of the command line.
type Task = (&'static str, fn(&Workspace, &[&str]) -> Result<()>);

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match run(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    if let [] | ["help" | "--help" | "-h"] = arguments {
        println!("{USAGE}");
        return Ok(());
    }
    let workspace = &Workspace::find()?;
    match *arguments {
        ["ci"] => all_of([
            ("lint", lint::run(workspace, None)),
            ("test", test::all(workspace)),
            ("docs-links", links::check(workspace, false)),
        ]),
        ["lint"] => lint::run(workspace, None),
        ["lint", check] => lint::run(workspace, Some(check)),
        ["test"] => test::all(workspace),
        ["test", name] => test::one(workspace, name),
        ["docs-links"] => links::check(workspace, false),
        ["docs-links", "--online"] => links::check(workspace, true),
        ["fuzz", ref rest @ ..] => fuzz::run(workspace, rest),
        ["bench", ref rest @ ..] => run_task(bench::ALL, workspace, rest),
        ["e2e", ref rest @ ..] => run_task(e2e::ALL, workspace, rest),
        _ => bail!("cannot understand `{}`\n\n{USAGE}", arguments.join(" ")),
    }
}

fn run_task(tasks: &[Task], workspace: &Workspace, arguments: &[&str]) -> Result<()> {
    let (name, rest) = arguments.split_first().unwrap_or((&"", &[]));
    let (_, task) = named(tasks, name, |task| task.0)?;
    task(workspace, rest)
}

/// The choice called `name`, or an error that lists them all.
fn named<'a, T>(choices: &'a [T], name: &str, name_of: impl Fn(&T) -> &str) -> Result<&'a T> {
    match choices.iter().find(|choice| name_of(choice) == name) {
        Some(choice) => Ok(choice),
        None => {
            let names: Vec<&str> = choices.iter().map(name_of).collect();
            bail!("{name:?} is not one of: {}", names.join(", "))
        }
    }
}

/// Goes through every step, so that one run shows all that is wrong, and then names the failures.
fn all_of<'a>(steps: impl IntoIterator<Item = (&'a str, Result<()>)>) -> Result<()> {
    let failure = |(name, outcome): (_, Result<()>)| Some(format!("{name}: {:#}", outcome.err()?));
    none_of("failed", steps.into_iter().filter_map(failure).collect())
}

/// Fails with `problems` as an indented list, if there are any.
fn none_of(heading: &str, problems: Vec<String>) -> Result<()> {
    if !problems.is_empty() {
        bail!("{heading}\n  {}", problems.join("\n").replace('\n', "\n  "));
    }
    Ok(())
}
