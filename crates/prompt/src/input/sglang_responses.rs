//! How SGLang 1.0 rewrites a Responses request as a chat.

use std::mem;

use base64::Engine;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::turn::{self, Content, Turn, kind_of};
use super::{ChatInput, TemplateFacts, after_billing_line, arguments, role_of, sent_items};
use crate::json::{self, join, nullable, optional, text_part};
use crate::{InlineSystem, PromptError, Request};

const DEVELOPER_LABEL: &str = "Developer instructions:";

/// SGLang's `encrypted_content` is this prefix, and then the reasoning in zlib and Base64.
const PACKED_REASONING: &str = "sglang-reasoning-v1.";

/// All packed reasoning in a request may unpack to this much: about two million tokens.
const MAX_UNPACKED_BYTES: usize = 8 << 20;

pub(super) fn rewrite(
    request: &Request<'_>,
    facts: Option<TemplateFacts>,
) -> Result<ChatInput, PromptError> {
    let mut turns: Vec<Turn> = Vec::new();
    let mut instructions = request.value("instructions")?.unwrap_or_default();
    // The router removes the billing line from the body on its way to SGLang.
    if let Some(rest) = instructions.as_str().and_then(after_billing_line) {
        instructions = rest.into();
    }
    if instructions.is_true() {
        turns.push(Turn::new("system", Content::text(instructions)));
    }
    let mut unpacking_budget = MAX_UNPACKED_BYTES;
    for item in sent_items(request)? {
        let Some(turn) = turn_of(&item, &mut unpacking_budget)? else { continue };
        match turns.last_mut() {
            Some(last) if continues(last, &turn) => merge(last, turn),
            _ => turns.push(turn),
        }
    }
    let inline_system =
        request.settings().inline_system.or(facts.map(|facts| facts.inline_system_for_sglang));
    match inline_system {
        Some(InlineSystem::Merged) => gather_system(&mut turns),
        None if turns.iter().skip(1).any(|turn| turn.is("system")) => {
            return Err(PromptError::NoTemplate);
        }
        _ => {}
    }

    let tools = request.value("tools")?.unwrap_or_default();
    let tools = json::items(&tools).filter_map(|tool| chat_tool(&tool)).collect();
    // A `reasoning` that leaves its effort out asks for `medium`, and one that has null for
    // nothing.
    let effort = request.value("reasoning")?.and_then(|reasoning| {
        let effort = reasoning.get_attr("effort").unwrap_or_default();
        if effort.is_undefined() { Some("medium".into()) } else { json::text(&reasoning, "effort") }
    });
    let thinks = effort.as_ref().map(|effort| effort.as_str() != Some("none"));
    let arguments = arguments::for_sglang(request, effort, thinks)?;
    Ok(ChatInput {
        tool_choice: request.value("tool_choice")?.and_then(tool_choice),
        ..ChatInput::new(turn::into_values(turns), Some(tools), arguments)
    })
}

fn turn_of(item: &Value, unpacking_budget: &mut usize) -> Result<Option<Turn>, PromptError> {
    let member = |key| json::member(item, key);
    let calling = |call| Turn { calls: vec![call], ..Turn::assistant() };
    Ok(Some(match kind_of(item).as_str() {
        "function_call" => {
            let is_object = |text: &Value| json::object_in(text).is_some();
            let id = json::text(item, "call_id").or_else(|| member("id"));
            calling(turn::call(id, member("name"), member("arguments").filter(is_object)))
        }
        "custom_tool_call" => calling(turn::custom_call(item)),
        "function_call_output" | "custom_tool_call_output" => {
            Turn::tool(member("call_id"), tool_output(member("output")))
        }
        "reasoning" => {
            let texts = |key| -> Vec<_> {
                let parts = json::items(&member(key).unwrap_or_default());
                parts.filter_map(|part| json::text(&part, "text")).collect()
            };
            let mut reasoning = texts("summary");
            if reasoning.is_empty() {
                reasoning = texts("content");
            }
            if reasoning.is_empty() {
                reasoning.extend(unpacked_reasoning(item, unpacking_budget));
            }
            if reasoning.is_empty() {
                return Ok(None);
            }
            Turn { reasoning, ..Turn::assistant() }
        }
        _ => message(item)?,
    }))
}

fn message(item: &Value) -> Result<Turn, PromptError> {
    let mut turn = Turn::new(role_of(item, "input")?, Content::sent(json::member(item, "content")));
    turn.others.extend(["name", "phase"].into_iter().filter_map(|key| optional(item, key)));
    if let Content::Parts(parts) = &mut turn.content {
        for part in parts {
            *part = chat_part(part);
        }
    }
    if turn.is("developer") {
        turn.role = "system".into();
        label_as_developers(&mut turn.content);
    }
    Ok(turn)
}

fn chat_part(part: &Value) -> Value {
    match kind_of(part).as_str() {
        "input_text" | "output_text" => {
            text_part(json::member(part, "text").unwrap_or_else(|| "".into()))
        }
        _ => part.clone(),
    }
}

fn label_as_developers(content: &mut Content) {
    match content {
        Content::Absent => {}
        Content::Text(pieces) => pieces.insert(0, format!("{DEVELOPER_LABEL}\n").into()),
        Content::Parts(parts) => {
            match parts.iter_mut().find_map(|part| Some((json::member(part, "text")?, part))) {
                Some((text, part)) => {
                    *part = text_part(format!("{DEVELOPER_LABEL}\n{text}").into())
                }
                None => parts.insert(0, text_part(DEVELOPER_LABEL.into())),
            }
        }
    }
}

/// A list of texts is joined. One with images stays a list.
fn tool_output(output: Option<Value>) -> Content {
    let Some(list) = output.clone().filter(|output| output.kind() == ValueKind::Seq) else {
        return Content::sent(output);
    };
    if json::items(&list).any(|part| json::member(&part, "image_url").is_some()) {
        return Content::Parts(json::items(&list).map(|part| chat_part(&part)).collect());
    }
    Content::Text(json::items(&list).filter_map(|part| json::text(&part, "text")).collect())
}

fn unpacked_reasoning(item: &Value, budget: &mut usize) -> Option<Value> {
    let packed = json::text(item, "encrypted_content")?;
    let packed = packed.as_str()?.strip_prefix(PACKED_REASONING)?;
    let packed = base64::engine::general_purpose::URL_SAFE.decode(packed).ok()?;
    let unpacked = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&packed, *budget);
    // A blob that fails has taken work too, so it is charged for what it gave until then.
    let size = unpacked.as_ref().map_or_else(|failure| failure.output.len(), Vec::len);
    *budget = budget.saturating_sub(size);
    String::from_utf8(unpacked.ok()?).ok().filter(|text| !text.is_empty()).map(Value::from)
}

fn phase_of(turn: &Turn) -> Option<&str> {
    turn.others.iter().find(|(key, _)| *key == "phase").and_then(|(_, phase)| phase.as_str())
}

/// Whether `next` belongs to the same message of the assistant as `last`.
fn continues(last: &Turn, next: &Turn) -> bool {
    let is_bare = |turn: &Turn| matches!(turn.content, Content::Absent) && turn.others.is_empty();
    last.is("assistant")
        && next.is("assistant")
        && (phase_of(last) == phase_of(next)
            || (is_bare(last) && last.calls.is_empty())
            || (phase_of(last) == Some("commentary") && is_bare(next) && next.reasoning.is_empty()))
}

fn merge(last: &mut Turn, next: Turn) {
    if phase_of(last).is_none() {
        last.others.extend(phase_of(&next).map(|phase| ("phase", phase.into())));
    }
    last.calls.extend(next.calls);
    last.reasoning.extend(next.reasoning);
    last.content = match (mem::take(&mut last.content), next.content) {
        (before, after) if after.is_blank() => before,
        (before, after) if before.is_blank() => after,
        (Content::Text(mut before), Content::Text(after)) => {
            before.push("\n\n".into());
            before.extend(after);
            Content::Text(before)
        }
        (before, after) => {
            let mut parts = before.into_parts();
            parts.extend(after.into_parts());
            Content::Parts(parts)
        }
    };
}

/// Moves all system text to the front, with blank lines between.
fn gather_system(turns: &mut Vec<Turn>) {
    let system = turns.extract_if(.., |turn| turn.is("system"));
    let parts = system.flat_map(|turn| turn.content.into_parts());
    let texts: Vec<_> = parts.filter_map(|part| json::member(&part, "text")).collect();
    if !texts.is_empty() {
        turns.insert(0, Turn::new("system", Content::text(join(&texts, "\n\n"))));
    }
}

fn chat_tool(tool: &Value) -> Option<Value> {
    let (description, parameters) = match kind_of(tool).as_str() {
        "function" => (json::member(tool, "description"), json::member(tool, "parameters")),
        "custom" => (custom_description(tool), Some(turn::custom_parameters())),
        _ => return None,
    };
    let function = vec![
        nullable(tool, "name"),
        ("description", description.into()),
        ("parameters", parameters.into()),
        ("strict", json::member(tool, "strict").unwrap_or(false.into())),
    ];
    Some(turn::tool(function, []))
}

/// The grammar of a `custom` tool is shown to the model, and not enforced.
fn custom_description(tool: &Value) -> Option<Value> {
    let mut paragraphs = Vec::from_iter(json::text(tool, "description"));
    let format = json::member(tool, "format").unwrap_or_default();
    if json::member_is(&format, "type", "grammar") {
        let syntax = json::text(&format, "syntax").unwrap_or_else(|| "lark".into());
        let grammar = json::text(&format, "definition").unwrap_or_default();
        paragraphs
            .push(format!("The payload must conform to this {syntax} grammar:\n{grammar}").into());
    }
    Some(join(&paragraphs, "\n\n")).filter(Value::is_true)
}

fn tool_choice(choice: Value) -> Option<Value> {
    if choice.as_str().is_some() {
        return Some(choice);
    }
    let nested = || json::text(&json::member(&choice, "function")?, "name");
    let name = json::text(&choice, "name").or_else(nested)?;
    matches!(kind_of(&choice).as_str(), "function" | "custom").then(|| turn::named_choice(name))
}
