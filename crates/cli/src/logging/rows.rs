//! Notes each row's values for the log's thread to format. A row inside a span also gets the span's
//! fields.

use std::fmt::{self, Write};
use std::time::SystemTime;

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::writer::LogWriter;

pub(super) struct Rows {
    pub(super) writer: &'static LogWriter,
    /// The rows to write, where more are let through for another layer's sake.
    pub(super) only: Option<Targets>,
}

/// The values of any number of rows. Their texts lie one after another in `texts`.
#[derive(Default)]
pub(super) struct Notes {
    pub(super) items: Vec<Item>,
    pub(super) texts: String,
}

#[derive(Clone, Copy)]
pub(super) enum Item {
    /// A row begins. Of its fields that have one name, the first counts.
    Row(SystemTime, &'static Metadata<'static>),
    /// The fields of the span of this name follow.
    Span(&'static str),
    Field(&'static str, Value),
}

#[derive(Clone, Copy)]
pub(super) enum Value {
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    /// The next so many bytes of the texts.
    Text(usize),
}

impl Notes {
    fn starting_with(first: Item, items: usize, bytes: usize) -> Self {
        let mut notes =
            Self { items: Vec::with_capacity(items), texts: String::with_capacity(bytes) };
        notes.items.push(first);
        notes
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.items) + self.texts.len()
    }

    pub(super) fn append(&mut self, more: &Self) {
        self.items.extend_from_slice(&more.items);
        self.texts.push_str(&more.texts);
    }

    /// Forgets all, and frees the memory beyond `kept_bytes`.
    pub(super) fn clear(&mut self, kept_bytes: usize) {
        self.items.clear();
        self.items.shrink_to(kept_bytes / size_of::<Item>());
        self.texts.clear();
        self.texts.shrink_to(kept_bytes);
    }

    fn add(&mut self, field: &Field, value: Value) {
        self.items.push(Item::Field(field.name(), value));
    }
}

impl Visit for Notes {
    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, Value::Float(value));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, Value::Signed(value));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, Value::Unsigned(value));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, Value::Bool(value));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.texts.push_str(value);
        self.add(field, Value::Text(value.len()));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let before = self.texts.len();
        _ = write!(self.texts, "{value:?}");
        self.add(field, Value::Text(self.texts.len() - before));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Rows {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Notes::starting_with(Item::Span(attributes.metadata().name()), 4, 64);
        attributes.record(&mut fields);
        context.span(id).inspect(|span| span.extensions_mut().insert(fields));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(earlier) = span.extensions_mut().get_mut::<Notes>()
        {
            let mut fields = Notes::default();
            values.record(&mut fields);
            fields.append(earlier);
            *earlier = fields;
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let about = event.metadata();
        if self.only.as_ref().is_some_and(|only| !only.would_enable(about.target(), about.level()))
        {
            return;
        }
        let mut row = Notes::starting_with(Item::Row(SystemTime::now(), about), 24, 256);
        event.record(&mut row);
        for span in context.event_scope(event).into_iter().flatten() {
            span.extensions().get::<Notes>().inspect(|outer| row.append(outer));
        }
        self.writer.push(&row);
    }
}
