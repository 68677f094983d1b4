//! The question that makes an engine tokenize a request itself.

use minijinja::Value;
use minijinja::value::ValueKind;
use warmlane_core::EngineKind;

use crate::chat::has_media;
use crate::completion::{Completion, Single, adds_special_tokens};
use crate::draft::Truncation;
use crate::input::{ChatInput, variable};
use crate::json::{self, Members};
use crate::{PromptError, Request, RequestKind, template};

/// A body may be this long, plus a multiple of the request. Rewriting can repeat a part of a
/// request many times, such as the id of a call for each piece of its result.
const BASE_BODY_BYTES: usize = 16 << 20;
const BODY_PER_REQUEST_BYTE: usize = 4;

/// The JSON body for `engine`'s `POST /tokenize` whose `tokens` are those that the engine will
/// compute for `request`. Give them to [`View::of_tokens`](warmlane_core::View::of_tokens).
///
/// That route takes only chats and texts, so a Messages or a Responses request is rewritten as the
/// engine would rewrite it. A server of no known kind is asked as vLLM is. The few cases that the
/// route cannot reproduce are listed in `docs/tokenizers.md`.
///
/// # Errors
///
/// - [`PromptError::Media`] for images, audio and video, which the engine would fetch and process.
/// - [`PromptError::Unsupported`] for what one call cannot answer: token ids, a batch, a prompt
///   that is to be truncated, a chat for llama.cpp, and [`RequestKind::Other`].
/// - [`PromptError::NoTemplate`] if a system message follows other messages, and the request's
///   [`EngineSettings`](crate::EngineSettings) do not say where the engine puts it.
/// - [`PromptError::TooLong`] if the body would be over 16 MiB plus four times the request.
/// - [`PromptError::Invalid`] for a malformed request.
pub fn tokenize_body(request: &Request<'_>, engine: EngineKind) -> Result<String, PromptError> {
    if Truncation::of(request, engine).is_some() || request.input_ids(engine).is_some() {
        return Err(PromptError::Unsupported);
    }
    let mut body = Members::from_iter(request.value("model")?.map(|model| ("model", model)));
    match (request.kind(), engine) {
        (RequestKind::Completion, _) => body.extend(completion(request, engine)?),
        (_, EngineKind::LlamaCpp) => return Err(PromptError::Unsupported),
        _ => body.extend(chat(ChatInput::of(request, engine, None)?, engine)?),
    }
    let max_bytes =
        request.bytes().saturating_mul(BODY_PER_REQUEST_BYTE).saturating_add(BASE_BODY_BYTES);
    template::to_json(&Value::from_pairs(body), max_bytes).ok_or(PromptError::TooLong)
}

fn completion(request: &Request<'_>, engine: EngineKind) -> Result<Members, PromptError> {
    let Completion { first: Single::Text(text), other_tokens: 0 } =
        Completion::parse(request.raw("prompt"))?
    else {
        return Err(PromptError::Unsupported);
    };
    let (text_key, marks_key) = match engine {
        EngineKind::LlamaCpp => ("content", "add_special"),
        _ => ("prompt", "add_special_tokens"),
    };
    Ok(vec![(text_key, text.into()), (marks_key, adds_special_tokens(request, engine).into())])
}

fn chat(input: ChatInput, engine: EngineKind) -> Result<Members, PromptError> {
    if input.messages.iter().any(has_media) {
        return Err(PromptError::Media);
    }
    let messages = input.messages.iter().map(|message| for_the_wire(message, engine)).collect();
    let mut body = vec![
        ("messages", messages),
        ("chat_template_kwargs", Value::from_pairs(input.arguments)),
        ("continue_final_message", input.continue_final_message.into()),
    ];
    if engine == EngineKind::Sglang {
        // SGLang's chats ignore `add_generation_prompt`, but its `/tokenize` would not.
        if let Some(tools) = input.tools.filter(|tools| !tools.is_empty()) {
            body.push(("tools", tools.into()));
            body.extend(input.tool_choice.map(|choice| ("tool_choice", choice)));
        }
    } else {
        body.extend(input.tools.map(|tools| ("tools", tools.into())));
        body.extend(input.template.map(|template| ("chat_template", template)));
        body.push(("add_generation_prompt", input.add_generation_prompt.into()));
        body.push(("add_special_tokens", input.add_special_tokens.into()));
    }
    Ok(body)
}

/// Spells a message as `/tokenize` needs it. A call's arguments must be text, parts must have a
/// chat's types, and vLLM takes `reasoning_content` for `reasoning` only on its chat route.
fn for_the_wire(message: &Value, engine: EngineKind) -> Value {
    let mut changes = Vec::new();
    if let Some(parts) = json::member(message, "content").filter(|c| c.kind() == ValueKind::Seq) {
        changes.push(variable("content", json::items(&parts).map(as_chat_part).collect::<Value>()));
    }
    if let Some(calls) = json::member(message, "tool_calls") {
        let calls: Value = json::items(&calls).map(with_arguments_as_text).collect();
        changes.push(variable("tool_calls", calls));
    }
    if engine != EngineKind::Sglang
        && json::member(message, "reasoning").is_none()
        && let Some(reasoning) = json::member(message, "reasoning_content")
    {
        changes.push(variable("reasoning", reasoning));
    }
    Value::from_pairs(json::members(message).chain(changes))
}

fn as_chat_part(part: Value) -> Value {
    if ["input_text", "output_text"].iter().any(|kind| json::member_is(&part, "type", kind)) {
        return Value::from_pairs(json::members(&part).chain([variable("type", "text")]));
    }
    part
}

fn with_arguments_as_text(call: Value) -> Value {
    let function = json::member(&call, "function").unwrap_or_default();
    let Some(arguments) = json::member(&function, "arguments").filter(|a| a.as_str().is_none())
    else {
        return call;
    };
    let arguments = variable("arguments", template::to_json(&arguments, usize::MAX));
    let function = Value::from_pairs(json::members(&function).chain([arguments]));
    Value::from_pairs(json::members(&call).chain([variable("function", function)]))
}
