//! How vLLM 0.33 rewrites a Messages request as a chat.

use foldhash::HashMap;
use minijinja::Value;
use warmlane_core::EngineKind;

use super::turn::{self, Content, Turn, kind_of, system_texts};
use super::{ChatInput, TemplateFacts, arguments, role_of, sent_messages};
use crate::json::{self, join, nullable, optional, text_part};
use crate::{InlineSystem, PromptError, Request, template};

pub(super) fn rewrite(
    request: &Request<'_>,
    engine: EngineKind,
    facts: Option<TemplateFacts>,
) -> Result<ChatInput, PromptError> {
    let messages = sent_messages(request)?;
    let inline_system = match engine {
        EngineKind::LlamaCpp => Some(InlineSystem::InPlace),
        _ => request.settings().inline_system.or(facts.map(|facts| facts.inline_system_for_vllm)),
    };
    let mut system: Vec<_> = match request.value("system")?.filter(Value::is_true) {
        Some(text) if text.as_str().is_some() => vec![text],
        blocks => system_texts(&blocks.unwrap_or_default()).collect(),
    };

    let mut turns = Vec::with_capacity(messages.len() + 1);
    for message in &messages {
        let mut turn = Turn::new(role_of(message, "messages")?, Content::Absent);
        let content = json::member(message, "content").unwrap_or_default();
        if turn.is("system") {
            let Some(text) = inline_system_text(&content) else { continue };
            match inline_system.ok_or(PromptError::NoTemplate)? {
                InlineSystem::Merged => system.push(text),
                InlineSystem::InPlace => turns.push(Turn::new("system", Content::text(text))),
            }
            continue;
        }
        if content.as_str().is_some() {
            turn.content = Content::text(content);
        } else {
            add_blocks(&content, &mut turn, &mut turns);
        }
        if !(turn.is("user") && matches!(turn.content, Content::Absent)) {
            turns.push(turn);
        }
    }
    if !system.is_empty() {
        turns.insert(0, Turn::new("system", Content::Text(system)));
    }

    let thinking = request.value("thinking")?.unwrap_or_default();
    let effort = if json::member_is(&thinking, "type", "disabled") {
        Some(facts.map_or("none", |facts| facts.least_effort).into())
    } else {
        json::member(&request.value("output_config")?.unwrap_or_default(), "effort")
    };
    let tools = tools_in_effect(request.value("tools")?, &messages);
    Ok(ChatInput::new(turn::into_values(turns), tools, arguments::for_vllm(request, effort)?))
}

fn inline_system_text(content: &Value) -> Option<Value> {
    let text = match content.as_str() {
        Some(_) => content.clone(),
        None => join(&system_texts(content).collect::<Vec<_>>(), ""),
    };
    (text.is_true() && !turn::is_billing_line(&text)).then_some(text)
}

/// Fills `turn` from `blocks`. The results of tools go to `earlier`, and so before all of its text.
fn add_blocks(blocks: &Value, turn: &mut Turn, earlier: &mut Vec<Turn>) {
    let (mut parts, mut thoughts) = (Vec::new(), Vec::new());
    for block in json::items(blocks) {
        match kind_of(&block).as_str() {
            "text" => parts.extend(json::text(&block, "text").map(text_part)),
            "image" => parts.extend(turn::image_part(&block)),
            "thinking" => thoughts.extend(json::member(&block, "thinking")),
            "tool_use" => turn.calls.push(turn::tool_use_call(&block)),
            "tool_result" if turn.is("user") => add_tool_result(&block, earlier),
            "tool_result" => {
                let result = json::member(&block, "content").filter(Value::is_true);
                let result = template::to_python(&result.unwrap_or_default());
                parts.push(text_part(format!("Tool result: {result}").into()));
            }
            _ => {}
        }
    }
    turn.content = Content::of_parts(parts);
    if !thoughts.is_empty() {
        turn.reasoning.push(join(&thoughts, ""));
    }
}

/// A result's text, images and references to tools each become a message.
fn add_tool_result(block: &Value, turns: &mut Vec<Turn>) {
    let content = json::member(block, "content").unwrap_or_default();
    let (mut texts, mut images, mut references) = (Vec::new(), Vec::new(), Vec::new());
    if content.as_str().is_some() {
        texts.push(content.clone());
    }
    for item in json::items(&content) {
        match kind_of(&item).as_str() {
            "text" => texts.push(json::text(&item, "text").unwrap_or_else(|| "".into())),
            "image" => images.extend(turn::image_part(&item)),
            "tool_reference" => references.extend(turn::reference_part(&item)),
            _ => {}
        }
    }
    let id = json::member(block, "tool_use_id");
    turns.push(Turn::tool(id.clone(), Content::text(join(&texts, "\n"))));
    if !images.is_empty() {
        turns.push(Turn::new("user", Content::Parts(images)));
    }
    if !references.is_empty() {
        turns.push(Turn::tool(id, Content::Parts(references)));
    }
}

/// One of the request's tools, as the conversation has left it.
struct Declared {
    tool: Value,
    /// Whether a `tool_addition` has loaded a tool whose loading was deferred.
    loaded: bool,
    removed: bool,
}

/// The tools after every `tool_addition` and `tool_removal` block: a template sees only one list.
fn tools_in_effect(sent: Option<Value>, messages: &[Value]) -> Option<Vec<Value>> {
    let declare = |tool| Declared { tool, loaded: false, removed: false };
    let name_of = |tool: &Value| json::text(tool, "name").unwrap_or_default().to_string();
    let mut tools: Vec<_> = sent.iter().flat_map(json::items).map(declare).collect();
    let mut places: HashMap<_, _> = tools.iter().map(|d| name_of(&d.tool)).zip(0..).collect();

    let system = messages.iter().filter(|message| json::member_is(message, "role", "system"));
    let blocks = system.filter_map(|message| json::member(message, "content"));
    for block in blocks.flat_map(|blocks| json::items(&blocks)) {
        let Some(change) = json::member(&block, "tool") else { continue };
        if let Some(definition) = json::member(&change, "definition") {
            let place = *places.entry(name_of(&definition)).or_insert(tools.len());
            match tools.get_mut(place) {
                Some(declared) => *declared = declare(definition),
                None => tools.push(declare(definition)),
            }
        } else if let Some(&place) = places.get(&name_of(&change)) {
            let declared = &mut tools[place];
            declared.removed = json::member_is(&block, "type", "tool_removal");
            declared.loaded |= !declared.removed;
        }
    }
    if sent.is_none() && tools.is_empty() {
        return None;
    }
    Some(tools.iter().filter(|declared| !declared.removed).map(chat_tool).collect())
}

fn chat_tool(Declared { tool, loaded, .. }: &Declared) -> Value {
    let mut function = vec![
        nullable(tool, "name"),
        nullable(tool, "description"),
        ("parameters", turn::input_schema(tool)),
    ];
    function.extend(optional(tool, "strict"));
    if !loaded {
        function.extend(optional(tool, "defer_loading"));
    }
    turn::tool(function, [])
}
