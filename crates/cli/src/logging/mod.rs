//! The log: text for people, or one flat JSON object a line.

mod json;
mod writer;

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use anyhow::Context;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use self::json::JsonLayer;
use self::writer::LogWriter;
use crate::config::LogFormat;

static WRITER: OnceLock<&'static LogWriter> = OnceLock::new();

/// Logs to standard error, at the levels that `RUST_LOG` gives, or else at `default`.
pub(crate) fn to_stderr(format: LogFormat, default: LevelFilter) -> anyhow::Result<()> {
    let levels = match std::env::var("RUST_LOG").unwrap_or_default().trim() {
        "" => Targets::new().with_default(default),
        given => given.parse().with_context(|| format!("RUST_LOG={given} cannot be read"))?,
    };
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    start(io::stderr(), format, levels, colour)
}

/// Logs every candidate of every decision to `file`, in the form that `explain` reads.
pub(crate) fn decisions_to(file: std::fs::File) -> anyhow::Result<()> {
    let levels = Targets::new().with_default(LevelFilter::INFO);
    start(file, LogFormat::Json, levels.with_target("warmlane", LevelFilter::DEBUG), false)
}

/// What joins requests to their callers' traces, if spans are exported.
pub(crate) fn trace_context() -> Option<Box<warmlane_frontend::TraceContext>> {
    None
}

/// Writes out what is still buffered.
pub(crate) fn flush() {
    WRITER.get().inspect(|writer| writer.flush_now());
}

fn start(
    sink: impl Write + Send + 'static,
    format: LogFormat,
    levels: Targets,
    colour: bool,
) -> anyhow::Result<()> {
    let writer = LogWriter::spawn(Box::new(sink)).context("cannot start the log's thread")?;
    let writer = *WRITER.get_or_init(|| writer);
    let text = tracing_subscriber::fmt::layer().with_ansi(colour).with_writer(move || writer);
    tracing_subscriber::registry()
        .with((format == LogFormat::Text).then_some(text))
        .with((format == LogFormat::Json).then_some(JsonLayer::new(writer)))
        .with(levels)
        .try_init()
        .context("cannot start the log")
}
