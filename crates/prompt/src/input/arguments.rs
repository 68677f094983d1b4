//! The variables that each engine gives a template: `chat_template_kwargs`, and what it derives
//! from the request's ways to ask for reasoning.

use minijinja::Value;

use super::{Variables, variable};
use crate::{PromptError, Request, json};

/// The request's `chat_template_kwargs`.
pub(super) fn sent(request: &Request<'_>) -> Result<Variables, PromptError> {
    Ok(json::members(&request.value("chat_template_kwargs")?.unwrap_or_default()).collect())
}

pub(super) fn of_vllm_chat(request: &Request<'_>) -> Result<Variables, PromptError> {
    let mut variables = for_vllm(request, request.value("reasoning_effort")?)?;
    variables.extend(request.value("documents")?.map(|list| variable("documents", list)));
    Ok(variables)
}

/// vLLM takes null and `"auto"` for an argument that is not set.
pub(super) fn for_vllm(
    request: &Request<'_>,
    effort: Option<Value>,
) -> Result<Variables, PromptError> {
    let mut variables = sent(request)?;
    let has_switch = variables.iter().any(|(name, _)| name.as_str() == Some("enable_thinking"));
    variables.retain(|(_, value)| !value.is_none() && value.as_str() != Some("auto"));
    if let Some(effort) = effort {
        if !has_switch {
            variables.push(variable("enable_thinking", effort.as_str() != Some("none")));
        }
        variables.push(variable("reasoning_effort", effort));
    }
    Ok(variables)
}

/// SGLang's chats have three fields that ask for reasoning.
pub(super) fn of_sglang_chat(request: &Request<'_>) -> Result<Variables, PromptError> {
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
    for_sglang(request, effort, thinks)
}

pub(super) fn for_sglang(
    request: &Request<'_>,
    effort: Option<Value>,
    thinks: Option<bool>,
) -> Result<Variables, PromptError> {
    let mut variables = Vec::from_iter(sglang_effort(request, effort));
    if let Some(thinks) = thinks {
        variables.extend([variable("thinking", thinks), variable("enable_thinking", thinks)]);
    }
    variables.extend(sent(request)?);
    Ok(variables)
}

/// An effort among SGLang's default arguments wins over one in a field of the request.
pub(super) fn sglang_effort(
    request: &Request<'_>,
    effort: Option<Value>,
) -> Option<(Value, Value)> {
    let effort = effort?;
    let default = json::member(&request.settings().default_arguments(), "reasoning_effort");
    Some(variable("reasoning_effort", default.unwrap_or(effort)))
}
