//! `warmlane explain`: why requests went where they did, from JSON logs.

mod request;
mod summary;
mod text;

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use warmlane_observe::logs::{ReadError, Reading, RequestSearch, Survey};

use self::text::{counted, printable};

const HOW_TO_LOG: &str = "This needs one JSON object a line, as the router writes with \
                          --log-format json at RUST_LOG=info or debug";
const HOW_TO_DEBUG: &str =
    "To log them, start the router with RUST_LOG=info,warmlane::decision=debug.";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// JSON logs of any number of routers, plain or gzipped. `-` or none is standard input
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// Explain this request, instead of summing up each pool
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    request_id: Option<String>,
    /// List every candidate and worker, however many there are
    #[arg(long)]
    all: bool,
}

/// How much of a long list of candidates or workers is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Detail {
    Top,
    All,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let detail = if args.all { Detail::All } else { Detail::Top };
    let lines = match args.request_id.as_deref().map(str::trim) {
        Some(id) => {
            let mut search = RequestSearch::new(id);
            let LineCounts { lines, unreadable } = read_all(&args.logs, |log| search.read(log))?;
            let (timeline, id) = (search.finish(), printable(id));
            if unreadable > 0 {
                let unreadable = counted(unreadable, "line");
                eprintln!(
                    "note: skipped {unreadable} that may be about it: not a whole JSON object"
                );
            }
            if timeline.steps.is_empty() {
                let lines = counted(lines, "line");
                bail!("no row has the request id \"{id}\", in {lines}. {HOW_TO_LOG}");
            }
            request::describe(&id, &timeline, detail)
        }
        None => {
            let mut survey = Survey::new();
            let LineCounts { lines, unreadable } = read_all(&args.logs, |log| survey.read(log))?;
            let (summary, lines) = (survey.finish(), counted(lines, "line"));
            if unreadable > 0 {
                eprintln!("note: skipped {unreadable} of {lines}: not a whole JSON object");
            }
            if summary == Default::default() {
                bail!("there is no decision or request in {lines}. {HOW_TO_LOG}");
            }
            summary::describe(&summary, detail)
        }
    };
    // Everything passes through here, so nothing from a log can drive the terminal.
    let text: String = lines.iter().map(|line| printable(line.trim_end()) + "\n").collect();
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

#[derive(Default)]
struct LineCounts {
    lines: u64,
    unreadable: u64,
}

fn read_all(
    logs: &[PathBuf],
    mut read: impl FnMut(&mut dyn Read) -> Result<Reading, ReadError>,
) -> anyhow::Result<LineCounts> {
    ensure!(
        !logs.is_empty() || !io::stdin().is_terminal(),
        "name a log, or pipe one in: warmlane explain router.log --request-id ID"
    );
    let stdin = [PathBuf::from("-")];
    let logs = if logs.is_empty() { &stdin } else { logs };
    let (bar, mut totals) = (progress_bar(logs), LineCounts::default());
    for path in logs {
        let name = if is_stdin(path) { "standard input".into() } else { path.to_string_lossy() };
        let name = printable(&name);
        let reading = open(path).map_err(ReadError::from);
        let reading = reading.and_then(|log| read(&mut bar.wrap_read(log)));
        let reading = reading.with_context(|| format!("cannot read {name}"))?;
        totals.lines += reading.lines;
        totals.unreadable += reading.unreadable;
        bar.suspend(|| {
            if let Some(damage) = reading.damage {
                eprintln!("note: read {name} only as far as it can be unpacked: {damage}");
            }
            if reading.dropped_rows > 0 {
                let rows = counted(reading.dropped_rows, "row");
                eprintln!(
                    "note: the router dropped {rows} of {name}, as it was written too slowly"
                );
            }
        });
    }
    Ok(totals)
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if is_stdin(path) { Box::new(io::stdin().lock()) } else { Box::new(File::open(path)?) })
}

/// Drawn only if standard error is a terminal. A pipe has no size, so it gets a count instead.
fn progress_bar(logs: &[PathBuf]) -> ProgressBar {
    let size = |path: &PathBuf| {
        let file = fs::metadata(path).ok().filter(|file| file.is_file() && !is_stdin(path));
        file.map(|file| file.len())
    };
    let (bar, template) = match logs.iter().map(size).sum() {
        Some(bytes) => (ProgressBar::new(bytes), "Reading {wide_bar} {bytes} of {total_bytes}"),
        None => (ProgressBar::no_length(), "Reading {bytes}, {bytes_per_sec}"),
    };
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style);
    }
    bar.with_finish(ProgressFinish::AndClear)
}
