//! A message as a template sees it, and the pieces that every engine builds one from.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::PromptError;
use crate::json::{self, Members, nullable, optional, text_part};
use crate::media::Media;

pub(super) struct Message {
    pub(super) role: Value,
    /// A string or a list of parts.
    pub(super) content: Value,
    pub(super) others: Members,
    /// Whether the content follows the other members, which shows if a template prints them all.
    pub(super) content_last: bool,
}

impl Message {
    pub(super) fn new(role: impl Into<Value>, content: impl Into<Value>) -> Self {
        Self { role: role.into(), content: content.into(), others: Vec::new(), content_last: false }
    }

    pub(super) fn is(&self, role: &str) -> bool {
        self.role.as_str() == Some(role)
    }

    /// Adds a member, if there is a value for it.
    pub(super) fn add(&mut self, key: &'static str, value: Option<Value>) {
        self.others.extend(value.map(|value| (key, value)));
    }

    pub(super) fn to_value(&self) -> Value {
        let content = |here: bool| here.then(|| ("content", self.content.clone()));
        let first = [("role", self.role.clone())].into_iter().chain(content(!self.content_last));
        let others = self.others.iter().cloned();
        json::object(first.chain(others).chain(content(self.content_last)))
    }
}

/// The mark of the medium in `part`, and then the part that a template expects for its `modality`.
pub(super) fn medium_parts(media: &Media, modality: &str, part: &Value) -> [Value; 2] {
    [text_part(media.mark(part)), json::object([("type", modality)])]
}

/// Whether a chat's `message` holds an image, audio or video.
pub(crate) fn has_media(message: &Value) -> bool {
    let parts = json::items(&json::member(message, "content").unwrap_or_default());
    parts.filter_map(Part::of).any(|part| matches!(part, Part::Medium { .. }))
}

/// One part of a message's content.
pub(super) enum Part {
    /// Text, and the part that held it: a bare string or an object.
    Text { text: Value, original: Value },
    /// An image, audio or video.
    Medium { modality: &'static str, original: Value },
    /// The name of a tool whose definition was held back.
    ToolReference(Value),
}

impl Part {
    /// The parts of `content`, which is absent, a string or a list.
    pub(super) fn all(content: Option<Value>) -> Result<Vec<Self>, PromptError> {
        let parts = match content {
            None => Some(Vec::new()),
            Some(list) if list.kind() == ValueKind::Seq => {
                json::items(&list).map(Self::of).collect()
            }
            Some(text) => text.as_str().and(Self::of(text.clone())).map(|part| vec![part]),
        };
        parts.ok_or(PromptError::invalid("messages", "has content of an unknown type"))
    }

    fn of(part: Value) -> Option<Self> {
        if part.kind() == ValueKind::String {
            return Some(Self::Text { text: part.clone(), original: part });
        }
        // vLLM lets a medium go without a type, as in `{"image_url": …}`.
        let kind = json::member(&part, "type").or_else(|| {
            json::members(&part)
                .map(|(key, _)| key)
                .find(|key| key.as_str().and_then(modality).is_some())
        })?;
        let key = match kind.as_str()? {
            "text" | "input_text" | "output_text" | "reasoning" => "text",
            key @ ("refusal" | "thinking") => key,
            "tool_reference" => return json::member(&part, "name").map(Self::ToolReference),
            other => return Some(Self::Medium { modality: modality(other)?, original: part }),
        };
        let text = json::member(&part, key).filter(|text| text.as_str().is_some())?;
        Some(Self::Text { text, original: part })
    }
}

fn modality(kind: &str) -> Option<&'static str> {
    let known = ["image", "audio", "video"].into_iter().find(|name| kind.contains(name));
    known.or((kind == "prompt_embeds").then_some("image"))
}

/// The arguments of a past tool call, if they are an object or the JSON text of one.
pub(super) fn call_arguments(function: &Value) -> Option<Value> {
    json::object_in(&json::member(function, "arguments")?)
}

/// A tool as vLLM and SGLang both rebuild it, with its function's members put in order by
/// `arrange`.
pub(super) fn rebuilt_tool(
    tool: &Value,
    arrange: impl Fn(&Value, &mut Members),
) -> Result<Value, PromptError> {
    let function = function_of(tool, "tools")?;
    let deferred = optional(tool, "defer_loading");
    let mut members =
        ["name", "description", "parameters"].map(|k| nullable(&function, k)).to_vec();
    members.extend(optional(&function, "strict"));
    members.extend(optional(&function, "defer_loading").or(deferred.clone()));
    arrange(&function, &mut members);
    let kind = json::member(tool, "type").unwrap_or_else(|| "function".into());
    let tool = [("type", kind), ("function", json::object(members))];
    Ok(json::object(tool.into_iter().chain(deferred)))
}

/// The `function` of a tool or a tool call in the request's `field`.
pub(super) fn function_of(owner: &Value, field: &'static str) -> Result<Value, PromptError> {
    let function = json::member(owner, "function").filter(|f| json::member(f, "name").is_some());
    function.ok_or(PromptError::invalid(field, "has a tool or a call without a named `function`"))
}
