//! The log: text for people, or one flat JSON object a line.

mod format;
#[cfg(feature = "otlp")]
mod otlp;
mod rows;
mod writer;

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use anyhow::Context;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use self::format::Lines;
use self::rows::Rows;
use self::writer::LogWriter;
use crate::config::LogFormat;

static WRITER: OnceLock<&'static LogWriter> = OnceLock::new();

/// Logs to standard error, at the levels that `RUST_LOG` gives, or else at `default`.
pub(crate) fn to_stderr(format: LogFormat, default: LevelFilter) -> anyhow::Result<()> {
    let levels = match std::env::var("RUST_LOG").unwrap_or_default().trim() {
        "" => Targets::new().with_default(default),
        given => given.parse().with_context(|| format!("RUST_LOG={given} cannot be read"))?,
    };
    // The NATS client logs every retry, and payloads too. The router gives its own warning.
    let names_nats = levels.iter().any(|(target, _)| target.starts_with("async_nats"));
    let levels =
        if names_nats { levels } else { levels.with_target("async_nats", LevelFilter::OFF) };
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    start(io::stderr(), format, levels, colour)
}

/// Logs every candidate of every decision to `file`, in the form that `explain` reads.
pub(crate) fn decisions_to(file: std::fs::File) -> anyhow::Result<()> {
    let levels = Targets::new().with_default(LevelFilter::INFO);
    start(file, LogFormat::Json, levels.with_target("warmlane", LevelFilter::DEBUG), false)
}

/// What joins requests to their callers' traces, if spans are exported.
pub(crate) fn trace_context() -> Option<Box<warmlane_router::TraceContext>> {
    #[cfg(feature = "otlp")]
    return otlp::trace_context();
    #[cfg(not(feature = "otlp"))]
    None
}

/// Writes out what is still buffered.
pub(crate) fn flush() {
    #[cfg(feature = "otlp")]
    otlp::flush();
    WRITER.get().inspect(|writer| writer.flush_now());
}

fn start(
    sink: impl Write + Send + 'static,
    format: LogFormat,
    levels: Targets,
    colour: bool,
) -> anyhow::Result<()> {
    let writer = LogWriter::spawn(Box::new(sink), Lines::new(format, colour))
        .context("cannot start the log's thread")?;
    let writer = *WRITER.get_or_init(|| writer);
    let rows = |only| tracing_subscriber::registry().with(Rows { writer, only });
    let collector = collector();
    #[cfg(not(feature = "otlp"))]
    let log = rows(None);
    #[cfg(feature = "otlp")]
    let (log, levels) = match &collector {
        None => (rows(None).with(None), levels),
        Some(endpoint) => {
            let spans = otlp::start(endpoint).context("cannot export spans as OTEL_* says")?;
            (rows(Some(levels.clone())).with(Some(spans)), otlp::with_what_spans_need(&levels))
        }
    };
    log.with(levels).try_init().context("cannot start the log")?;
    if collector.is_some() && !cfg!(feature = "otlp") {
        tracing::warn!(
            "OTEL_EXPORTER_OTLP_ENDPOINT is set, but no spans are exported: \
             this binary was built without `--features otlp`"
        );
    }
    Ok(())
}

/// Where the environment says to send spans, if anywhere.
fn collector() -> Option<String> {
    let is = |name, value| std::env::var(name).is_ok_and(|it| it.eq_ignore_ascii_case(value));
    if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
        return None;
    }
    exporter_setting("ENDPOINT")
}

/// An OTLP exporter's setting. The one for traces beats the general one.
fn exporter_setting(name: &str) -> Option<String> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{name}"));
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}
