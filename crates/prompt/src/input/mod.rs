//! Any conversation as a chat. Engines rewrite a Messages or a Responses request as a chat before
//! they render it, each in its own way, and the modules here do the same.

mod arguments;
mod reasoning_parser;
mod sglang_messages;
mod sglang_responses;
mod turn;
mod vllm_messages;
mod vllm_responses;

use minijinja::Value;
use minijinja::value::ValueKind;
use warmlane_core::EngineKind;

use crate::{InlineSystem, PromptError, Request, RequestKind, json};

/// Claude Code opens its system prompt with such a line, which changes on every request.
pub(crate) const BILLING_LINE: &str = "x-anthropic-billing-header";

/// Template variables by name. Of equal names the last counts.
pub(crate) type Variables = Vec<(Value, Value)>;

/// What the engines learn by trying or reading the model's template, and use in their rewriting.
#[derive(Clone, Copy)]
pub(crate) struct TemplateFacts {
    pub(crate) inline_system_for_vllm: InlineSystem,
    pub(crate) inline_system_for_sglang: InlineSystem,
    /// The effort by which vLLM turns thinking off.
    pub(crate) least_effort: &'static str,
    pub(crate) reads_reasoning_content: bool,
    /// The variable that turns thinking on and off.
    pub(crate) thinking_switch: Option<&'static str>,
}

/// The parts of a chat request that decide its prompt, in the shapes of OpenAI's API.
pub(crate) struct ChatInput {
    pub(crate) messages: Vec<Value>,
    pub(crate) tools: Option<Vec<Value>>,
    pub(crate) tool_choice: Option<Value>,
    /// `chat_template_kwargs`, with the other fields that the engine passes to the template.
    pub(crate) arguments: Variables,
    /// vLLM's `chat_template`: the text of a template, or the name of one of the model's.
    pub(crate) template: Option<Value>,
    pub(crate) add_generation_prompt: bool,
    pub(crate) continue_final_message: bool,
    pub(crate) add_special_tokens: bool,
}

impl ChatInput {
    /// The chat that `engine` makes of `request`. `facts` is absent if the template is unknown.
    pub(crate) fn of(
        request: &Request<'_>,
        engine: EngineKind,
        facts: Option<TemplateFacts>,
    ) -> Result<Self, PromptError> {
        match (request.kind(), engine) {
            (RequestKind::Chat, _) => Self::of_chat(request, engine),
            (RequestKind::Messages, EngineKind::Sglang) => sglang_messages::rewrite(request, facts),
            (RequestKind::Responses, EngineKind::Sglang) => {
                sglang_responses::rewrite(request, facts)
            }
            // llama.cpp publishes no cache events, so its prompts need only match each other.
            (RequestKind::Messages, _) => vllm_messages::rewrite(request, engine, facts),
            (RequestKind::Responses, _) => vllm_responses::rewrite(request),
            (RequestKind::Completion | RequestKind::Other, _) => Err(PromptError::Unsupported),
        }
    }

    fn new(messages: Vec<Value>, tools: Option<Vec<Value>>, arguments: Variables) -> Self {
        Self {
            messages,
            tools,
            tool_choice: None,
            arguments,
            template: None,
            add_generation_prompt: true,
            continue_final_message: false,
            add_special_tokens: false,
        }
    }

    fn of_chat(request: &Request<'_>, engine: EngineKind) -> Result<Self, PromptError> {
        let messages = sent_messages(request)?;
        let tools = request.value("tools")?.map(|tools| json::items(&tools).collect());
        let arguments = match engine {
            EngineKind::Sglang => arguments::of_sglang_chat(request)?,
            EngineKind::LlamaCpp => arguments::sent(request)?,
            _ => arguments::of_vllm_chat(request)?,
        };
        Ok(Self {
            tool_choice: request.value("tool_choice")?,
            template: request.value("chat_template")?,
            add_generation_prompt: request.flag("add_generation_prompt").unwrap_or(true),
            continue_final_message: request.flag("continue_final_message").unwrap_or(false),
            add_special_tokens: request.flag("add_special_tokens").unwrap_or(false),
            ..Self::new(messages, tools, arguments)
        })
    }

    /// The template argument `name`, unless it is absent or null.
    pub(crate) fn argument(&self, name: &str) -> Option<Value> {
        let (_, value) = self.arguments.iter().rfind(|(key, _)| key.as_str() == Some(name))?;
        Some(value.clone()).filter(|value| !value.is_none())
    }
}

pub(crate) fn variable(name: &str, value: impl Into<Value>) -> (Value, Value) {
    (name.into(), value.into())
}

/// `text` after the billing line, if it opens with one.
pub(crate) fn after_billing_line(text: &str) -> Option<&str> {
    let line = text.strip_prefix(BILLING_LINE)?;
    Some(line.split_once('\n').map_or("", |(_, rest)| rest))
}

fn sent_messages(request: &Request<'_>) -> Result<Vec<Value>, PromptError> {
    let messages: Vec<_> = json::items(&request.value("messages")?.unwrap_or_default()).collect();
    if messages.is_empty() {
        return Err(PromptError::invalid("messages", "must list some messages"));
    }
    Ok(messages)
}

/// The `input` of a Responses request, where a bare text is one message from the user.
fn sent_items(request: &Request<'_>) -> Result<Vec<Value>, PromptError> {
    let input = request.value("input")?.unwrap_or_default();
    match input.kind() {
        ValueKind::String => {
            Ok(vec![json::object([("role", Value::from("user")), ("content", input)])])
        }
        ValueKind::Seq => Ok(json::items(&input).collect()),
        _ => Err(PromptError::invalid("input", "must be text or a list of items")),
    }
}

fn role_of(message: &Value, field: &'static str) -> Result<Value, PromptError> {
    json::text(message, "role").ok_or(PromptError::invalid(field, "has a message without a role"))
}
