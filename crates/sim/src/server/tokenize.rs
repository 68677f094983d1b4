//! The routes that use the tokenizer and not the model.

use serde_json::{Value, json};
use warmlane_core::EngineKind;
use warmlane_prompt::{Request, RequestKind};

use super::body::Body;
use super::failure::Failure;
use super::process::Process;
use super::{call, prompt, text};

/// The fields that shape a chat's prompt, but that vLLM's `/tokenize` does not read.
const IGNORED_BY_VLLM: [&str; 3] = ["reasoning_effort", "tool_choice", "documents"];

/// Answers `/tokenize`.
pub(super) fn tokenize(process: &Process, bytes: &[u8]) -> Result<Value, Failure> {
    let body = Body::parse(bytes)?;
    call::adapter(process, &body)?;
    let engine = process.config.engine;
    let tokens = if engine == EngineKind::LlamaCpp {
        process.tokenizer.encode(&body.get::<String>("content")?.unwrap_or_default())?
    } else if body.has("messages") {
        let mut fields = body.fields();
        if engine == EngineKind::Vllm {
            fields.retain(|(name, _)| !IGNORED_BY_VLLM.contains(name));
        }
        prompt::render(process, RequestKind::Chat, &fields)?.tokens
    } else {
        let prompts = prompt::listed(process, &body, "prompt")?;
        prompts.into_iter().flat_map(|prompt| prompt.tokens).collect()
    };
    let context = process.config.max_model_len;
    Ok(json!({ "count": tokens.len(), "max_model_len": context, "tokens": tokens }))
}

/// Answers `/detokenize`.
pub(super) fn detokenize(process: &Process, bytes: &[u8]) -> Result<Value, Failure> {
    let body = Body::parse(bytes)?;
    call::adapter(process, &body)?;
    let ids: Vec<u32> = body.get("tokens")?.ok_or(Failure::missing_field("tokens"))?;
    let key = match process.config.engine {
        EngineKind::Sglang => "text",
        EngineKind::LlamaCpp => "content",
        _ => "prompt",
    };
    Ok(json!({ key: text::detokenize(&ids) }))
}

/// Answers `/v1/messages/count_tokens`.
pub(super) fn count_tokens(process: &Process, bytes: &[u8]) -> Result<Value, Failure> {
    let body = Body::parse(bytes)?;
    call::adapter(process, &body)?;
    let count = prompt::render(process, RequestKind::Messages, &body.fields())?.tokens.len();
    let mut reply = json!({ "input_tokens": count });
    if process.config.engine == EngineKind::Vllm {
        reply["context_management"] = json!({ "original_input_tokens": count });
    }
    Ok(reply)
}

/// Answers llama.cpp's `/apply-template`.
pub(super) fn apply_template(process: &Process, bytes: &[u8]) -> Result<Value, Failure> {
    let body = Body::parse(bytes)?;
    let fields = body.fields();
    let request = Request::new(RequestKind::Chat, &fields);
    Ok(json!({ "prompt": process.tokenizer.render(&request, process.config.engine)? }))
}
