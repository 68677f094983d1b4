//! Running other programs, and leaving none behind.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Runs a command in the foreground, and fails if it does.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    eprintln!("$ {}", describe(command));
    let status = command.status().with_context(|| cannot_start(command))?;
    succeeded(command, status)
}

/// Runs a command for what it prints.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| cannot_start(command))?;
    succeeded(command, output.status)?;
    Ok(String::from_utf8(output.stdout)?)
}

/// A child that is killed, with all that it started, when this is dropped or xtask ends in any way.
pub(crate) struct Supervised {
    child: Child,
    _group: Group,
}

impl Supervised {
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        let group = Group::new()?;
        command.process_group(group.0.id().try_into()?).stdin(Stdio::null());
        let child = command.spawn().with_context(|| cannot_start(command))?;
        Ok(Self { child, _group: group })
    }

    /// The first line of its piped output. The rest is read and dropped.
    pub(crate) fn first_line(&mut self, timeout: Duration) -> Result<String> {
        let mut output = BufReader::new(self.child.stdout.take().context("it has no pipe")?);
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            _ = sender.send(output.by_ref().lines().next());
            _ = io::copy(&mut output, &mut io::sink());
        });
        Ok(receiver.recv_timeout(timeout)?.context("it ended without printing a line")??)
    }

    pub(crate) fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// The leader of a new process group, which kills that group when its input closes. The kernel
/// closes it even after Ctrl-C or SIGKILL, when no destructor runs.
struct Group(Child);

impl Group {
    fn new() -> Result<Self> {
        let mut leader = Command::new("sh");
        leader
            .args(["-c", "read -r _; kill -s KILL -- -$$"])
            .process_group(0)
            .stdin(Stdio::piped());
        Ok(Self(leader.spawn().with_context(|| cannot_start(&leader))?))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes the input first.
        _ = self.0.wait();
    }
}

fn succeeded(command: &Command, status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "`{}` ended with {status}", describe(command));
    Ok(())
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start `{}`", describe(command))
}

fn describe(command: &Command) -> String {
    let program = std::path::Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = [program].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropping_a_child_ends_its_children_too() {
        let mut shell = Command::new("sh");
        shell.args(["-c", "(echo started; sleep 30; echo survived) & wait"]).stdout(Stdio::piped());
        let mut supervised = Supervised::start(&mut shell).unwrap();
        let mut lines = BufReader::new(supervised.child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "started");

        drop(supervised);
        assert!(lines.next().is_none());
    }
}
