//! How vLLM 0.33 rewrites a Responses request as a chat.

use minijinja::Value;

use super::turn::{self, Content, Turn, kind_of};
use super::{ChatInput, arguments, role_of, sent_items};
use crate::json::{self, nullable, optional};
use crate::{PromptError, Request};

pub(super) fn rewrite(request: &Request<'_>) -> Result<ChatInput, PromptError> {
    let items = sent_items(request)?;
    let mut turns = Vec::with_capacity(items.len() + 1);
    if let Some(instructions) = request.value("instructions")?.filter(Value::is_true) {
        turns.push(Turn::new("system", Content::text(instructions)));
    }
    for item in &items {
        add_item(item, &mut turns)?;
    }

    let tools = request.value("tools")?.filter(Value::is_true);
    let tools = tools.map(|tools| json::items(&tools).flat_map(|tool| chat_tools(&tool)).collect());
    let effort = json::member(&request.value("reasoning")?.unwrap_or_default(), "effort");
    let continues = items.last().is_some_and(is_unfinished);
    Ok(ChatInput {
        add_generation_prompt: !continues,
        continue_final_message: continues,
        ..ChatInput::new(turn::into_values(turns), tools, arguments::for_vllm(request, effort)?)
    })
}

fn add_item(item: &Value, turns: &mut Vec<Turn>) -> Result<(), PromptError> {
    let member = |key| json::member(item, key);
    match kind_of(item).as_str() {
        "function_call" => {
            let name = qualified(json::text(item, "namespace"), member("name"));
            let call = turn::call(member("call_id"), name, member("arguments"));
            assistant_with_room(turns, |_| true).calls.push(call);
        }
        "custom_tool_call" => {
            assistant_with_room(turns, |_| true).calls.push(turn::custom_call(item));
        }
        "function_call_output" | "custom_tool_call_output" => {
            turns.push(Turn::tool(member("call_id"), Content::sent(member("output"))));
        }
        "reasoning" => {
            let text = first_text(member("content")).or_else(|| first_text(member("summary")));
            let turn = assistant_with_room(turns, |last| last.reasoning.is_empty());
            turn.reasoning.push(text.unwrap_or_else(|| "".into()));
        }
        _ => {
            let mut turn = Turn::new(role_of(item, "input")?, Content::sent(member("content")));
            let text = member("content").filter(|text| text.as_str().is_some());
            match text.or_else(|| first_text(member("content"))) {
                Some(text) if turn.is("assistant") => {
                    let has_room = |last: &Turn| matches!(last.content, Content::Absent);
                    assistant_with_room(turns, has_room).content = Content::text(text);
                }
                _ => {
                    turn.others.extend(optional(item, "name"));
                    turns.push(turn);
                }
            }
        }
    }
    Ok(())
}

/// The last turn if it is the assistant's and `has_room` for an item, or else a new one.
fn assistant_with_room(turns: &mut Vec<Turn>, has_room: impl Fn(&Turn) -> bool) -> &mut Turn {
    if !turns.last().is_some_and(|last| last.is("assistant") && has_room(last)) {
        turns.push(Turn::assistant());
    }
    let last = turns.len() - 1;
    &mut turns[last]
}

/// vLLM reads only the first part of what the assistant said or thought.
fn first_text(parts: Option<Value>) -> Option<Value> {
    json::member(&json::items(&parts?).next()?, "text")
}

fn is_unfinished(item: &Value) -> bool {
    matches!(kind_of(item).as_str(), "" | "message" | "reasoning")
        && ["in_progress", "incomplete"].iter().any(|state| json::member_is(item, "status", state))
}

fn qualified(namespace: Option<Value>, name: Option<Value>) -> Option<Value> {
    match (namespace, name) {
        (Some(namespace), Some(name)) => Some(format!("{namespace}__{name}").into()),
        (_, name) => name,
    }
}

/// The functions that one of the request's tools stands for. A built-in tool has none.
fn chat_tools(tool: &Value) -> Vec<Value> {
    let function = |tool: &Value, namespace: Option<Value>| {
        let name = ("name", qualified(namespace, json::member(tool, "name")).into());
        let mut members = vec![name, nullable(tool, "description"), nullable(tool, "parameters")];
        members.extend(["strict", "defer_loading"].into_iter().filter_map(|k| optional(tool, k)));
        turn::tool(members, [])
    };
    match kind_of(tool).as_str() {
        "function" => vec![function(tool, None)],
        "namespace" => json::items(&json::member(tool, "tools").unwrap_or_default())
            .filter(|member| json::member_is(member, "type", "function"))
            .map(|member| function(&member, short_name(tool)))
            .collect(),
        "custom" => {
            let parameters = ("parameters", turn::custom_parameters());
            let members = vec![nullable(tool, "name"), nullable(tool, "description"), parameters];
            vec![turn::tool(members, [])]
        }
        _ => Vec::new(),
    }
}

/// A namespace's name is copied to each of its tools, so one of absurd length is left out.
fn short_name(namespace: &Value) -> Option<Value> {
    const MAX_BYTES: usize = 256;
    json::text(namespace, "name").filter(|name| name.as_str().map_or(0, str::len) <= MAX_BYTES)
}
