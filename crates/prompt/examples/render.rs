//! Prints the prompt that an engine makes of each request.
//!
//! ```sh
//! echo '{"path": "/v1/messages", "request": {"messages": [{"role": "user", "content": "Hi"}]}}' |
//!     cargo run -p warmlane-prompt --example render -- [TOKENIZER_DIR]
//! ```
//!
//! Each line of input has a `request`, and may name its `path` and its `engine`. A `template`
//! replaces the model's from that line on. Each line of output has the `text` or an `error`, and
//! the `tokenize` body that would ask the engine itself. With a tokenizer it also has the `ids`.
//!
//! A line with `"view": true` also goes through the cache. Its `view` then says whether the result
//! `is_right`, and whether that `skipped` a part of the history.

use std::collections::BTreeMap;
use std::error::Error;
use std::{env, io};

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use warmlane_prompt::warmlane_core::{BlockSize, EngineKind, Layout, Namespace, View};
use warmlane_prompt::{
    Effort, Request, RequestKind, Tokenize, Tokenizer, Unfinished, tokenize_body,
};

#[derive(Deserialize)]
struct Line {
    request: BTreeMap<String, Box<RawValue>>,
    path: Option<String>,
    engine: Option<String>,
    template: Option<String>,
    #[serde(default)]
    view: bool,
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = env::args_os().nth(1);
    let mut tokenizer = match &dir {
        Some(dir) => Tokenizer::from_dir(dir.as_ref())?,
        None => Tokenizer::builtin(),
    };
    for line in io::stdin().lines() {
        let line: Line = serde_json::from_str(&line?)?;
        if let Some(template) = line.template {
            tokenizer = tokenizer.with_template(template);
        }
        let kind = match line.path.as_deref() {
            None | Some("/v1/chat/completions") => RequestKind::Chat,
            Some("/v1/completions") => RequestKind::Completion,
            Some("/v1/messages") => RequestKind::Messages,
            Some("/v1/responses") => RequestKind::Responses,
            Some(other) => return Err(format!("no prompt is rendered for {other}").into()),
        };
        let engine = match line.engine.as_deref() {
            None | Some("vllm") => EngineKind::Vllm,
            Some("sglang") => EngineKind::Sglang,
            Some("llamacpp") => EngineKind::LlamaCpp,
            Some(other) => return Err(format!("{other} is not vllm, sglang or llamacpp").into()),
        };
        let fields: Vec<_> = line.request.iter().map(|(key, raw)| (&**key, raw.get())).collect();
        let request = Request::new(kind, &fields);
        let mut output = match tokenizer.render(&request, engine) {
            Ok(text) => json!({ "text": text }),
            Err(error) => json!({ "error": error.to_string() }),
        };
        output["tokenize"] = tokenize_body(&request, engine).ok().into();
        if dir.is_some() {
            output["ids"] = tokenizer.token_ids(&request, engine).ok().into();
        }
        if line.view {
            let bytes = fields.iter().map(|(_, raw)| raw.len()).sum();
            output["view"] = check_view(&tokenizer, &request, bytes, engine);
        }
        println!("{output}");
    }
    Ok(())
}

/// Compares the cached view of a `request` of so many `bytes` with that of its whole text.
fn check_view(
    tokenizer: &Tokenizer,
    request: &Request<'_>,
    bytes: usize,
    engine: EngineKind,
) -> Value {
    let (layout, namespace) = (Layout::new(engine, BlockSize::DEFAULT), Namespace::BASE);
    let less = Effort::default().with_max_size(bytes.saturating_sub(1), usize::MAX);
    let abridged =
        tokenizer.view_within(request, layout, namespace, less, &mut Unfinished::default());
    let skipped = abridged.is_ok();
    let view = abridged.or_else(|_| tokenizer.view(request, layout, namespace));
    let whole =
        tokenizer.token_ids(request, engine).map(|ids| View::of_tokens(layout, &ids, namespace));
    json!({ "is_right": view == whole, "skipped": skipped })
}
