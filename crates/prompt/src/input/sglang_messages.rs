//! How SGLang 1.0 rewrites a Messages request as a chat.

use std::mem;

use minijinja::Value;

use super::reasoning_parser::ReasoningParser;
use super::turn::{self, Content, Turn, block_texts, kind_of};
use super::{ChatInput, TemplateFacts, Variables, arguments, role_of, sent_messages};
use crate::json::{self, join, nullable, optional, text_part};
use crate::template::is_space;
use crate::{InlineSystem, PromptError, Request};

/// The `type` of a tool that Anthropic's own servers would run opens with one of these.
const SERVER_TOOLS: [&str; 4] = ["web_search_", "computer_", "bash_", "text_editor_"];

pub(super) fn rewrite(
    request: &Request<'_>,
    facts: Option<TemplateFacts>,
) -> Result<ChatInput, PromptError> {
    let settings = request.settings();
    let inline_system = settings.inline_system.or(facts.map(|f| f.inline_system_for_sglang));
    let parser = settings.reasoning_parser.as_deref().map(ReasoningParser);

    // The router removes the billing block from the body on its way to SGLang.
    let mut system: Vec<_> = match request.value("system")? {
        Some(text) if text.as_str().is_some() => Vec::from_iter(trimmed(&text).and(Some(text))),
        blocks => turn::system_texts(&blocks.unwrap_or_default()).collect(),
    };
    let mut turns = Vec::new();
    let mut is_leading = true;
    for message in without_cleared(sent_messages(request)?) {
        let mut turn = Turn::new(role_of(&message, "messages")?, Content::Absent);
        let content = json::member(&message, "content").unwrap_or_default();
        is_leading &= turn.is("system");
        if turn.is("system")
            && inline_system.ok_or(PromptError::NoTemplate)? == InlineSystem::Merged
        {
            match inline_system_text(&content) {
                Some(text) if is_leading => system.push(text),
                Some(text) => add_system_note(&text, &mut turns),
                None => {}
            }
        } else if content.as_str().is_some() {
            turn.content = Content::text(content);
            turns.push(turn);
        } else {
            let opening =
                parser.and_then(|parser| add_thoughts(&content, &mut turn, parser, facts));
            add_blocks(opening, &content, turn, &mut turns);
        }
    }
    if !system.is_empty() {
        turns.insert(0, Turn::new("system", Content::text(join(&system, "\n"))));
    }

    let tools = request.value("tools")?.unwrap_or_default();
    let tools = json::items(&tools).filter_map(|tool| chat_tool(&tool)).collect();
    let arguments = reasoning_arguments(request, parser, facts)?;
    let choice = request.value("tool_choice")?.unwrap_or_default();
    let tool_choice = match kind_of(&choice).as_str() {
        "none" => Some("none".into()),
        "tool" => json::member(&choice, "name").map(turn::named_choice),
        _ => None,
    };
    Ok(ChatInput {
        tool_choice,
        ..ChatInput::new(turn::into_values(turns), Some(tools), arguments)
    })
}

/// A message with `clear_at` counts only until the user speaks again.
fn without_cleared(messages: Vec<Value>) -> impl Iterator<Item = Value> {
    let last_user = messages.iter().rposition(|message| json::member_is(message, "role", "user"));
    let is_cleared = move |place, message: &Value| {
        Some(place) < last_user && json::member_is(message, "clear_at", "next_user_message")
    };
    let kept = messages.into_iter().enumerate().filter(move |(place, m)| !is_cleared(*place, m));
    kept.map(|(_, message)| message)
}

/// `text` without the white space around it, unless nothing is left.
fn trimmed(text: &Value) -> Option<Value> {
    Some(text.as_str()?.trim_matches(is_space)).filter(|text| !text.is_empty()).map(Value::from)
}

fn inline_system_text(content: &Value) -> Option<Value> {
    let texts = block_texts(content).chain([content.clone()]).filter_map(|text| trimmed(&text));
    Some(join(&texts.collect::<Vec<_>>(), "\n")).filter(Value::is_true)
}

/// Adds a system message's text to the user's or the tool's message before it, or else as the
/// user's.
fn add_system_note(text: &Value, turns: &mut Vec<Turn>) {
    let note = Value::from(format!("<system>{text}</system>"));
    let last = turns.last_mut().filter(|last| last.is("user") || last.is("tool"));
    match last.map(|last| &mut last.content) {
        Some(content) if content.is_blank() => *content = Content::text(note),
        Some(Content::Text(pieces)) => pieces.extend(["\n\n".into(), note]),
        Some(Content::Parts(parts)) => parts.push(text_part(note)),
        _ => turns.push(Turn::new("user", Content::text(note))),
    }
}

/// Gives the assistant's past reasoning to `turn`, or returns the part that must open its content.
fn add_thoughts(
    blocks: &Value,
    turn: &mut Turn,
    parser: ReasoningParser<'_>,
    facts: Option<TemplateFacts>,
) -> Option<Value> {
    let thoughts: Vec<_> =
        json::items(blocks).filter_map(|block| json::text(&block, "thinking")).collect();
    if thoughts.is_empty() || !turn.is("assistant") {
        return None;
    }
    if facts.map_or(parser.usually_reads_reasoning_content(), |f| f.reads_reasoning_content) {
        turn.reasoning = thoughts;
        return None;
    }
    Some(text_part(parser.wrap(&join(&thoughts, "\n"))))
}

/// Adds `turn` with its `blocks` to `turns`. The result of a tool splits a user's turn in two.
fn add_blocks(opening: Option<Value>, blocks: &Value, mut turn: Turn, turns: &mut Vec<Turn>) {
    let mut parts = Vec::from_iter(opening);
    for block in json::items(blocks) {
        match kind_of(&block).as_str() {
            "text" => parts.extend(json::member(&block, "text").map(text_part)),
            "image" => parts.extend(turn::image_part(&block)),
            "search_result" => parts.extend(search_result_text(&block).map(text_part)),
            "tool_use" => turn.calls.push(turn::tool_use_call(&block)),
            "tool_result" if turn.is("user") => {
                if !parts.is_empty() {
                    turns.push(Turn::new("user", Content::of_parts(mem::take(&mut parts))));
                }
                add_tool_result(&block, turns);
            }
            "tool_result" => {
                let texts: Vec<_> = block_texts(&result_parts(&block).into()).collect();
                parts.push(text_part(format!("Tool result: {}", join(&texts, "\n")).into()));
            }
            _ => {}
        }
    }
    turn.content = Content::of_parts(parts);
    if matches!(turn.content, Content::Absent) && turn.calls.is_empty() {
        if turn.is("user") {
            return;
        }
        turn.content = Content::text("");
    }
    turns.push(turn);
}

/// Each run of references to tools, and each run of other parts, becomes a message.
fn add_tool_result(block: &Value, turns: &mut Vec<Turn>) {
    let id = json::text(block, "tool_use_id").or_else(|| json::text(block, "id"));
    let parts = result_parts(block);
    if parts.is_empty() {
        turns.push(Turn::tool(id.clone(), Content::text("")));
    }
    let is_reference = |part: &Value| json::member_is(part, "type", "tool_reference");
    for run in parts.chunk_by(|a, b| is_reference(a) == is_reference(b)) {
        turns.push(Turn::tool(id.clone(), Content::of_parts(run.to_vec())));
    }
}

fn result_parts(block: &Value) -> Vec<Value> {
    if let Some(text) = json::text(block, "content") {
        return vec![text_part(text)];
    }
    let part = |item: Value| match kind_of(&item).as_str() {
        "text" => json::text(&item, "text").map(text_part),
        "image" => turn::image_part(&item),
        "tool_reference" => turn::reference_part(&item),
        "search_result" => search_result_text(&item).map(text_part),
        _ => None,
    };
    json::items(&json::member(block, "content").unwrap_or_default()).filter_map(part).collect()
}

fn search_result_text(block: &Value) -> Option<Value> {
    let source = json::member(block, "source").unwrap_or_default();
    let source = json::text(block, "source")
        .or_else(|| json::text(&source, "url"))
        .or_else(|| json::text(&source, "text"));
    let content = json::member(block, "content").and_then(|content| {
        let texts: Vec<_> = block_texts(&content).collect();
        match content.as_str() {
            Some(_) => Some(content),
            None => (!texts.is_empty()).then(|| join(&texts, "\n")),
        }
    });
    let lines = [("Title", json::text(block, "title")), ("Source", source), ("Content", content)];
    let lines = lines.into_iter().filter_map(|(label, text)| Some(format!("{label}: {}", text?)));
    Some(Value::from(lines.collect::<Vec<_>>().join("\n"))).filter(Value::is_true)
}

fn chat_tool(tool: &Value) -> Option<Value> {
    let kind = kind_of(tool);
    if SERVER_TOOLS.iter().any(|prefix| kind.starts_with(prefix)) {
        return None;
    }
    let mut function = vec![nullable(tool, "name")];
    function.extend(optional(tool, "description"));
    function.push(("parameters", turn::input_schema(tool)));
    function.push(("strict", json::member(tool, "strict").unwrap_or(false.into())));
    Some(turn::tool(function, optional(tool, "defer_loading")))
}

/// An effort on this route sets no switch, and the request has no `chat_template_kwargs`.
fn reasoning_arguments(
    request: &Request<'_>,
    parser: Option<ReasoningParser<'_>>,
    facts: Option<TemplateFacts>,
) -> Result<Variables, PromptError> {
    let mut variables = Variables::new();
    if let (Some(parser), Some(thinking)) = (parser, request.value("thinking")?) {
        let switch = facts.and_then(|facts| facts.thinking_switch);
        variables = parser.arguments(&kind_of(&thinking), switch);
    }
    let effort = json::member(&request.value("output_config")?.unwrap_or_default(), "effort");
    let effort =
        effort.map(|tier| if tier.as_str() == Some("xhigh") { "max".into() } else { tier });
    variables.extend(arguments::sglang_effort(request, effort));
    Ok(variables)
}
