//! Chat templates, run as `transformers` runs them, within bounds.

mod builtins;
mod guard;
mod python;
mod shape;
mod source;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, thread};

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, machinery};

pub(crate) use self::python::is_space;
pub(crate) use self::shape::Shape;
use crate::PromptError;

const NAME: &str = "chat";

/// A unit of fuel pays for one instruction or 64 bytes of data. A render gets this much, and one
/// more for each byte of the request up to the maximum.
const BASE_FUEL: u64 = 500_000;
const MAX_FUEL: u64 = 16_000_000;
const MAX_CLIENT_FUEL: u64 = 2_000_000;

/// Three times the longest template in common use.
const MAX_CLIENT_TEMPLATE_BYTES: usize = 64 << 10;

/// The parser recurses over chains such as `elif`. Only the pages that it touches become resident.
const COMPILER_STACK_BYTES: usize = 128 << 20;

/// The rendered prompt may be this long, plus a multiple of the request: `tojson` can indent.
const BASE_OUTPUT_BYTES: usize = 1 << 20;
const OUTPUT_PER_REQUEST_BYTE: usize = 4;

/// Allows about twenty nested macro calls, which fit a 2 MiB stack in any build.
const RECURSION_LIMIT: usize = 120;

pub(crate) struct Template {
    environment: Environment<'static>,
    max_fuel: u64,
    pub(crate) shape: Shape,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Author {
    /// The model's makers or the operator.
    Trusted,
    Client,
}

impl Template {
    pub(crate) fn compile(text: &str, author: Author) -> Result<Self, PromptError> {
        if author == Author::Client && text.len() > MAX_CLIENT_TEMPLATE_BYTES {
            return Err(PromptError::invalid("chat_template", "is longer than 64 KiB"));
        }
        let compile = || contained(|| Self::compile_here(text, author));
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            compiler.spawn_scoped(scope, compile).ok()?.join().ok()
        })
        .unwrap_or_else(|| Err(PromptError::Template("no thread could compile it".into())))
    }

    fn compile_here(text: &str, author: Author) -> Result<Self, minijinja::Error> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let text = source::adapt(text, &syntax)?;
        let tree = machinery::parse(&text, NAME, syntax.clone())?;
        let mut environment = builtins::environment();
        environment.set_syntax(syntax);
        environment.set_recursion_limit(RECURSION_LIMIT);
        let (source, max_fuel) = match author {
            Author::Trusted => (text.clone(), MAX_FUEL),
            Author::Client => {
                guard::install(&mut environment);
                (guard::rewrite(&tree), MAX_CLIENT_FUEL)
            }
        };
        environment.add_template_owned(NAME, source)?;
        Ok(Self { environment, max_fuel, shape: Shape::of(&text, &tree) })
    }

    /// Renders with the variables in `context`, which came from a request of `request_bytes`.
    pub(crate) fn render(
        &self,
        context: Value,
        request_bytes: usize,
    ) -> Result<String, PromptError> {
        let mut environment = self.environment.clone();
        environment
            .set_fuel(Some(BASE_FUEL.saturating_add(request_bytes as u64).min(self.max_fuel)));
        let limit = request_bytes.saturating_mul(OUTPUT_PER_REQUEST_BYTE);
        let mut output = Output {
            bytes: Vec::with_capacity(request_bytes + 512),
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
