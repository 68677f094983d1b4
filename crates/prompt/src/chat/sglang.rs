//! SGLang's rules, as of 1.0.

use minijinja::Value;

use super::message::{
    Media, Members, Message, Part, call_arguments, function_of, join, nullable, rebuilt_tool,
    text_part, tool_reference_part,
};
use super::{Chat, variable};
use crate::draft::Draft;
use crate::{PromptError, Request, json};

pub(super) fn draft(chat: &Chat<'_>) -> Result<Draft, PromptError> {
    let request = chat.request;
    let tools = offered_tools(request)?;
    let arguments = chat.arguments()?;
    let mut variables = reasoning_variables(request)?;
    variables.extend(json::members(&arguments));
    variables.push(variable("add_generation_prompt", true));

    let own = json::member(&arguments, "chat_template");
    let draft = chat.with_template(own, !tools.is_empty(), |template| {
        // SGLang reads the model's template once, and keeps to that for any other.
        let as_parts = chat.format.usual(false).unwrap_or(template).shape.parts_for_sglang;
        let mut messages =
            chat.messages(|role, sent| message(role, sent, as_parts, &chat.media))?;
        let continues = request.flag("continue_final_message").unwrap_or(false);
        let continuation = take_final_reply(&mut messages, continues);
        let render = |tools: Vec<Value>| {
            let tools = (!tools.is_empty()).then(|| variable("tools", tools));
            chat.render(template, &messages, variables.iter().cloned().chain(tools))
        };
        // Some templates want the functions without their wrapping, so that is tried next.
        let functions: Vec<_> = tools.iter().filter_map(|t| json::member(t, "function")).collect();
        let text = match render(tools) {
            Err(_) if !functions.is_empty() => render(functions),
            first => first,
        }?;
        Ok(Draft { text, continuation, ..Draft::default() })
    })?;
    Ok(chat.cut_at_media(draft))
}

/// The tools that `tool_choice` leaves the model.
fn offered_tools(request: &Request<'_>) -> Result<Vec<Value>, PromptError> {
    let choice = request.value("tool_choice")?.unwrap_or_default();
    let name_of = |owner: &Value| json::member(&json::member(owner, "function")?, "name");
    let chosen = name_of(&choice);
    let tools = request.value("tools")?.filter(|_| choice.as_str() != Some("none"));
    json::items(&tools.unwrap_or_default())
        .filter(|tool| chosen.is_none() || name_of(tool) == chosen)
        .map(|tool| rebuilt_tool(&tool, in_clients_order))
        .collect()
}

/// The members that the client left out follow, a description first.
fn in_clients_order(sent: &Value, members: &mut Members) {
    members.sort_by_cached_key(|&(key, _)| {
        let place = json::members(sent).position(|(sent, _)| sent.as_str() == Some(key));
        (place.unwrap_or(usize::MAX), key != "description")
    });
}

/// The three ways to ask for reasoning, as the variables that templates know.
fn reasoning_variables(request: &Request<'_>) -> Result<Vec<(Value, Value)>, PromptError> {
    let reasoning = request.value("reasoning")?.unwrap_or_default();
    let thinking = request.value("thinking")?.unwrap_or_default();
    let either =
        |first, second| json::member(&reasoning, first).or(json::member(&reasoning, second));
    let effort = (json::member(&thinking, "effort").or(either("effort", "reasoning_effort")))
        .or(request.value("reasoning_effort")?);
    let effort = effort.map(|tier| if tier.as_str() == Some("off") { "none".into() } else { tier });
    let enabled = either("enabled", "enable").is_some_and(|enabled| enabled.is_true());
    let thinks = match (json::member(&thinking, "type"), &effort) {
        (Some(kind), _) => Some(kind.as_str() != Some("disabled")),
        (None, Some(effort)) => Some(effort.as_str() != Some("none")),
        (None, None) => (enabled || thinking.as_object().is_some()).then_some(true),
    };
    let switches = thinks.map(|on| [variable("thinking", on), variable("enable_thinking", on)]);
    let effort = effort.map(|effort| variable("reasoning_effort", effort));
    Ok(switches.into_iter().flatten().chain(effort).collect())
}

fn message(
    role: Value,
    sent: &Value,
    as_parts: bool,
    media: &Media,
) -> Result<Message, PromptError> {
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
            message.content = content(parts, as_parts && !stays_text, media);
            message.content_last = as_parts;
        }
    }
    if message.is("user") {
        return Ok(message);
    }

    for key in ["tool_call_id", "name", "phase"] {
        message.add(key, member(key));
    }
    let reasoning = member("reasoning").filter(|_| message.is("assistant"));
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

/// A template that takes strings never sees media.
fn content(parts: Vec<Part>, as_parts: bool, media: &Media) -> Value {
    let mut list = Vec::with_capacity(parts.len());
    for part in parts {
        match part {
            Part::Text { text, .. } => list.push(if as_parts { text_part(text) } else { text }),
            Part::Medium(modality) if as_parts => list.extend(media.parts(modality)),
            Part::ToolReference(name) if as_parts => list.push(tool_reference_part(name)),
            Part::Medium(_) | Part::ToolReference(_) => {}
        }
    }
    if as_parts { list.into() } else { join(&list, " ") }
}

fn tool_call(call: Value) -> Result<Value, PromptError> {
    let function = function_of(&call, "messages")?;
    let arguments = call_arguments(&function);
    if arguments.is_none() && json::member(&function, "arguments").is_some() {
        return Err(PromptError::invalid("messages", "has a call whose arguments are no object"));
    }
    let function =
        Value::from_pairs([nullable(&function, "name"), ("arguments", arguments.into())]);
    let kind = ("type", "function".into());
    Ok(Value::from_pairs([
        nullable(&call, "id"),
        nullable(&call, "index"),
        kind,
        ("function", function),
    ]))
}

/// A closing assistant message is either taken out to be continued, or becomes the user's.
fn take_final_reply(messages: &mut Vec<Message>, continues: bool) -> Option<String> {
    let last = messages.last_mut().filter(|last| last.is("assistant"))?;
    let text = last.content.as_str()?.to_owned();
    if continues {
        messages.pop();
        return Some(text).filter(|text| !text.is_empty());
    }
    if last.others.iter().all(|(key, _)| *key != "reasoning_content") {
        *last = Message::new("user", text);
    }
    None
}
