//! One flat JSON object for each row. A row inside a span also gets the span's name and fields.

use std::fmt;
use std::io::Write;
use std::time::SystemTime;

use serde::Serialize;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::writer::LogWriter;

pub(super) struct JsonLayer {
    writer: &'static LogWriter,
}

impl JsonLayer {
    pub(super) fn new(writer: &'static LogWriter) -> Self {
        Self { writer }
    }
}

/// Fields as JSON text, each after a comma, with where each begins.
#[derive(Default)]
struct Fields {
    json: Vec<u8>,
    starts: Vec<(&'static str, usize)>,
}

impl Fields {
    fn add(&mut self, name: &'static str, value: &(impl Serialize + ?Sized)) {
        self.starts.push((name, self.json.len()));
        self.json.push(b',');
        // Neither can fail: the values are plain, and the buffer is memory.
        let _ = serde_json::to_writer(&mut self.json, name);
        self.json.push(b':');
        let _ = serde_json::to_writer(&mut self.json, value);
    }

    fn inherit(&mut self, outer: &Self) {
        let ends = outer.starts.iter().skip(1).map(|(_, start)| *start).chain([outer.json.len()]);
        for (&(name, start), end) in outer.starts.iter().zip(ends) {
            if self.starts.iter().all(|(own, _)| *own != name) {
                self.starts.push((name, self.json.len()));
                self.json.extend_from_slice(&outer.json[start..end]);
            }
        }
    }
}

impl Visit for Fields {
    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field.name(), &value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), &value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), &value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), &value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field.name(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field.name(), &format_args!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        fields.add("span", attributes.metadata().name());
        attributes.record(&mut fields);
        context.span(id).inspect(|span| span.extensions_mut().insert(fields));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let mut fields = Fields::default();
        values.record(&mut fields);
        if let Some(earlier) = span.extensions_mut().get_mut::<Fields>() {
            fields.inherit(earlier);
            *earlier = fields;
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut row = Fields { json: Vec::with_capacity(512), starts: Vec::with_capacity(24) };
        let now = humantime::format_rfc3339_micros(SystemTime::now());
        let _ = write!(row.json, "{{\"timestamp\":\"{now}\"");
        row.add("level", event.metadata().level().as_str());
        row.add("target", event.metadata().target());
        event.record(&mut row);
        for span in context.event_scope(event).into_iter().flatten() {
            span.extensions().get::<Fields>().inspect(|outer| row.inherit(outer));
        }
        row.json.extend_from_slice(b"}\n");
        self.writer.push(&row.json);
    }
}
