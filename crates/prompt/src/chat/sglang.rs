//! SGLang's rules, as of 1.0.

use minijinja::Value;

use super::Chat;
use super::message::{Message, Part, call_arguments, function_of, medium_parts, rebuilt_tool};
use crate::PromptError;
use crate::draft::Draft;
use crate::input::{ChatInput, Variables, variable};
use crate::json::{self, Members, join, nullable, text_part, tool_reference_part};
use crate::media::Media;
use crate::template::Shape;

pub(super) fn draft(chat: &Chat<'_>) -> Result<Draft, PromptError> {
    let input = &chat.input;
    let tools = offered_tools(input)?;
    let defaults = chat.request.settings().default_arguments();
    let mut variables: Variables = json::members(&defaults).collect();
    variables.extend(input.arguments.iter().cloned());
    variables.push(variable("add_generation_prompt", true));

    let choice = input.argument("chat_template").or(json::member(&defaults, "chat_template"));
    let template = match chat.format.chosen(choice)? {
        Some(template) => template,
        None => chat.format.for_tools(&tools)?,
    };
    // SGLang reads the model's usual template once, and keeps to that for any other.
    let shape = chat.format.for_tools(&[]).unwrap_or(template).shape;
    let mut messages = chat.messages(|role, sent| message(role, sent, shape, &chat.media))?;
    let continuation = take_final_reply(&mut messages, input);
    let render = |tools: Vec<Value>| {
        let tools = (!tools.is_empty()).then(|| variable("tools", tools));
        chat.render(template, &messages, variables.iter().cloned().chain(tools))
    };
    // Some templates want the functions without their wrapping, so that is tried next.
    let functions: Vec<_> = tools.iter().filter_map(|t| json::member(t, "function")).collect();
    let (text, needs_whole_chat) = match render(tools) {
        Err(_) if !functions.is_empty() => (render(functions)?, true),
        first => (first?, false),
    };
    Ok(Draft { text, continuation, needs_whole_chat, ..Draft::default() })
}

/// The tools that `tool_choice` leaves the model.
fn offered_tools(input: &ChatInput) -> Result<Vec<Value>, PromptError> {
    let choice = input.tool_choice.clone().unwrap_or_default();
    if choice.as_str() == Some("none") {
        return Ok(Vec::new());
    }
    let name_of = |owner: &Value| json::member(&json::member(owner, "function")?, "name");
    let chosen = name_of(&choice);
    (input.tools.iter().flatten())
        .filter(|tool| chosen.is_none() || name_of(tool) == chosen)
        .map(|tool| rebuilt_tool(tool, in_clients_order))
        .collect()
}

/// The members that the client left out follow, a description first.
fn in_clients_order(sent: &Value, members: &mut Members) {
    members.sort_by_cached_key(|&(key, _)| {
        let place = json::members(sent).position(|(sent, _)| sent.as_str() == Some(key));
        (place.unwrap_or(usize::MAX), key != "description")
    });
}

fn message(role: Value, sent: &Value, shape: Shape, media: &Media) -> Result<Message, PromptError> {
    let as_parts = shape.parts_for_sglang;
    let member = |key| json::member(sent, key);
    let mut message = Message::new(role.to_string().to_lowercase(), "");
    let mut thoughts = Vec::new();
    match member("content") {
        None => {}
        Some(text) if text.as_str().is_some() => message.content = text,
        list => {
            let mut parts = Part::all(list)?;
            parts.retain(|part| match part {
                Part::Text { text, original } if is_thought(original) => {
                    thoughts.push(text.clone());
                    false
                }
                _ => true,
            });
            let is_text = |part: &Part| matches!(part, Part::Text { .. });
            let stays_text = message.is("tool") && parts.iter().all(is_text);
            message.content =
                if as_parts && !stays_text { listed(parts, media) } else { joined(parts) };
            message.content_last = as_parts;
        }
    }
    if message.is("user") {
        return Ok(message);
    }

    for key in ["tool_call_id", "name", "phase"] {
        message.add(key, member(key));
    }
    let reasoning = if message.is("assistant") { member("reasoning") } else { None };
    let thoughts = (!thoughts.is_empty()).then(|| join(&thoughts, ""));
    message.add("reasoning_content", member("reasoning_content").or(reasoning).or(thoughts));
    let calls = member("tool_calls").map(|calls| json::items(&calls).map(tool_call).collect());
    message.add("tool_calls", calls.transpose()?);
    let rebuilt = |tool| rebuilt_tool(&tool, in_clients_order);
    let tools = member("tools").map(|tools| json::items(&tools).map(rebuilt).collect());
    message.add("tools", tools.transpose()?);
    message.add("prefix", member("prefix"));
    Ok(message)
}

fn is_thought(part: &Value) -> bool {
    json::member_is(part, "type", "thinking") || json::member_is(part, "type", "reasoning")
}

fn listed(parts: Vec<Part>, media: &Media) -> Value {
    let mut list = Vec::with_capacity(parts.len());
    for part in parts {
        match part {
            Part::Text { text, .. } => list.push(text_part(text)),
            Part::Medium { modality, original } => {
                list.extend(medium_parts(media, modality, &original))
            }
            Part::ToolReference(name) => list.push(tool_reference_part(name)),
        }
    }
    list.into()
}

/// A template that takes strings never sees media or references to tools.
fn joined(parts: Vec<Part>) -> Value {
    let texts = parts.into_iter().filter_map(|part| match part {
        Part::Text { text, .. } => Some(text),
        Part::Medium { .. } | Part::ToolReference(_) => None,
    });
    join(&texts.collect::<Vec<_>>(), " ")
}

fn tool_call(call: Value) -> Result<Value, PromptError> {
    let function = function_of(&call, "messages")?;
    let arguments = call_arguments(&function);
    if arguments.is_none() && json::member(&function, "arguments").is_some() {
        return Err(PromptError::invalid("messages", "has a call whose arguments are no object"));
    }
    let function = json::object([nullable(&function, "name"), ("arguments", arguments.into())]);
    let kind = ("type", "function".into());
    Ok(json::object([
        nullable(&call, "id"),
        nullable(&call, "index"),
        kind,
        ("function", function),
    ]))
}

/// A closing assistant message is either taken out to be continued, or becomes the user's.
fn take_final_reply(messages: &mut Vec<Message>, input: &ChatInput) -> Option<String> {
    let last = messages.last_mut().filter(|last| last.is("assistant"))?;
    let text = last.content.as_str()?.to_owned();
    if input.continue_final_message {
        messages.pop();
        return Some(text).filter(|text| !text.is_empty());
    }
    if last.others.iter().all(|(key, _)| *key != "reasoning_content") {
        *last = Message::new("user", text);
    }
    None
}
