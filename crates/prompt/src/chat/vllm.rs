//! vLLM's rules, as of 0.33.

use minijinja::Value;

use super::Chat;
use super::message::{Message, Part, call_arguments, function_of, medium_parts, rebuilt_tool};
use crate::draft::Draft;
use crate::input::{Variables, after_billing_line, variable};
use crate::json::{self, join, text_part, tool_reference_part};
use crate::media::Media;
use crate::template::{Template, is_space};
use crate::{PromptError, RequestKind};

/// `transformers` appends this to the final message, and cuts the rendered text where it shows.
const CONTINUE_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// The keys of a text part that vLLM does not pass on as they are.
const KNOWN_PART_KEYS: [&str; 6] = ["type", "text", "refusal", "thinking", "closed", "uuid"];

pub(super) fn draft(chat: &Chat<'_>) -> Result<Draft, PromptError> {
    let input = &chat.input;
    let mut variables = Variables::new();
    if let Some(tools) = &input.tools {
        let tools = tools.iter().map(|tool| rebuilt_tool(tool, |_, _| {}));
        variables.push(variable("tools", tools.collect::<Result<Value, _>>()?));
    }
    variables.extend(input.arguments.iter().cloned());
    variables.push(variable("add_generation_prompt", input.add_generation_prompt));

    let choice = input.template.clone().or_else(|| input.argument("chat_template"));
    let template = match chat.format.chosen(choice)? {
        Some(template) => template,
        None => chat.format.for_vllm(input.tools.as_deref())?,
    };
    let mut messages = chat.messages(|role, sent| message(chat, template, role, sent))?;
    let needs_whole_chat = !template.shape.knows_developer && make_developer_system(&mut messages);
    let text = if input.continue_final_message {
        render_unfinished(chat, template, messages, variables)?
    } else {
        chat.render(template, &messages, variables)?
    };
    Ok(Draft {
        text,
        special_tokens: input.add_special_tokens,
        needs_whole_chat,
        ..Draft::default()
    })
}

fn message(
    chat: &Chat<'_>,
    template: &Template,
    role: Value,
    sent: &Value,
) -> Result<Message, PromptError> {
    let as_parts = template.shape.parts_for_vllm;
    let mut message = Message::new(role, ());
    let mut parts = Part::all(json::member(sent, "content"))?;
    if message.is("system") {
        parts.retain_mut(strip_billing_line);
    }
    let is_text = |part: &Part| matches!(part, Part::Text { .. });
    message.content = if as_parts && !(message.is("tool") && parts.iter().all(is_text)) {
        listed(parts, &chat.media)
    } else {
        if !as_parts {
            parts.retain(|part| !matches!(part, Part::Text { text, .. } if !text.is_true()));
        }
        joined(parts, &chat.media)
    };

    let member = |key| json::member(sent, key);
    if message.is("assistant") {
        let calls = member("tool_calls").filter(Value::is_true);
        let rebuild = |call| tool_call(&call, chat.request.kind());
        let calls = calls.map(|calls| json::items(&calls).map(rebuild).collect());
        message.add("tool_calls", calls.transpose()?);
        let reasoning = member("reasoning").or_else(|| member("reasoning_content"));
        message.add("reasoning", reasoning.clone());
        message.add("reasoning_content", reasoning);
    } else if message.is("tool") {
        let id = sent.get_attr("tool_call_id").ok();
        message.add("tool_call_id", id.filter(|id| !id.is_undefined()));
    }
    message.add("name", member("name"));
    message.add("task", member("task"));
    if message.is("developer") {
        message.add("tools", Some(member("tools").into()));
    }
    Ok(message)
}

/// Takes the billing line out of `part`, and says whether anything is left.
fn strip_billing_line(part: &mut Part) -> bool {
    let Part::Text { text, .. } = part else { return true };
    let Some(rest) = text.as_str().and_then(after_billing_line) else { return true };
    *text = rest.into();
    text.is_true()
}

fn listed(parts: Vec<Part>, media: &Media) -> Value {
    let mut list = Vec::with_capacity(parts.len());
    for part in parts {
        match part {
            Part::Text { text, original } => {
                let known = [variable("type", "text"), variable("text", text)];
                let extra = json::members(&original).filter(|(key, _)| {
                    !KNOWN_PART_KEYS.contains(&key.as_str().unwrap_or_default())
                });
                list.push(json::object(known.into_iter().chain(extra)));
            }
            Part::Medium { modality, original } => {
                list.extend(medium_parts(media, modality, &original))
            }
            Part::ToolReference(name) => list.push(tool_reference_part(name)),
        }
    }
    list.into()
}

/// The placeholders of media go before all of a message's text.
fn joined(parts: Vec<Part>, media: &Media) -> Value {
    let (mut marks, mut texts) = (Vec::new(), Vec::new());
    for part in parts {
        match part {
            Part::Text { text, .. } | Part::ToolReference(text) => texts.push(text),
            Part::Medium { original, .. } => marks.push(media.mark(&original)),
        }
    }
    texts.splice(..0, marks);
    join(&texts, "\n")
}

/// Validation puts the keys that it knows first, in the order of the OpenAI client's types. The
/// chat that vLLM makes of a Responses request is not validated, so there the name stays first.
fn tool_call(call: &Value, kind: RequestKind) -> Result<Value, PromptError> {
    let reordered = |object: &Value, first: Vec<(Value, Value)>| {
        let is_other = |key: &Value| first.iter().all(|(known, _)| known != key);
        let others: Vec<_> = json::members(object).filter(|(key, _)| is_other(key)).collect();
        json::object(first.into_iter().chain(others))
    };
    let kept = |object, key| json::member(object, key).map(|value| variable(key, value));
    let function = function_of(call, "messages")?;
    let arguments = call_arguments(&function).unwrap_or_else(json::empty_object);
    let mut first = [Some(variable("arguments", arguments)), kept(&function, "name")];
    if kind == RequestKind::Responses {
        first.reverse();
    }
    let rebuilt = reordered(&function, first.into_iter().flatten().collect());
    let first = [kept(call, "id"), Some(variable("function", rebuilt)), kept(call, "type")];
    Ok(reordered(call, first.into_iter().flatten().collect()))
}

/// Renames the role `developer`, if any message has it, and then gathers all system text at the front
/// unless it is there already. Says whether any has moved.
fn make_developer_system(messages: &mut Vec<Message>) -> bool {
    let mut has_developer = false;
    for message in messages.iter_mut().filter(|message| message.is("developer")) {
        message.role = "system".into();
        message.others.retain(|(key, _)| *key != "tools");
        has_developer = true;
    }
    if !has_developer || !messages.iter().skip(1).any(|message| message.is("system")) {
        return false;
    }
    let text_of = |message: Message| match message.content.as_str() {
        Some(_) => message.content,
        None => {
            let texts =
                json::items(&message.content).filter_map(|part| json::member(&part, "text"));
            join(&texts.collect::<Vec<_>>(), "\n")
        }
    };
    let system = messages.extract_if(.., |message| message.is("system"));
    let texts: Vec<_> = system.map(text_of).filter(Value::is_true).collect();
    messages.insert(0, Message::new("system", join(&texts, "\n\n")));
    true
}

/// Renders up to the end of the last message's text, for the model to go on from there.
fn render_unfinished(
    chat: &Chat<'_>,
    template: &Template,
    mut messages: Vec<Message>,
    variables: Variables,
) -> Result<String, PromptError> {
    let nothing = || PromptError::invalid("continue_final_message", "has no text to continue");
    let marked = |text: &Value| Value::from(format!("{text}{CONTINUE_MARK}"));
    let content = &mut messages.last_mut().ok_or_else(nothing)?.content;
    *content = if content.as_str().is_some() {
        marked(content)
    } else {
        let mut parts: Vec<_> = json::items(content).collect();
        let mut texts =
            parts.iter_mut().filter_map(|part| Some((json::member(part, "text")?, part)));
        let (text, part) = texts.next_back().ok_or_else(nothing)?;
        *part = text_part(marked(&text));
        parts.into()
    };

    let mut text = chat.render(template, &messages, variables)?;
    let (before, mark) = text.split_at(text.rfind(CONTINUE_MARK.trim_end()).ok_or_else(nothing)?);
    // A template that trimmed the mark's space would have trimmed the message's own.
    let kept =
        if mark.starts_with(CONTINUE_MARK) { before } else { before.trim_end_matches(is_space) };
    text.truncate(kept.len());
    Ok(text)
}
