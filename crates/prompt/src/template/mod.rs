//! Chat templates, run as `transformers` runs them, within bounds.

mod builtins;
mod filters;
mod locality;
mod methods;
mod operators;
mod python;
mod rewrite;
mod shape;
mod source;
mod walk;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, machinery};

pub(crate) use self::python::{is_space, to_json, to_python};
pub(crate) use self::shape::Shape;
use self::source::Adapted;
use crate::PromptError;

const NAME: &str = "chat";

/// A unit of fuel pays for one instruction or 64 bytes of data. Any render gets this much.
const BASE_FUEL: u64 = 500_000;
const FUEL_PER_REQUEST_BYTE: u64 = 1;
/// The most elaborate public templates spend a few hundred instructions on a message.
const FUEL_PER_MESSAGE: u64 = 2_000;
/// Some templates look through all later or earlier messages from each one.
const FUEL_PER_PAIR_OF_MESSAGES: u64 = 16;
/// Others build the prompt in one variable, and so copy it again for each message.
const COPIED_BYTES_PER_FUEL: u64 = 16;
/// Enough for either kind on the 4,000 messages of a 2,000-step agent run.
const MAX_FUEL: u64 = 160_000_000;

/// The rendered prompt may be this long, plus a multiple of the request: `tojson` can indent.
const BASE_OUTPUT_BYTES: usize = 1 << 20;
const OUTPUT_PER_REQUEST_BYTE: usize = 4;

/// Allows about twenty nested macro calls, which fit a 2 MiB stack in any build.
const RECURSION_LIMIT: usize = 120;

pub(crate) struct Template {
    environment: Environment<'static>,
    pub(crate) shape: Shape,
    /// How many leading messages it may read from anywhere, if it is [local](locality).
    pub(crate) leading_messages: Option<usize>,
    /// Whether the template has tags that only `transformers` knows.
    needs_extensions: bool,
}

/// The size of the request behind a render, which sets the render's bounds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Workload {
    pub(crate) bytes: usize,
    pub(crate) messages: usize,
}

impl Workload {
    fn fuel(self) -> u64 {
        let messages = self.messages as u64;
        let per_message = FUEL_PER_MESSAGE
            + messages / 2 * FUEL_PER_PAIR_OF_MESSAGES
            + self.bytes as u64 / COPIED_BYTES_PER_FUEL;
        let for_bytes = (self.bytes as u64).saturating_mul(FUEL_PER_REQUEST_BYTE);
        let for_messages = messages.saturating_mul(per_message);
        BASE_FUEL.saturating_add(for_bytes).saturating_add(for_messages).min(MAX_FUEL)
    }
}

impl Template {
    pub(crate) fn compile(text: &str) -> Result<Self, PromptError> {
        contained(|| Self::try_compile(text))
    }

    fn try_compile(text: &str) -> Result<Self, minijinja::Error> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let Adapted { text, has_generation_block } = source::adapt(text, &syntax)?;
        let tree = machinery::parse(&text, NAME, syntax.clone())?;
        let tokens = machinery::tokenize(&text, false, syntax.clone());
        let tokens = tokens.collect::<Result<Vec<_>, _>>()?;
        let shape = Shape::of(&text, &tree, &tokens);
        let leading_messages = locality::leading_messages(&tree, &tokens);
        let mut environment = builtins::environment();
        environment.set_syntax(syntax);
        environment.set_recursion_limit(RECURSION_LIMIT);
        environment.add_template_owned(NAME, rewrite::rewrite(&text, &tree, &tokens))?;
        Ok(Self { environment, shape, leading_messages, needs_extensions: has_generation_block })
    }

    /// Renders with the variables in `context`.
    pub(crate) fn render(&self, context: Value, workload: Workload) -> Result<String, PromptError> {
        Self::render_in(self.environment.clone(), context, workload)
    }

    /// Renders without what `transformers` adds to Jinja, as the engines do to try a template.
    pub(crate) fn render_in_plain_jinja(&self, context: Value) -> Result<String, PromptError> {
        if self.needs_extensions {
            return Err(PromptError::Template("plain Jinja has no `generation` block".into()));
        }
        let mut environment = self.environment.clone();
        environment.remove_global("raise_exception");
        environment.remove_global("strftime_now");
        Self::render_in(environment, context, Workload::default())
    }

    fn render_in(
        mut environment: Environment<'static>,
        context: Value,
        workload: Workload,
    ) -> Result<String, PromptError> {
        environment.set_fuel(Some(workload.fuel()));
        let limit = workload.bytes.saturating_mul(OUTPUT_PER_REQUEST_BYTE);
        let mut output = Output {
            bytes: Vec::with_capacity(workload.bytes + 512),
            limit: limit.saturating_add(BASE_OUTPUT_BYTES),
        };
        contained(|| {
            environment.get_template(NAME)?.render_captured_to(context, &mut output).map(drop)
        })?;
        String::from_utf8(output.bytes).map_err(|_| PromptError::Encode)
    }
}

/// Runs the template engine, turning its errors and panics into messages that quote no prompt.
fn contained<T>(work: impl FnOnce() -> Result<T, minijinja::Error>) -> Result<T, PromptError> {
    let error = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error,
        Err(_) => return Err(PromptError::Template("the template engine crashed".into())),
    };
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it does too much work".into(),
        (ErrorKind::WriteFailure, _) => "its output is too long".into(),
        (_, Some(builtins::REFUSED)) => builtins::REFUSED.into(),
        (
            kind @ (ErrorKind::SyntaxError
            | ErrorKind::UnknownFilter
            | ErrorKind::UnknownFunction
            | ErrorKind::UnknownMethod
            | ErrorKind::UnknownTest),
            Some(detail),
        ) => format!("{kind}: {detail:.100}"),
        (kind, _) => kind.to_string(),
    };
    Err(PromptError::Template(match error.line() {
        Some(line) => format!("{cause} (line {line})"),
        None => cause,
    }))
}

struct Output {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
