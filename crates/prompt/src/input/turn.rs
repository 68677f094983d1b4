//! A chat message in the making, and the pieces that the rewritings share.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::json::{self, Members, join, text_part};

/// The content of a [`Turn`].
#[derive(Default)]
pub(super) enum Content {
    #[default]
    Absent,
    /// Pieces of one text. They are joined once at the end, so that many merges take linear time.
    Text(Vec<Value>),
    Parts(Vec<Value>),
}

impl Content {
    pub(super) fn text(text: impl Into<Value>) -> Self {
        Self::Text(vec![text.into()])
    }

    /// Content as a client sent it: absent, a text or a list.
    pub(super) fn sent(content: Option<Value>) -> Self {
        match content {
            None => Self::Absent,
            Some(list) if list.kind() == ValueKind::Seq => {
                Self::Parts(json::items(&list).collect())
            }
            Some(text) => Self::text(text),
        }
    }

    /// A lone part of text becomes a plain string.
    pub(super) fn of_parts(parts: Vec<Value>) -> Self {
        match parts.as_slice() {
            [] => Self::Absent,
            [part] if json::member_is(part, "type", "text") => {
                Self::sent(json::member(part, "text"))
            }
            _ => Self::Parts(parts),
        }
    }

    /// Whether the content is absent or an empty string.
    pub(super) fn is_blank(&self) -> bool {
        match self {
            Self::Absent => true,
            Self::Text(pieces) => !pieces.iter().rev().any(Value::is_true),
            Self::Parts(_) => false,
        }
    }

    pub(super) fn into_parts(self) -> Vec<Value> {
        match self {
            Self::Absent => Vec::new(),
            Self::Text(pieces) => vec![text_part(join(&pieces, ""))],
            Self::Parts(parts) => parts,
        }
    }
}

pub(super) struct Turn {
    pub(super) role: Value,
    pub(super) content: Content,
    /// Joined with newlines.
    pub(super) reasoning: Vec<Value>,
    pub(super) calls: Vec<Value>,
    pub(super) others: Members,
}

impl Turn {
    pub(super) fn new(role: impl Into<Value>, content: Content) -> Self {
        let (reasoning, calls, others) = Default::default();
        Self { role: role.into(), content, reasoning, calls, others }
    }

    pub(super) fn assistant() -> Self {
        Self::new("assistant", Content::Absent)
    }

    /// The result of the call `id`.
    pub(super) fn tool(id: Option<Value>, content: Content) -> Self {
        let id = id.unwrap_or_else(|| "".into());
        Self { others: vec![("tool_call_id", id)], ..Self::new("tool", content) }
    }

    pub(super) fn is(&self, role: &str) -> bool {
        self.role.as_str() == Some(role)
    }

    pub(super) fn into_value(self) -> Value {
        let mut members = vec![("role", self.role)];
        match self.content {
            Content::Absent => {}
            Content::Text(pieces) => members.push(("content", join(&pieces, ""))),
            Content::Parts(parts) => members.push(("content", parts.into())),
        }
        if !self.reasoning.is_empty() {
            members.push(("reasoning_content", join(&self.reasoning, "\n")));
        }
        if !self.calls.is_empty() {
            members.push(("tool_calls", self.calls.into()));
        }
        members.extend(self.others);
        json::object(members)
    }
}

pub(super) fn into_values(turns: Vec<Turn>) -> Vec<Value> {
    turns.into_iter().map(Turn::into_value).collect()
}

/// The part for one of Anthropic's `image` blocks. The engines turn its source into a URL, but the
/// router only hashes it.
pub(super) fn image_part(block: &Value) -> Option<Value> {
    let source = json::member(block, "source").filter(Value::is_true)?;
    Some(json::object([("type", Value::from("image_url")), ("image_url", source)]))
}

/// The part for one of Anthropic's `tool_reference` blocks.
pub(super) fn reference_part(block: &Value) -> Option<Value> {
    let name = json::text(block, "tool_name").or_else(|| json::text(block, "name"))?;
    Some(json::tool_reference_part(name))
}

/// A tool call, whose `arguments` are an object or the JSON text of one.
pub(super) fn call(id: Option<Value>, name: Option<Value>, arguments: Option<Value>) -> Value {
    let or_empty = |text: Option<Value>| text.unwrap_or_else(|| "".into());
    let arguments = arguments.unwrap_or_else(json::empty_object);
    let function = json::object([("name", or_empty(name)), ("arguments", arguments)]);
    json::object([("id", or_empty(id)), ("function", function), ("type", "function".into())])
}

/// The call for one of Anthropic's `tool_use` blocks.
pub(super) fn tool_use_call(block: &Value) -> Value {
    let [id, name, input] = ["id", "name", "input"].map(|key| json::member(block, key));
    call(id, name, input)
}

/// The call for a `custom_tool_call` item, whose free text becomes the one argument.
pub(super) fn custom_call(item: &Value) -> Value {
    let input = json::text(item, "input").unwrap_or_else(|| "".into());
    let arguments = json::object([("input", input)]);
    call(json::member(item, "call_id"), json::member(item, "name"), Some(arguments))
}

/// The parameters that both engines give a `custom` tool, which takes free text.
pub(super) fn custom_parameters() -> Value {
    const SCHEMA: &str = r#"{
        "type": "object",
        "properties": {
            "input": {"type": "string", "description": "The freeform text payload for this tool."}
        },
        "required": ["input"],
        "additionalProperties": false
    }"#;
    json::parse(SCHEMA).unwrap_or_default()
}

/// The `input_schema` of one of Anthropic's tools. Both engines add a `type` that is missing.
pub(super) fn input_schema(tool: &Value) -> Value {
    let schema = json::member(tool, "input_schema").unwrap_or_default();
    if json::member(&schema, "type").is_some() {
        return schema;
    }
    json::object(json::members(&schema).chain([("type".into(), "object".into())]))
}

/// A chat's tool with the members of `function`, and then `others` beside it.
pub(super) fn tool(
    function: Members,
    others: impl IntoIterator<Item = (&'static str, Value)>,
) -> Value {
    let tool = [("type", "function".into()), ("function", json::object(function))];
    json::object(tool.into_iter().chain(others))
}

/// A `tool_choice` that names one function.
pub(super) fn named_choice(name: Value) -> Value {
    tool(vec![("name", name)], [])
}

/// The texts of the `text` blocks in a list.
pub(super) fn block_texts(blocks: &Value) -> impl Iterator<Item = Value> + use<> {
    let blocks = json::items(blocks).filter(|block| json::member_is(block, "type", "text"));
    blocks.filter_map(|block| json::text(&block, "text"))
}

/// As [`block_texts`], without a block that opens with the billing line.
pub(super) fn system_texts(blocks: &Value) -> impl Iterator<Item = Value> + use<> {
    block_texts(blocks).filter(|text| !is_billing_line(text))
}

pub(super) fn is_billing_line(text: &Value) -> bool {
    text.as_str().is_some_and(|text| text.starts_with(super::BILLING_LINE))
}

/// The `type` of a block or an item, or an empty string.
pub(super) fn kind_of(block: &Value) -> String {
    json::text(block, "type").unwrap_or_default().to_string()
}
