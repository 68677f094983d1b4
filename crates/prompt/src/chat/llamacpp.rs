//! llama.cpp's rules for plain chats and its usual handling of tools. It has a template engine of
//! its own and special cases for many models, which are not followed here.

use minijinja::Value;

use super::Chat;
use super::message::{Message, Part, call_arguments, function_of};
use crate::PromptError;
use crate::draft::Draft;
use crate::encoder::Encoder;
use crate::input::variable;
use crate::json::{self, join, nullable, optional};
use crate::media::Media;

pub(super) fn draft(chat: &Chat<'_>, encoder: &Encoder) -> Result<Draft, PromptError> {
    let input = &chat.input;
    let tools = input.tools.iter().flatten().map(tool).collect::<Result<Vec<_>, _>>()?;
    let template = chat.format.for_tools(&tools)?;

    let mut messages = chat.messages(|role, sent| message(role, sent, &chat.media))?;
    // A closing assistant message is the start of the reply.
    let begun = messages.pop_if(|last| last.is("assistant"));
    let generation_prompt = begun.is_some() || input.add_generation_prompt;
    let variables = (input.arguments.iter().cloned())
        .chain((!tools.is_empty()).then(|| variable("tools", tools)))
        .chain([variable("add_generation_prompt", generation_prompt)]);
    let mut text = chat.render(template, &messages, variables)?;
    text.extend(begun.as_ref().and_then(|begun| begun.content.as_str()));

    // llama.cpp adds the tokenizer's start token, unless the template has.
    let start =
        chat.format.special_tokens.iter().find(|(name, _)| name.as_str() == Some("bos_token"));
    let started = start.and_then(|(_, token)| token.as_str()).is_some_and(|t| text.starts_with(t));
    let special_tokens = !started && !encoder.opening().is_empty();
    Ok(Draft { text, special_tokens, ..Draft::default() })
}

fn tool(tool: &Value) -> Result<Value, PromptError> {
    let function = function_of(tool, "tools")?;
    let description = json::member(&function, "description").unwrap_or_else(|| "".into());
    let members = [
        nullable(&function, "name"),
        ("description", description),
        nullable(&function, "parameters"),
    ];
    Ok(json::object(wrapped(members)))
}

fn wrapped<const N: usize>(function: [(&'static str, Value); N]) -> [(&'static str, Value); 2] {
    [("type", "function".into()), ("function", json::object(function))]
}

fn message(role: Value, sent: &Value, media: &Media) -> Result<Message, PromptError> {
    let texts = Part::all(json::member(sent, "content"))?.into_iter().map(|part| match part {
        Part::Text { text, .. } | Part::ToolReference(text) => text,
        Part::Medium { original, .. } => media.mark(&original),
    });
    let mut message = Message::new(role, join(&texts.collect::<Vec<_>>(), "\n"));
    if message.is("developer") {
        message.role = "system".into();
    }
    for key in ["reasoning_content", "name", "tool_call_id"] {
        message.add(key, json::member(sent, key));
    }
    let calls = json::member(sent, "tool_calls").filter(Value::is_true);
    let calls = calls.map(|calls| json::items(&calls).map(tool_call).collect());
    message.add("tool_calls", calls.transpose()?);
    Ok(message)
}

fn tool_call(call: Value) -> Result<Value, PromptError> {
    let function = function_of(&call, "messages")?;
    let arguments = call_arguments(&function).or_else(|| json::member(&function, "arguments"));
    let members = wrapped([nullable(&function, "name"), ("arguments", arguments.into())]);
    Ok(json::object(members.into_iter().chain(optional(&call, "id"))))
}
